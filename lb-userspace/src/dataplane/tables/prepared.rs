//! A large plan's Maglev tables, built a few at a time before it is written.

use std::{sync::Arc, time::Instant};

use lb_common::{internal::protocol::Algorithm, plan::Cell};
use rustc_hash::FxHashMap;

use super::{capacity::sets, encode};
use crate::plan::{Choice, Frontend};

/// By the address of the choice, which is kept so that no other gets that address.
#[derive(Clone, Default)]
pub(crate) struct Prepared(FxHashMap<usize, (Arc<Choice>, Arc<[Cell]>)>);

impl Prepared {
    /// Prepares at least one of these frontends, and more while there is time. Returns how many.
    pub fn add(&mut self, frontends: &[Frontend], until: Instant) -> usize {
        for (done, frontend) in (1..).zip(frontends) {
            for (choice, algorithm) in sets(frontend) {
                let encode = || (choice.clone(), encode::set(choice, algorithm).into());
                match algorithm {
                    Algorithm::Random => {}
                    Algorithm::Maglev => _ = self.0.entry(Arc::as_ptr(choice).addr()).or_insert_with(encode),
                }
            }
            if Instant::now() >= until {
                return done;
            }
        }
        frontends.len()
    }

    pub(super) fn set(&self, choice: &Arc<Choice>, algorithm: Algorithm) -> Option<&[Cell]> {
        match algorithm {
            Algorithm::Random => None,
            Algorithm::Maglev => self.0.get(&Arc::as_ptr(choice).addr()).map(|(_, cells)| &**cells),
        }
    }
}
