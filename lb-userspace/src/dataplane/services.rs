//! Which owners are in the tables: their numbers, the limits on them, and those waiting for room.

use std::{collections::VecDeque, io, sync::Arc, time::Instant};

use rustc_hash::{FxHashMap, FxHashSet};

use super::{
    Counters, Refusal,
    ramp::Ramp,
    room::{Room, endpoints, room_of, size, within},
    tables::{Capacity, Growth, Shortage, Tables, lack},
    waiting::{AFTER_FAILURE, Need, Supply, Waiting},
};
use crate::{
    config,
    plan::{Frontend, Owner, ServicePlan},
};

pub(super) struct Programmed {
    /// Its counters' index.
    pub id: u32,
    pub plan: Arc<ServicePlan>,
}

pub(super) struct Services {
    pub tables: Tables,
    counters: Counters,
    limits: config::Tables,
    owners: FxHashMap<Owner, Programmed>,
    endpoints: usize,
    /// The plans that did not fit, or not whole.
    waiting: FxHashMap<Owner, Waiting>,
    ramps: FxHashMap<Owner, Ramp>,
    /// By owner. `None` after the first commit.
    inherited: Option<FxHashMap<String, Legacy>>,
    /// Longest unused first, since the flows of a deleted Service still count towards its number.
    free_ids: VecDeque<u32>,
    /// The generation before still serves, and may have given a free number to a Service whose counts must stay.
    shares_counters: bool,
}

/// What an owner had in the generation before.
#[derive(Default)]
pub(super) struct Legacy {
    pub id: u32,
    pub room: Room,
}

impl Services {
    pub fn new(tables: Tables, counters: Counters, limits: config::Tables) -> Self {
        Self {
            tables,
            counters,
            limits,
            owners: FxHashMap::default(),
            endpoints: 0,
            waiting: FxHashMap::default(),
            ramps: FxHashMap::default(),
            inherited: Some(FxHashMap::default()),
            free_ids: (1..=limits.services).collect(),
            shares_counters: false,
        }
    }

    /// Keeps the owners of the generation before their counters, and their place ahead of newcomers.
    pub fn inherit(&mut self, legacies: FxHashMap<String, Legacy>) {
        let taken: FxHashSet<_> = legacies.values().map(|legacy| legacy.id).collect();
        self.free_ids.retain(|id| !taken.contains(id));
        self.inherited = Some(legacies);
        self.shares_counters = true;
    }

    /// The number of each owner's counters.
    pub fn numbers(&self) -> FxHashMap<String, u32> {
        self.owners.iter().map(|(owner, own)| (owner.to_string(), own.id)).collect()
    }

    /// Gives each owner the number that it has in the generation before, as that is about to be replaced. Its agent may
    /// have numbered some since [`Self::inherit`]. Any other owner gets a number that it does not use, with no counts.
    pub fn take_over_counters(&mut self, theirs: &FxHashMap<String, u32>) -> io::Result<()> {
        if !std::mem::take(&mut self.shares_counters) {
            return Ok(());
        }
        let limit = self.limits.services;
        let in_their_use: FxHashSet<_> = theirs.values().copied().collect();
        let (mut numbers, mut unnumbered) = (FxHashMap::default(), Vec::new());
        for (owner, own) in &self.owners {
            match theirs.get(&owner.to_string()).filter(|&&id| id <= limit) {
                Some(&id) => drop(numbers.insert(owner.clone(), id)),
                None => unnumbered.push((owner.clone(), own.id)),
            }
        }
        let mut taken: FxHashSet<_> = numbers.values().copied().collect();
        unnumbered.retain(|(owner, id)| {
            let keeps = !in_their_use.contains(id) && taken.insert(*id);
            keeps.then(|| numbers.insert(owner.clone(), *id));
            !keeps
        });
        let (last, first): (Vec<_>, Vec<_>) =
            (1..=limit).filter(|id| !taken.contains(id)).partition(|id| in_their_use.contains(id));
        self.free_ids = first.into_iter().chain(last).collect();
        // There are as many numbers as owners may be, so each gets one.
        numbers.extend(unnumbered.into_iter().filter_map(|(owner, _)| Some((owner, self.free_ids.pop_front()?))));

        let (mut renumbered, mut fresh) = (FxHashMap::default(), Vec::new());
        for (owner, id) in numbers {
            fresh.extend((theirs.get(&owner.to_string()) != Some(&id)).then_some(id));
            if let Some(own) = self.owners.get_mut(&owner).filter(|own| own.id != id) {
                renumbered.insert(std::mem::replace(&mut own.id, id), id);
            }
        }
        self.tables.renumber(&renumbered)?;
        fresh.into_iter().try_for_each(|id| self.counters.reset(id))
    }

    fn legacy(&self, name: &str) -> Option<&Legacy> {
        self.inherited.as_ref()?.get(name)
    }

    pub fn absent(&self) -> impl Iterator<Item = &Owner> {
        let serves_here = |frontend: &Frontend| frontend.external.backends.iter().any(|backend| backend.local);
        let present = move |owner| self.owners.get(owner).is_some_and(|it| it.plan.frontends.iter().any(serves_here));
        self.waiting.keys().filter(move |&owner| !present(owner))
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Owner, &Programmed)> {
        self.owners.iter()
    }

    /// Those in the tables, and those that wait for room.
    pub fn plans(&self) -> impl Iterator<Item = &Arc<ServicePlan>> {
        self.owners.values().map(|owner| &owner.plan).chain(self.waiting.values().map(|waiting| &waiting.plan))
    }

    /// The owners and the endpoints in the tables, and the owners that wait for room.
    pub fn counts(&self) -> [usize; 3] {
        [self.owners.len(), self.endpoints, self.waiting.len()]
    }

    pub fn apply(&mut self, owner: &Owner, plan: Option<Arc<ServicePlan>>) -> Result<(), Refusal> {
        self.waiting.remove(owner);
        let Some(plan) = plan.filter(|plan| !plan.frontends.is_empty()) else { return self.remove(owner) };
        let name = owner.to_string();
        if self.inherited.as_ref().is_some_and(|ids| !ids.is_empty() && !ids.contains_key(&name)) {
            self.waiting.insert(owner.clone(), Waiting { plan, need: Need::Turn });
            return Ok(());
        }
        let Err(refusal) = self.write(owner, &name, plan.clone()) else { return Ok(()) };
        let mut need = self.need(owner, &plan, &refusal);
        // The first commit may yet find it room, and reports it if not.
        let is_refused = need != Need::Turn && self.legacy(&name).is_none();
        // Backends that have gone must go even so.
        if let Some(old) = self.owners.get(owner).filter(|_| need != Need::Turn) {
            let fitted = Arc::new(within(&room_of(&old.plan), &plan));
            // Writing it would build its Maglev tables again.
            if fitted != old.plan
                && let Err(refusal) = self.write(owner, &name, fitted.clone())
            {
                need = match self.need(owner, &fitted, &refusal) {
                    Need::Room { room, .. } => Need::Compaction { room },
                    other => other,
                };
            }
        }
        self.waiting.insert(owner.clone(), Waiting { plan, need });
        if is_refused { Err(refusal) } else { Ok(()) }
    }

    fn frontends(&self, owner: &Owner) -> &[Frontend] {
        self.owners.get(owner).map_or(&[], |old| &old.plan.frontends)
    }

    fn supply(&self) -> Supply {
        let endpoints = (self.limits.endpoints as usize).saturating_sub(self.endpoints);
        Supply { services: self.free_ids.len(), endpoints, room: self.tables.room(), now: Instant::now() }
    }

    fn added_endpoints(&self, owner: &Owner, plan: &ServicePlan) -> usize {
        endpoints(plan).saturating_sub(self.owners.get(owner).map_or(0, |old| endpoints(&old.plan)))
    }

    /// What would let the plan in that has just been refused.
    fn need(&mut self, owner: &Owner, plan: &ServicePlan, refusal: &Refusal) -> Need {
        let room = self.tables.room();
        let more = match refusal {
            Refusal::TooManyServices(_) => return Need::Service,
            Refusal::TooManyEndpoints(_) => return Need::Endpoints(self.added_endpoints(owner, plan)),
            Refusal::Write(_) => return Need::Time(Instant::now() + AFTER_FAILURE),
            _ if self.tables.take_shortage() == Some(Shortage::Passing) => return Need::Turn,
            Refusal::FrontendsFull => Capacity { records: room.records + 1, cells: 0 },
            Refusal::ArenaFull => Capacity { records: 0, cells: room.cells + 1 },
        };
        let (old, new) = (self.frontends(owner), &plan.frontends);
        Need::Room {
            room: self.tables.room_to_grow(old, new).max(more),
            taken: Capacity::of(new).minus(Capacity::of(old)),
        }
    }

    /// Whether the plan is likely to be written. It is quick to say.
    pub fn may_fit(&self, owner: &Owner, plan: &ServicePlan) -> bool {
        let supply = self.supply();
        (supply.services > 0 || self.owners.contains_key(owner))
            && self.added_endpoints(owner, plan) <= supply.endpoints
            && (self.growth(owner, "", plan) == Growth::Stays
                || lack(supply.room, self.tables.room_to_grow(self.frontends(owner), &plan.frontends)).is_ok())
    }

    /// Some if a new generation with tables of this size would do better than these.
    pub fn better_capacity(&self) -> Option<Capacity> {
        let (capacity, room) = (self.tables.capacity(), self.tables.room());
        let (mut most, mut all, mut is_stuck) = (self.tables.margin(), Capacity::default(), false);
        for waiting in self.waiting.values() {
            match waiting.need {
                Need::Room { room, taken } => (most, all) = (most.max(room), all.plus(taken)),
                Need::Compaction { room } => (most, is_stuck) = (most.max(room), true),
                Need::Turn | Need::Time(_) | Need::Service | Need::Endpoints(_) => {}
            }
        }
        let needed = capacity.minus(room).plus(all).plus(most);
        let grown = |needed: u64, present: u64| if needed > present { needed + needed / 4 } else { present };
        let better =
            Capacity { records: grown(needed.records, capacity.records), cells: grown(needed.cells, capacity.cells) };
        Some(better.within(self.limits)).filter(|&better| better != capacity || is_stuck)
    }

    fn growth(&self, owner: &Owner, name: &str, plan: &ServicePlan) -> Growth {
        let held = match self.legacy(name).filter(|_| !self.owners.contains_key(owner)) {
            Some(legacy) => size(legacy.room.values()),
            None => size(self.frontends(owner).iter().map(|frontend| &frontend.serving)),
        };
        let wanted = size(plan.frontends.iter().map(|frontend| &frontend.serving));
        if wanted.0 > held.0 || wanted.1 > held.1 { Growth::Grows } else { Growth::Stays }
    }

    fn remove(&mut self, owner: &Owner) -> Result<(), Refusal> {
        let Some(old) = self.owners.get(owner) else { return Ok(()) };
        if let Err(refusal) = self.tables.replace("", old.id, &old.plan.frontends, &[], Growth::Stays) {
            let need = Need::Time(Instant::now() + AFTER_FAILURE);
            self.waiting.insert(owner.clone(), Waiting { plan: Arc::default(), need });
            return Err(refusal);
        }
        self.endpoints -= endpoints(&old.plan);
        self.free_ids.push_back(old.id);
        self.owners.remove(owner);
        self.ramps.remove(owner);
        Ok(())
    }

    fn write(&mut self, owner: &Owner, name: &str, plan: Arc<ServicePlan>) -> Result<(), Refusal> {
        let old = self.owners.get(owner);
        let total = self.endpoints - old.map_or(0, |old| endpoints(&old.plan)) + endpoints(&plan);
        if total > self.endpoints && total > self.limits.endpoints as usize {
            return Err(Refusal::TooManyEndpoints(self.limits.endpoints));
        }
        let inherited = self.legacy(name).map(|legacy| legacy.id).filter(|&id| id <= self.limits.services);
        let known = old.map(|old| old.id).or(inherited);
        let id = known.or(self.free_ids.front().copied()).ok_or(Refusal::TooManyServices(self.limits.services))?;
        let ramp = old.and_then(|old| Ramp::after(self.ramps.get(owner), &old.plan, &plan));
        let ramped = ramp.as_ref().map(|ramp| ramp.weigh(&plan.frontends));
        if known.is_none() && !self.shares_counters {
            self.counters.reset(id)?;
        }
        let (before, growth) = (old.map_or(&[][..], |old| &old.plan.frontends), self.growth(owner, name, &plan));
        self.tables.replace(name, id, before, ramped.as_ref().unwrap_or(&plan.frontends), growth)?;

        if known.is_none() {
            self.free_ids.pop_front();
        }
        match ramp {
            Some(ramp) => self.ramps.insert(owner.clone(), ramp),
            None => self.ramps.remove(owner),
        };
        self.endpoints = total;
        self.owners.insert(owner.clone(), Programmed { id, plan });
        Ok(())
    }

    /// Ends a batch. After the first, returns the newcomers that found no room.
    pub fn commit(&mut self) -> Vec<(Owner, Refusal)> {
        let mut refused = Vec::new();
        if self.inherited.is_some() && self.waiting.keys().any(|owner| self.legacy(&owner.to_string()).is_some()) {
            self.restore_rooms();
        }
        if let Some(inherited) = self.inherited.take() {
            let used: FxHashSet<_> = self.owners.values().map(|owner| owner.id).collect();
            let ids = inherited.into_values().map(|legacy| legacy.id);
            self.free_ids.extend(ids.filter(|id| *id <= self.limits.services && !used.contains(id)));
            self.waiting.values_mut().for_each(|waiting| waiting.need = Need::Turn);
            refused = self.retry(None);
            self.tables.expose_all();
        }
        self.tables.commit();
        refused
    }

    /// Starts again with each owner in the room that it had, since one that has grown may have taken another's. No
    /// packet sees the tables before the first commit.
    fn restore_rooms(&mut self) {
        let written: Vec<_> = self.owners.iter().map(|(owner, old)| (owner.clone(), old.plan.clone())).collect();
        for (owner, plan) in written {
            let wanted = self.waiting.remove(&owner).unwrap_or(Waiting { plan, need: Need::Turn });
            let _ = self.remove(&owner);
            self.waiting.insert(owner, wanted);
        }
        let legacies = self.inherited.take().unwrap_or_default();
        self.inherit(legacies);
        for (owner, plan) in Vec::from_iter(self.waiting.iter().map(|(owner, it)| (owner.clone(), it.plan.clone()))) {
            let name = owner.to_string();
            let fitted = self.legacy(&name).map(|legacy| within(&legacy.room, &plan));
            if let Some(fitted) = fitted.filter(|fitted| !fitted.frontends.is_empty()) {
                let _ = self.write(&owner, &name, Arc::new(fitted));
            }
        }
    }

    /// The waiting owners that there may be room for now, with those first that are in the tables.
    pub fn due(&self) -> Vec<(Owner, Arc<ServicePlan>)> {
        let supply = self.supply();
        let due = self.waiting.iter().filter(|(_, waiting)| waiting.need.is_met_by(supply));
        let mut due: Vec<_> = due.map(|(owner, waiting)| (owner.clone(), waiting.plan.clone())).collect();
        due.sort_by_cached_key(|(owner, _)| (!self.owners.contains_key(owner), owner.clone()));
        due
    }

    /// Leaves the next try of a plan to the caller, for a while.
    pub fn postpone(&mut self, owner: &Owner) {
        self.waiting
            .get_mut(owner)
            .into_iter()
            .for_each(|it| it.need = Need::Time(Instant::now() + 60 * AFTER_FAILURE));
    }

    /// Tries the plans that are due while there is time, and returns those that are refused.
    pub fn retry(&mut self, until: Option<Instant>) -> Vec<(Owner, Refusal)> {
        let mut refused = Vec::new();
        for (owner, plan) in self.due() {
            if self.waiting[&owner].need.is_met_by(self.supply()) {
                refused.extend(self.apply(&owner, Some(plan)).err().map(|why| (owner, why)));
            }
            if until.is_some_and(|until| Instant::now() >= until) {
                break;
            }
        }
        refused
    }

    /// Writes owners again as they are. What fails stays as it was.
    fn rewrite(&mut self, owners: Vec<Owner>) {
        for owner in owners {
            let _ = self.write(&owner, &owner.to_string(), self.owners[&owner].plan.clone());
        }
    }

    pub fn rewrite_all(&mut self) {
        self.rewrite(self.owners.keys().cloned().collect());
    }

    /// Those whose step is the oldest go first, while there is time.
    pub fn advance_ramps(&mut self, until: Instant) {
        let due = self.ramps.iter().filter(|(_, ramp)| ramp.is_due());
        let mut due: Vec<_> = due.map(|(owner, ramp)| (ramp.at, owner.clone())).collect();
        due.sort_unstable();
        for (_, owner) in due {
            self.rewrite(vec![owner]);
            if Instant::now() >= until {
                break;
            }
        }
    }
}
