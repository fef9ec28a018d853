//! The periodic check of the kernel's tables, which goes a little further at each call.

use std::{sync::Arc, time::Instant};

use lb_common::{internal::policy::EndpointFilter, plan::Blob};

use super::{
    policy::{NodePolicy, add_endpoints},
    services::Services,
};
use crate::plan::ServicePlan;

pub(super) struct Audit {
    repaired: usize,
    drifted: usize,
    unchecked: Vec<Blob>,
    /// The filter of endpoints is made afresh, which is the only way for one to leave it.
    endpoints: Box<EndpointFilter>,
    unlisted: Vec<Arc<ServicePlan>>,
}

impl Audit {
    pub fn begin(services: &mut Services) -> Self {
        let (repaired, unchecked) = services.tables.repair();
        let (endpoints, unlisted) = (Box::new(bytemuck::Zeroable::zeroed()), services.plans().cloned().collect());
        Self { repaired, drifted: 0, unchecked, endpoints, unlisted }
    }

    /// For each plan that is written meanwhile.
    pub fn add(&self, plan: &ServicePlan) {
        add_endpoints(&self.endpoints, plan);
    }

    /// Goes on while there is time. At the end, returns how many things differed.
    pub fn advance(&mut self, services: &mut Services, policy: &NodePolicy, until: Option<Instant>) -> Option<usize> {
        loop {
            if let Some(blob) = self.unchecked.pop() {
                self.drifted += usize::from(!services.tables.is_sound(blob));
            } else if let Some(plan) = self.unlisted.pop() {
                self.add(&plan);
            } else {
                break;
            }
            if until.is_some_and(|until| Instant::now() >= until) {
                return None;
            }
        }
        if self.drifted > 0 {
            services.rewrite_all();
        }
        policy.keep_endpoints(&self.endpoints);
        Some(self.repaired + self.drifted)
    }
}
