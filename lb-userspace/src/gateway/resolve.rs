//! Which Gateways are served, and which routes attach to their listeners.

use std::{collections::BTreeMap, net::IpAddr};

use super::{
    Class, Condition, FromNamespaces, Gateway, Id, Kind, Listener, Origin, ParametersRef, ParentRef, Route, Store,
    listeners, validate,
};
use crate::model::{Key, Protocol};

/// A Gateway of one of Fairlead's classes, with its routes.
#[derive(Clone, Debug)]
pub struct ResolvedGateway<'a> {
    pub gateway: &'a Gateway,
    /// While this is false, nothing of the Gateway is served.
    pub accepted: Condition,
    /// In the order of its spec.
    pub listeners: Vec<ResolvedListener>,
    /// Each route's `Accepted` condition, by the index of the `parentRefs` entry that names this Gateway.
    pub parents: BTreeMap<(Id, usize), Condition>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ResolvedListener {
    pub name: String,
    /// What it listens on. `None` unless it is accepted.
    pub socket: Option<(Protocol, u16)>,
    pub supported_kind: Option<Kind>,
    pub accepted: Condition,
    pub resolved_refs: Condition,
    pub conflicted: Condition,
    /// The attached routes, oldest first. The first takes all the traffic.
    pub routes: Vec<Id>,
}

impl ResolvedGateway<'_> {
    /// The addresses to serve. Under an API server only the controller gives a Gateway an address, through its
    /// status. One from a file, with none there, gets those that it asks for.
    pub fn addresses(&self) -> Vec<IpAddr> {
        let mut addresses = self.gateway.assigned.clone();
        if addresses.is_empty() && self.gateway.origin == Origin::File {
            addresses = self.gateway.requested().collect();
        }
        addresses.retain(|address| self.accepted.status && !address.is_unspecified());
        addresses.sort_unstable();
        addresses.dedup();
        addresses
    }
}

/// The `Accepted` condition of one of Fairlead's classes.
pub fn class_accepted(class: &Class) -> Condition {
    match &class.parameters_ref {
        None => Condition::met(Condition::ACCEPTED, "Fairlead serves this class"),
        Some(parameters) => no_parameters("spec.parametersRef", parameters),
    }
}

fn no_parameters(field: &str, ParametersRef { kind, name }: &ParametersRef) -> Condition {
    let message = format!("{field} names {kind} {name:?}; Fairlead takes no parameters, so remove it");
    Condition::unmet(Condition::ACCEPTED, "InvalidParameters", message)
}

impl Store {
    /// Resolves a Gateway, unless it is absent or of another controller's class.
    pub fn resolve(&self, name: &Key) -> Option<ResolvedGateway<'_>> {
        let gateway = self.gateway(name)?;
        let class = self.class(&gateway.spec.gateway_class_name)?;
        let specs = &gateway.spec.listeners;
        let mut listeners: Vec<_> = (0..specs.len()).map(|index| listeners::resolve(index, specs)).collect();

        let mut routes: Vec<_> = self.routes_of(name).collect();
        // A route with no timestamp, from a file, counts as the newest.
        routes.sort_by_cached_key(|(key, route)| (route.created.is_none(), route.created, key.name.to_string()));
        let mut parents = BTreeMap::new();
        for (key, route) in routes {
            let valid = validate::route(route, &key.name.namespace);
            for (index, parent) in route.spec.parent_refs.iter().enumerate() {
                if parent.gateway(&key.name.namespace).as_ref() != Some(name) {
                    continue;
                }
                let accepted = match &valid {
                    Ok(()) => self.attach((key, route), parent, name, specs, &mut listeners),
                    Err(message) => Condition::unmet(Condition::ACCEPTED, "UnsupportedValue", message),
                };
                parents.insert((key.clone(), index), accepted);
            }
        }
        Some(ResolvedGateway { gateway, accepted: gateway_accepted(gateway, class, &listeners), listeners, parents })
    }

    /// Adds a route to the listeners that `parent` selects and that allow it, and returns its `Accepted` condition.
    fn attach(
        &self,
        (route, object): (&Id, &Route),
        parent: &ParentRef,
        gateway: &Key,
        specs: &[Listener],
        listeners: &mut [ResolvedListener],
    ) -> Condition {
        let (mut attached, mut refusals) = (Vec::new(), Vec::new());
        for (spec, listener) in specs.iter().zip(listeners) {
            if parent.section_name.as_ref().is_some_and(|section| *section != spec.name)
                || parent.port.is_some_and(|port| port != spec.port)
            {
                continue;
            }
            if listener.supported_kind != Some(route.kind) {
                refusals.push(format!("listener {:?} takes no {}", spec.name, route.kind.name()));
            } else if !self.admits(spec, gateway, &route.name.namespace, object.origin) {
                let namespace = &route.name.namespace;
                refusals.push(format!("allowedRoutes of listener {:?} leaves out namespace {namespace}", spec.name));
            } else {
                if !listener.routes.contains(route) {
                    listener.routes.push(route.clone());
                }
                attached.push(match &listener.routes[0] {
                    oldest if oldest == route => format!("{:?}", spec.name),
                    oldest => format!("{:?} (where the older {oldest} takes all traffic)", spec.name),
                });
            }
        }
        if !attached.is_empty() {
            Condition::met(Condition::ACCEPTED, format!("Attached to listener {}", attached.join(", ")))
        } else if !refusals.is_empty() {
            let message = format!("Gateway {gateway}: {}", refusals.join("; "));
            Condition::unmet(Condition::ACCEPTED, "NotAllowedByListeners", message)
        } else {
            let section = parent.section_name.as_ref().map(|section| format!(" named {section:?}")).unwrap_or_default();
            let port = parent.port.map(|port| format!(" on port {port}")).unwrap_or_default();
            let message = format!("Gateway {gateway} has no listener{section}{port}; correct spec.parentRefs");
            Condition::unmet(Condition::ACCEPTED, "NoMatchingParent", message)
        }
    }

    fn admits(&self, listener: &Listener, gateway: &Key, namespace: &str, origin: Origin) -> bool {
        let allowed = &listener.allowed_routes.namespaces;
        match allowed.from {
            FromNamespaces::All => true,
            FromNamespaces::Same => *gateway.namespace == *namespace,
            FromNamespaces::Selector => match (&allowed.selector, self.namespace_labels(namespace, origin)) {
                (Some(Ok(selector)), Some(labels)) => selector.matches(&labels),
                _ => false,
            },
        }
    }
}

fn gateway_accepted(gateway: &Gateway, class: &Class, listeners: &[ResolvedListener]) -> Condition {
    let refuse = |reason, message: String| Condition::unmet(Condition::ACCEPTED, reason, message);
    let spec = &gateway.spec;
    if let Some(parameters) = &class.parameters_ref {
        return no_parameters(&format!("spec.parametersRef of GatewayClass {}", spec.gateway_class_name), parameters);
    }
    if let Some(parameters) = &spec.infrastructure.parameters_ref {
        return no_parameters("spec.infrastructure.parametersRef", parameters);
    }
    if let Err(message) = validate::gateway(gateway) {
        return refuse("Invalid", message);
    }
    if let Some(index) = spec.addresses.iter().position(|address| !address.is_ip()) {
        let kind = spec.addresses[index].kind.as_deref().unwrap_or_default();
        return refuse("UnsupportedAddress", format!("spec.addresses[{index}].type is {kind:?}; use IPAddress"));
    }
    let (good, bad): (Vec<_>, Vec<_>) = listeners.iter().partition(|listener| listener.accepted.status);
    if bad.is_empty() {
        return Condition::met(Condition::ACCEPTED, "The Gateway is valid");
    }
    let faults: Vec<_> = bad.iter().map(|bad| format!("{:?} ({})", bad.name, bad.accepted.message)).collect();
    let names: Vec<_> = good.iter().map(|good| format!("{:?}", good.name)).collect();
    let names = if names.is_empty() { "none".into() } else { names.join(", ") };
    let message = format!("Listeners not accepted: {}. Accepted: {names}", faults.join(", "));
    Condition { status: !good.is_empty(), ..refuse("ListenersNotValid", message) }
}
