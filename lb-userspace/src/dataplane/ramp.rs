//! Slow start: a new backend's weight grows in steps, each published as a new set.

use std::{
    cell::LazyCell,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use rustc_hash::{FxHashMap, FxHashSet};

use crate::plan::{Backend, Choice, Frontend, ServicePlan};

/// A new backend starts at one step, a twentieth of its weight.
const STEPS: u32 = 20;

/// The backends of one owner that are still growing.
pub(super) struct Ramp {
    /// When each joined, and how long it takes.
    growing: FxHashMap<SocketAddr, (Instant, Duration)>,
    /// The moment that the published weights are for.
    pub at: Instant,
}

/// Under DSR every node must weigh the backends alike, so none ramps by its own clock.
fn choices(frontend: &Frontend) -> impl Iterator<Item = &Arc<Choice>> {
    [Some(&frontend.internal), (!frontend.options.dsr).then_some(&frontend.external)].into_iter().flatten()
}

impl Ramp {
    /// What is growing once `old` has become `new`, if anything is.
    pub fn after(ramp: Option<&Self>, old: &ServicePlan, new: &ServicePlan) -> Option<Self> {
        let (at, mut growing) = (Instant::now(), FxHashMap::default());
        let chosen_before = LazyCell::new(|| {
            let choices = old.frontends.iter().flat_map(|old| [&old.internal, &old.external]);
            choices.flat_map(|choice| &choice.backends).map(|backend| backend.address).collect::<FxHashSet<_>>()
        });
        for frontend in &new.frontends {
            let Some(duration) = frontend.options.slow_start else { continue };
            for address in choices(frontend).flat_map(|choice| &choice.backends).map(|backend| backend.address) {
                let is_new = || !chosen_before.contains(&address);
                let joined = ramp.and_then(|ramp| ramp.growing.get(&address)).map(|known| known.0);
                if let Some(joined) = joined.or_else(|| is_new().then_some(at)).filter(|&joined| at - joined < duration)
                {
                    growing.insert(address, (joined, duration));
                }
            }
        }
        (!growing.is_empty()).then_some(Self { growing, at })
    }

    fn step(&self, address: SocketAddr, at: Instant) -> u32 {
        self.growing.get(&address).map_or(STEPS, |&(joined, duration)| {
            (((at - joined).div_duration_f64(duration) * f64::from(STEPS)) as u32).clamp(1, STEPS)
        })
    }

    pub fn is_due(&self) -> bool {
        let now = Instant::now();
        self.growing.keys().any(|&address| self.step(address, now) != self.step(address, self.at))
    }

    pub fn weigh(&self, frontends: &[Frontend]) -> Vec<Frontend> {
        let weighed = |frontend: &Frontend| Frontend {
            internal: self.weigh_choice(&frontend.internal),
            external: if frontend.options.dsr {
                frontend.external.clone()
            } else {
                self.weigh_choice(&frontend.external)
            },
            ..frontend.clone()
        };
        frontends.iter().map(weighed).collect()
    }

    fn weigh_choice(&self, choice: &Choice) -> Arc<Choice> {
        let total = choice.backends.iter().map(|backend| backend.weight).sum::<u32>() + choice.refused_weight;
        // Large weights have no room to be multiplied, and no need.
        let divisor = if total < i32::MAX as u32 / STEPS { 1 } else { u64::from(STEPS) };
        let scaled = |weight: u32, step: u32| (u64::from(weight) * u64::from(step)).div_ceil(divisor) as u32;
        let weighed = |backend: &Backend| Backend {
            weight: scaled(backend.weight, self.step(backend.address, self.at)),
            ..*backend
        };
        Arc::new(Choice {
            backends: choice.backends.iter().map(weighed).collect(),
            refused_weight: scaled(choice.refused_weight, STEPS),
            ..choice.clone()
        })
    }
}
