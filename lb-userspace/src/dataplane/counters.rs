//! Each Service's traffic, summed over the CPUs.

use std::io;

use anyhow::Result;
use lb_common::traffic::{Count, Row, counts_for, position};

use super::kernel::{Mapped, Maps, pinned};

/// Pairs are requests, then replies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    pub packets: [u64; 2],
    pub bytes: [u64; 2],
    pub flows: u64,
}

/// Services go by [`lb_common::plan::Frontend::service`].
pub struct Counters {
    counts: Mapped<Count>,
    cpus: u32,
}

impl Counters {
    pub(super) fn open(maps: &Maps, cpus: u32) -> Result<Self> {
        Ok(Self { counts: pinned::TRAFFIC.growing(maps)?, cpus })
    }

    fn row(&mut self, service: u32, row: Row) -> io::Result<impl Iterator<Item = &Count>> {
        self.counts.reach(counts_for(service, self.cpus))?;
        let (counts, cpus) = (self.counts.values(), self.cpus);
        Ok((0..cpus).map(move |cpu| &counts[position(service, row, cpu, cpus) as usize]))
    }

    /// The events and the bytes.
    fn sum(&mut self, service: u32, row: Row) -> io::Result<(u64, u64)> {
        Ok(self.row(service, row)?.fold((0, 0), |sum, count| (sum.0 + count.events.get(), sum.1 + count.bytes.get())))
    }

    pub fn read(&mut self, service: u32) -> io::Result<Traffic> {
        let (requests, replies) = (self.sum(service, Row::REQUESTS)?, self.sum(service, Row::REPLIES)?);
        let flows = self.sum(service, Row::FLOWS)?.0;
        Ok(Traffic { packets: [requests.0, replies.0], bytes: [requests.1, replies.1], flows })
    }

    pub(super) fn reset(&mut self, service: u32) -> io::Result<()> {
        for row in Row::ALL {
            for count in self.row(service, row)? {
                count.events.set(0);
                count.bytes.set(0);
            }
        }
        Ok(())
    }
}
