//! Handshakes that fail, and the backends that the agent ejects for them.

use aya_ebpf::bindings::BPF_NOEXIST;
use lb_common::{
    memory::{Health, HealthKey, LONGEST_BACKOFF_SECONDS},
    tuple::Endpoint,
};

use crate::{kernel::maps, report::Service};

/// Whether a connection's handshake will be seen, so that it can be an ejected backend's trial.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Trial {
    Possible,
    Impossible,
}

#[inline(always)]
fn key(backend: &Endpoint, service: Service) -> HealthKey {
    HealthKey { backend: Endpoint::new(backend.address, backend.port), service: service.0 }
}

#[inline(always)]
pub fn is_ejected(backend: &Endpoint, service: Service) -> bool {
    maps::value(maps::HEALTH.get_ptr_mut(key(backend, service))).is_some_and(|health| health.trial_at != 0)
}

/// Whether a new connection may go to the backend. If it can, it takes up a trial that is due.
///
/// A trial that is long overdue shows that no client can run one, and the backend must not stay out for good.
#[inline(always)]
pub fn admits(backend: &Endpoint, service: Service, trial: Trial) -> bool {
    let Some(health) = maps::value(maps::HEALTH.get_ptr_mut(key(backend, service))) else { return true };
    let now = maps::now();
    if health.trial_at == 0 {
        return true;
    }
    if now < health.trial_at {
        return false;
    }
    let longest = LONGEST_BACKOFF_SECONDS * param!(hz);
    let may_try = trial == Trial::Possible;
    if may_try {
        health.trial_at = now + u64::from(health.backoff);
        health.backoff = (health.backoff * 2).min(longest);
    }
    may_try || now > health.trial_at + u64::from(longest)
}

#[inline(always)]
pub fn failed(backend: &Endpoint, service: Service) {
    let key = key(backend, service);
    match maps::value(maps::HEALTH.get_ptr_mut(key)) {
        Some(health) => health.failures = health.failures.saturating_add(1),
        // A full map, or a lost race, loses one count.
        None => drop(maps::HEALTH.insert(key, Health { trial_at: 0, backoff: 0, failures: 1 }, BPF_NOEXIST.into())),
    }
}

#[inline(always)]
pub fn answered(backend: &Endpoint, service: Service) {
    let key = key(backend, service);
    // The lookup spares a healthy backend the lock that a delete takes.
    if maps::HEALTH.get_ptr(key).is_some() {
        let _ = maps::HEALTH.remove(key);
    }
}
