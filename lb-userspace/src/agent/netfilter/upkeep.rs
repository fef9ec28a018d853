//! The table's life: opening it, writing and repairing it, and removing it after its last connection.

use std::{
    io,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use tokio::io::{Interest, unix::AsyncFd};
use tracing::info;

use super::scanner::Request;
use crate::{
    agent::Agent,
    dataplane::Steering,
    netfilter::{self, Table, Written},
};

/// An overrun shows as an error on the table's socket, perhaps with nothing to read.
const TABLE_EVENTS: Interest = Interest::READABLE.add(Interest::ERROR);
/// How soon a write that failed is tried again.
const RETRY: Duration = Duration::from_secs(1);
/// Between repairs, so that a program which keeps flushing the table cannot take all of the agent's time.
const REPAIR_PAUSE: Duration = Duration::from_millis(50);
/// A draining table's connections are counted again after this many times as long as the count took.
const COUNT_PAUSE: u32 = 50;

/// How far a table that takes no new connections is on its way out.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Drain {
    CountAt(Instant),
    Counting(Request),
}

impl Agent {
    pub(super) fn keep_table(&mut self, steering: Steering) {
        if !self.turn.is_mine() {
            return;
        }
        let needed = steering.uses_netfilter();
        // Until this agent serves, the hooks run another's plan and decision, which may need all that the table has.
        let in_charge = needed || self.active.is_some();
        if self.netfilter.table.is_none() {
            match self.open_table(needed && self.plans.is_some()) {
                Ok(None) => return self.set_table_problem(None),
                Ok(table) => self.netfilter.table = table,
                Err(error) => return self.set_table_problem(Some(error)),
            }
        }
        let (netfilter, plans) = (&mut self.netfilter, self.plans.as_ref().filter(|_| in_charge));
        netfilter.host.socket_lb = needed.then_some(self.settings.socket_lb);
        if let Some((table, plans)) = netfilter.table.as_mut().map(AsyncFd::get_mut).zip(plans) {
            table.set_host(netfilter.host.clone());
            if !table.is_planned() {
                table.fill(plans.values().map(|plan| &**plan));
            }
        }
        self.write_table();
    }

    /// A table that is not `needed` is opened only if an earlier agent has left one.
    fn open_table(&mut self, needed: bool) -> Result<Option<AsyncFd<Table>>> {
        let Some(loaded) = self.active.as_ref().or(self.next.as_ref()) else { return Ok(None) };
        if !needed && self.netfilter.looked {
            return Ok(None);
        }
        let tags = loaded.datapath.tags()?;
        let serving = self.active.is_some();
        let left = || anyhow::Ok(!tags.entries()?.is_empty() || (serving && netfilter::exists()?));
        if !needed && !left().context("cannot look for the nftables table `inet fairlead`")? {
            self.netfilter.looked = serving;
            return Ok(None);
        }
        // SAFETY: a table owns the socket that it watches by, and keeps that same one until it is dropped.
        let table = unsafe { AsyncFd::register_with_interest(Table::adopt(tags)?, TABLE_EVENTS) };
        Ok(Some(table.map_err(io::Error::from)?))
    }

    /// Writes whatever the table lacks, unless that has just failed.
    pub(in crate::agent) fn write_table(&mut self) {
        let netfilter = &mut self.netfilter;
        let waits = netfilter.problem.is_some() && Instant::now() < netfilter.paused_until;
        let Some(table) = netfilter.table.as_mut().filter(|_| !waits) else { return };
        let start = Instant::now();
        let written = table.get_mut().write();
        match written {
            Ok(Written::Changes) => {}
            Ok(Written::Repair) => {
                netfilter.repairs += 1;
                netfilter.paused_until = Instant::now() + REPAIR_PAUSE.max(start.elapsed());
                self.report.touch();
            }
            Err(_) => netfilter.paused_until = Instant::now() + RETRY,
        }
        self.set_table_problem(written.err());
    }

    /// Mends the table if someone else has altered it.
    pub(in crate::agent) fn repair_table(&mut self) {
        let Some(table) = self.netfilter.table.as_mut().map(AsyncFd::get_mut) else { return };
        table.listen();
        if table.needs_mending() && Instant::now() >= self.netfilter.paused_until {
            self.write_table();
            self.sweep();
        }
    }

    fn set_table_problem(&mut self, error: Option<anyhow::Error>) {
        let refuses = self.netfilter.steering.is_some_and(Steering::uses_netfilter);
        let effect =
            if refuses { ". Meanwhile, new connections that must go through netfilter are refused" } else { "" };
        self.netfilter.problem = error.map(|error| format!("{error:#}{effect}"));
        self.serve.set_problem(self.netfilter.problem.clone().filter(|_| refuses));
        self.report.warn("the nftables table", self.netfilter.problem.clone());
    }

    /// The work of each second: old backends leave the table, and a draining one has its connections counted.
    pub(in crate::agent) fn tidy_table(&mut self) {
        if self.active.is_none() {
            return;
        }
        let netfilter = &mut self.netfilter;
        let sweep_failed = std::mem::take(&mut netfilter.sweep_failed);
        let Some(table) = netfilter.planned_table() else { return };
        if sweep_failed {
            table.sweep_again();
        }
        // The backends of a plan that is being prepared have no user yet.
        if self.preparation.is_none() {
            let problem =
                table.retire_backends().err().map(|error| format!("cannot remove a backend's tag: {error:#}"));
            self.report.warn("backends' tags", problem);
        }
        if netfilter.steering.is_some_and(|steering| !steering.uses_netfilter()) && self.devices.all_attached() {
            match netfilter.drain {
                // Not at once, so that the last packets to be tagged have their entries by then.
                None => netfilter.drain = Some(Drain::CountAt(Instant::now())),
                Some(Drain::CountAt(time)) if time <= Instant::now() => {
                    netfilter.drain = Some(Drain::Counting(netfilter.scanner.count_open()));
                }
                Some(_) => {}
            }
        }
        self.write_table();
        self.sweep();
    }

    pub(super) fn on_count(&mut self, request: Request, open: io::Result<usize>, took: Duration) {
        if self.netfilter.drain != Some(Drain::Counting(request)) {
            return;
        }
        self.netfilter.drain = Some(Drain::CountAt(Instant::now() + took * COUNT_PAUSE));
        let removal = match (open.context("cannot list conntrack's entries"), self.netfilter.planned_table()) {
            (Ok(0), Some(table)) => table.remove().map(|()| {
                info!("removed the nftables table `inet fairlead`, whose last connection has ended");
                self.netfilter.let_go();
                self.report.touch();
            }),
            (open, _) => open.map(drop),
        };
        let problem = removal.err().map(|error| format!("the nftables table stays, though unneeded: {error:#}"));
        self.report.warn("removing the nftables table", problem);
    }
}

pub(super) async fn readable(table: &AsyncFd<Table>) {
    match table.ready(TABLE_EVENTS).await {
        // The caller reads until the socket is empty.
        Ok(mut guard) => guard.clear_ready(),
        Err(_) => std::future::pending().await,
    }
}
