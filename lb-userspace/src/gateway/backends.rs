//! Which Services a route's `backendRefs` reach.

use super::{BackendRef, Condition, Id, Store};
use crate::model::{Key, Protocol};

/// The ports of a Service that Fairlead balances. `None` for one that is absent, headless, an ExternalName or
/// another proxy's.
pub type ServicePorts = Option<Vec<(Protocol, u16)>>;

/// One `backendRefs` entry's part of a route's connections.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Share {
    pub weight: u32,
    /// The Service and its port, or the false `ResolvedRefs` condition that says why this share is refused.
    pub target: Result<(Key, u16), Condition>,
}

/// A route's shares, in the order of its spec.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Backends(pub Vec<Share>);

impl Backends {
    /// The route's `ResolvedRefs` condition: the first fault's reason, with every fault's message.
    pub fn resolved_refs(&self) -> Condition {
        let faults: Vec<_> = self.0.iter().filter_map(|share| share.target.as_ref().err()).collect();
        match faults.first() {
            None => Condition::met(Condition::RESOLVED_REFS, "Every backend is found and permitted"),
            Some(first) => {
                let messages: Vec<_> = faults.iter().map(|fault| fault.message.as_str()).collect();
                Condition::unmet(Condition::RESOLVED_REFS, first.reason, messages.join(". "))
            }
        }
    }
}

impl Store {
    /// Resolves a route's `backendRefs`. An absent route has none.
    pub fn backends(&self, route: &Id, ports: impl Fn(&Key) -> ServicePorts) -> Backends {
        let references = self.route(route).into_iter().flat_map(|route| route.backend_refs());
        let shares = references.enumerate().map(|(index, backend)| Share {
            weight: backend.weight.map_or(1, |weight| weight.try_into().unwrap_or(0)),
            target: self.target(route, backend, &ports).map_err(|(reason, fault)| {
                let message = format!("spec.rules[0].backendRefs[{index}]: {fault}");
                Condition::unmet(Condition::RESOLVED_REFS, reason, message)
            }),
        });
        Backends(shares.collect())
    }

    fn target(
        &self,
        route: &Id,
        backend: &BackendRef,
        ports: impl Fn(&Key) -> ServicePorts,
    ) -> Result<(Key, u16), (&'static str, String)> {
        let from = &route.name.namespace;
        let Some(service) = backend.service(from) else {
            let (group, kind) = (&backend.group, backend.kind.as_deref().unwrap_or("Service"));
            return Err(("InvalidKind", format!("kind {kind:?} of group {group:?} is not supported; name a Service")));
        };
        // Permission comes first, so that a route cannot learn what exists in a namespace that is closed to it.
        if service.namespace != *from && !self.grants_in(&service.namespace).any(|g| g.permits(route, &service.name)) {
            let (namespace, kind) = (&service.namespace, route.kind.name());
            let fault = format!("Service {service} needs a ReferenceGrant in {namespace} for {kind}s of {from}");
            return Err(("RefNotPermitted", fault));
        }
        let Some(ports) = ports(&service) else {
            let fault = format!("Service {service} does not exist, has no cluster IP, or belongs to another proxy");
            return Err(("BackendNotFound", fault));
        };
        let wanted = backend.port.unwrap_or_default();
        let numbered = || ports.iter().filter(|(_, port)| i64::from(*port) == wanted);
        match (numbered().find(|(protocol, _)| Some(*protocol) == route.kind.protocol()), numbered().next()) {
            (Some((_, port)), _) => Ok((service, *port)),
            (None, Some((other, _))) => Err((
                "UnsupportedProtocol",
                format!("port {wanted} of Service {service} is {other}, which a {} cannot carry", route.kind.name()),
            )),
            (None, None) => Err(("BackendNotFound", format!("Service {service} has no port {wanted}"))),
        }
    }
}
