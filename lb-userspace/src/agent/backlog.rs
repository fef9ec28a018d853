//! The changes that the kernel has yet to get, and the order that they go in.
//!
//! The loop takes a slice of work at a time. Small changes go first, the newest batch ahead of older ones, so that one
//! Service's change never waits for ten thousand others. Large ones go one by one, oldest first.

use std::{collections::VecDeque, sync::Arc, time::SystemTime};

use rustc_hash::FxHashMap;

use crate::{
    dataplane::Capacity,
    plan::{Frontend, Owner, PlanChange, ServicePlan},
};

/// The work of one slice, in the units of [`work`]: about 10 ms of Maglev tables, which cost the most for their size.
const SLICE: u64 = 16_384;

fn work(plan: &ServicePlan) -> u64 {
    let Capacity { records, cells } = Capacity::of(&plan.frontends);
    32 + 8 * records + cells
}

pub(super) fn is_large(plan: &ServicePlan) -> bool {
    work(plan) > SLICE
}

/// A batch as it came, for whoever is to hear that it is in effect.
pub(super) struct Receipt {
    pub changes: Vec<PlanChange>,
    pub trigger_times: Vec<SystemTime>,
}

struct Pending {
    plan: Option<Arc<ServicePlan>>,
    work: u64,
    /// The number of the oldest batch that waits for it.
    batch: u64,
}

#[derive(Default)]
pub(super) struct Backlog {
    /// Each owner's latest change. The two queues may also name owners that have none, or have moved to the other.
    pending: FxHashMap<Owner, Pending>,
    small: VecDeque<Owner>,
    large: VecDeque<Owner>,
    /// The large change that is being prepared.
    current: Option<(Owner, Pending)>,
    /// The batches from the number `finished` on, each with how many of its changes are left.
    batches: VecDeque<(Receipt, usize)>,
    finished: u64,
}

impl Backlog {
    /// `written` gives the plan that an owner has in the kernel, which is work to remove.
    pub fn push<'a>(&mut self, receipt: Receipt, written: impl Fn(&Owner) -> Option<&'a ServicePlan>) {
        let (number, mut left, mut small) = (self.finished + self.batches.len() as u64, 0, Vec::new());
        for (owner, plan) in &receipt.changes {
            let work = plan.as_deref().into_iter().chain(written(owner)).map(work).max().unwrap_or(0);
            // What is being prepared is finished first, or a Service that keeps changing would never be written. But not if
            // it has other frontends, since another owner may have one of them by now.
            let is_outdated = |(current, pending): &mut (Owner, Pending)| {
                current == owner && (work <= SLICE || !frontends(&pending.plan).eq(frontends(plan)))
            };
            let replaced = [self.current.take_if(is_outdated).map(|it| it.1), self.pending.remove(owner)];
            let mut batches = replaced.into_iter().flatten().map(|replaced| replaced.batch);
            let batch = batches.next().unwrap_or_else(|| {
                left += 1;
                number
            });
            batches.for_each(|later| self.count_done(later));
            self.pending.insert(owner.clone(), Pending { plan: plan.clone(), work, batch });
            if work > SLICE { self.large.push_back(owner.clone()) } else { small.push(owner.clone()) }
        }
        small.into_iter().rev().for_each(|owner| self.small.push_front(owner));
        self.batches.push_back((receipt, left));
    }

    pub fn is_empty(&self) -> bool {
        self.pending.is_empty() && self.current.is_none()
    }

    pub fn has(&self, owner: &Owner) -> bool {
        self.pending.contains_key(owner) || self.current.as_ref().is_some_and(|(current, _)| current == owner)
    }

    /// A slice of small changes, which the caller must write.
    pub fn take_small(&mut self) -> Vec<PlanChange> {
        let (mut changes, mut work) = (Vec::new(), 0);
        while work < SLICE
            && let Some(owner) = self.small.pop_front()
        {
            if let Some(pending) = self.take_pending(&owner, |pending| pending.work <= SLICE) {
                work += pending.work;
                self.count_done(pending.batch);
                changes.push((owner, pending.plan));
            }
        }
        changes
    }

    /// The large change whose turn it is. It keeps the turn until [`Self::finish_large`], unless a batch outdates it.
    pub fn large(&mut self) -> Option<PlanChange> {
        while self.current.is_none() {
            let owner = self.large.pop_front()?;
            self.current = self.take_pending(&owner, |pending| pending.work > SLICE).map(|pending| (owner, pending));
        }
        self.current.as_ref().map(|(owner, pending)| (owner.clone(), pending.plan.clone()))
    }

    pub fn finish_large(&mut self) {
        self.current.take().into_iter().for_each(|(_, pending)| self.count_done(pending.batch));
    }

    /// The next batch that has been written, as have all before it.
    pub fn take_finished(&mut self) -> Option<Receipt> {
        let (receipt, _) = self.batches.pop_front_if(|(_, left)| *left == 0)?;
        self.finished += 1;
        Some(receipt)
    }

    fn take_pending(&mut self, owner: &Owner, wanted: impl Fn(&Pending) -> bool) -> Option<Pending> {
        self.pending.get(owner).is_some_and(wanted).then(|| self.pending.remove(owner))?
    }

    fn count_done(&mut self, batch: u64) {
        self.batches[(batch - self.finished) as usize].1 -= 1;
    }
}

fn frontends(plan: &Option<Arc<ServicePlan>>) -> impl Iterator<Item = impl PartialEq> {
    plan.iter().flat_map(|plan| &plan.frontends).map(|it: &Frontend| (it.address, it.port, it.protocol))
}

#[cfg(test)]
pub(super) mod tests {
    use std::net::Ipv4Addr;

    use super::*;
    use crate::plan::{Action, Choice, FrontendKind, OwnerKind, Protocol};

    pub const LARGE: u16 = 3000;

    /// The change of a Service to so many ports.
    pub fn change(name: impl ToString, ports: u16) -> PlanChange {
        let choice =
            Arc::new(Choice { action: Action::Reject, backends: Vec::new(), refused_weight: 0, reason: "".into() });
        let frontend = |port| Frontend {
            kind: FrontendKind::ClusterIP,
            address: Ipv4Addr::LOCALHOST.into(),
            port,
            protocol: Protocol::Tcp,
            port_name: "".into(),
            internal: choice.clone(),
            external: choice.clone(),
            serving: [].into(),
            source_ranges: None,
            options: <_>::default(),
            servers: [].into(),
        };
        let plan = ServicePlan { frontends: (0..ports).map(frontend).collect(), ..ServicePlan::default() };
        (Owner { kind: OwnerKind::Service, namespace: "shop".into(), name: name.to_string().into() }, Some(plan.into()))
    }

    fn push(backlog: &mut Backlog, changes: impl IntoIterator<Item = PlanChange>) {
        backlog.push(Receipt { changes: changes.into_iter().collect(), trigger_times: Vec::new() }, |_| None);
    }

    fn finished(backlog: &mut Backlog) -> usize {
        std::iter::from_fn(|| backlog.take_finished()).count()
    }

    #[test]
    fn a_small_change_goes_ahead_of_large_work_and_batches_finish_in_order() {
        let mut backlog = Backlog::default();
        push(&mut backlog, (0..10_000).map(|n| change(n, 1)).chain([change("large", LARGE)]));
        let first = backlog.take_small().len();
        assert!((100..500).contains(&first), "{first} in a slice");

        push(&mut backlog, [change("bystander", 1)]);
        assert_eq!(backlog.take_small()[0], change("bystander", 1));
        while !backlog.take_small().is_empty() {}
        assert_eq!((finished(&mut backlog), backlog.large()), (0, Some(change("large", LARGE))));
        backlog.finish_large();
        assert_eq!((finished(&mut backlog), backlog.large(), backlog.is_empty()), (2, None, true));
    }

    #[test]
    fn a_large_change_keeps_its_turn_unless_its_frontends_change() {
        let mut backlog = Backlog::default();
        let plan_of = |change: Option<PlanChange>| Arc::as_ptr(&change.unwrap().1.unwrap());
        let versions = [LARGE, LARGE, LARGE + 1, LARGE + 1, 1].map(|ports| change("large", ports));
        for (version, in_turn) in [0, 0, 2, 2].into_iter().enumerate() {
            push(&mut backlog, [versions[version].clone()]);
            assert_eq!(plan_of(backlog.large()), plan_of(Some(versions[in_turn].clone())));
        }
        push(&mut backlog, [versions[4].clone()]);
        assert_eq!((backlog.large(), finished(&mut backlog)), (None, 0));
        assert_eq!((backlog.take_small(), finished(&mut backlog)), (versions[4..].into(), 5));
    }
}
