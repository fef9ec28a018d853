//! What the kernel and the datapath have counted.

use lb_common::observe::Totals;
pub use lb_common::observe::{Hook as Program, Reason};
use lb_userspace::dataplane::{Reader, pins::PinDir};

use crate::{Host, Node};

/// A node's datapath counters at one moment.
#[derive(Clone, Copy, Debug)]
pub struct Counters(Totals);

impl Counters {
    /// The Service packets that a program has translated.
    pub fn packets(&self, program: Program) -> u64 {
        self.0.packets[program as usize]
    }

    pub fn flows_opened(&self) -> u64 {
        self.0.flows_opened
    }

    pub fn drops(&self, reason: Reason) -> u64 {
        self.0.drops[reason as usize]
    }

    /// The reasons that have been counted, by name.
    pub fn all_drops(&self) -> Vec<(&'static str, u64)> {
        Reason::ALL.iter().map(|reason| (reason.name(), self.drops(*reason))).filter(|(_, count)| *count > 0).collect()
    }

    /// What has been added since `earlier`.
    pub fn since(mut self, earlier: &Self) -> Self {
        let earlier: &[u64] = bytemuck::cast_slice(bytemuck::bytes_of(&earlier.0));
        let counts: &mut [u64] = bytemuck::cast_slice_mut(bytemuck::bytes_of_mut(&mut self.0));
        counts.iter_mut().zip(earlier).for_each(|(now, then)| *now -= then);
        self
    }
}

impl Node {
    /// A view of the serving datapath's maps.
    pub fn datapath(&self) -> Reader {
        let pins = PinDir::open(&self.pin_dir()).expect("a pin directory");
        Reader::open(&pins.current().expect("a serving datapath")).expect("readable maps")
    }

    pub fn counters(&self) -> Counters {
        Counters(self.datapath().totals().expect("readable counters"))
    }

    /// What the datapath counts while `work` runs.
    pub fn counting(&self, work: impl FnOnce()) -> Counters {
        let before = self.counters();
        work();
        self.counters().since(&before)
    }
}

impl Host {
    /// One of the network stack's counters, as `nstat` names it: `TcpExtTCPSynRetrans`, `Udp6InCsumErrors`.
    #[track_caller]
    pub fn stack_counter(&self, name: &str) -> u64 {
        let read = |file| self.read(&format!("/proc/thread-self/net/{file}"));
        let (tables, list) = (read("snmp") + &read("netstat"), read("snmp6"));
        // A table is a line of names and a line of values, each behind the same prefix.
        let lines: Vec<_> = tables.lines().filter_map(|line| line.split_once(':')).collect();
        let in_tables = lines.chunks_exact(2).find_map(|table| {
            let column = name.strip_prefix(table[0].0)?;
            table[1].1.split_whitespace().nth(table[0].1.split_whitespace().position(|other| other == column)?)
        });
        let in_list = || list.lines().find_map(|line| line.strip_prefix(name).filter(|rest| rest.starts_with(' ')));
        let value = in_tables.or_else(in_list).and_then(|value| value.trim().parse().ok());
        value.unwrap_or_else(|| panic!("the kernel has no counter {name}"))
    }
}
