//! Sweeping conntrack after a change, and holding back the news that the change is in effect until then.

use std::{io, time::SystemTime};

use super::scanner::Request;
use crate::{agent::Agent, netfilter::Table, plan::PlanChange};

/// A batch that is in the kernel's tables, and counts as synced once a sweep is done.
pub(super) struct Unsynced {
    sweep: Request,
    changes: Vec<PlanChange>,
    trigger_times: Vec<SystemTime>,
}

impl Agent {
    /// Starts the sweep of conntrack that is due. The hooks must run the plan first, or old picks would come back.
    pub(in crate::agent) fn sweep(&mut self) {
        let table = self.netfilter.planned_table().filter(|_| self.active.is_some());
        if let Some(sweep) = table.and_then(Table::take_sweep) {
            self.netfilter.sweeping = Some(self.netfilter.scanner.sweep(sweep));
        }
    }

    /// Has a batch count as synced once conntrack pins no flow to a backend that it took away.
    pub(in crate::agent) fn sync_after_sweep(&mut self, changes: Vec<PlanChange>, trigger_times: Vec<SystemTime>) {
        self.sweep();
        match self.netfilter.sweeping {
            Some(sweep) => self.netfilter.unsynced.push_back(Unsynced { sweep, changes, trigger_times }),
            None => self.synced(&changes, &trigger_times),
        }
    }

    pub(super) fn on_swept(&mut self, request: Request, deleted: io::Result<usize>) {
        self.netfilter.sweeping.take_if(|latest| *latest == request);
        self.netfilter.sweep_failed |= deleted.is_err();
        self.netfilter.stale_entries += *deleted.as_ref().unwrap_or(&0) as u64;
        let problem = deleted.err().map(|error| {
            format!(
                "cannot delete stale conntrack entries ({error}), so UDP flows may stay with a backend that has gone: \
                 the kernel needs the module nf_conntrack_netlink"
            )
        });
        self.report.warn("conntrack entries", problem);
        self.report.touch();
        while let Some(batch) = self.netfilter.unsynced.pop_front_if(|batch| batch.sweep <= request) {
            self.synced(&batch.changes, &batch.trigger_times);
        }
    }
}
