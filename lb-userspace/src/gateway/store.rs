//! The current objects, indexed so that a change touches only the Gateways that it bears on.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;

use super::{CONTROLLER_NAME, Class, FromNamespaces, Gateway, Grant, Id, Kind, Object, Origin, Route};
use crate::model::Key;

/// The label that the API server puts on every namespace.
const NAME_LABEL: &str = "kubernetes.io/metadata.name";

/// The Gateways whose resolution a change may have altered. Some may be absent, or another controller's.
pub type Affected = BTreeSet<Key>;

#[derive(Debug, Default)]
pub struct Store {
    objects: BTreeMap<Id, Object>,
    routes_by_gateway: Index,
    routes_by_service: Index,
}

#[derive(Debug, Default)]
struct Index(FxHashMap<Key, BTreeSet<Id>>);

impl Index {
    fn get(&self, name: &Key) -> impl Iterator<Item = &Id> + use<'_> {
        self.0.get(name).into_iter().flatten()
    }

    fn set(&mut self, name: Key, route: &Id, present: bool) {
        if present {
            self.0.entry(name).or_default().insert(route.clone());
        } else if self.0.get_mut(&name).is_some_and(|routes| routes.remove(route) && routes.is_empty()) {
            self.0.remove(&name);
        }
    }
}

impl Store {
    /// Adds, replaces or removes an object.
    pub fn set(&mut self, key: &Id, object: Option<Object>) -> Affected {
        if self.objects.get(key) == object.as_ref() {
            return Affected::new();
        }
        let mut affected = Affected::new();
        if let Some(Object::Route(old)) = self.objects.remove(key) {
            self.index(key, &old, false, &mut affected);
        }
        if let Some(Object::Route(new)) = &object {
            self.index(key, new, true, &mut affected);
        }
        self.objects.extend(object.map(|object| (key.clone(), object)));

        let Key { namespace, name } = &key.name;
        match key.kind {
            Kind::TcpRoute | Kind::UdpRoute => {}
            Kind::Gateway => affected.extend([key.name.clone()]),
            Kind::GatewayClass => affected.extend(self.gateways_of_class(name).cloned()),
            Kind::Namespace => {
                let routes = self.within(Kind::TcpRoute, name).chain(self.within(Kind::UdpRoute, name));
                affected.extend(routes.flat_map(|(route, _)| self.parents(route)));
            }
            Kind::ReferenceGrant => {
                let services = self.routes_by_service.0.keys().filter(|service| service.namespace == *namespace);
                affected.extend(services.flat_map(|service| self.users_of(service)));
            }
        }
        affected
    }

    fn index(&mut self, key: &Id, route: &Route, present: bool, affected: &mut Affected) {
        let namespace = &key.name.namespace;
        for gateway in route.spec.parent_refs.iter().filter_map(|parent| parent.gateway(namespace)) {
            affected.insert(gateway.clone());
            self.routes_by_gateway.set(gateway, key, present);
        }
        for service in route.backend_refs().filter_map(|backend| backend.service(namespace)) {
            self.routes_by_service.set(service, key, present);
        }
    }

    /// The Gateways with a route that names this Service.
    pub fn users_of(&self, service: &Key) -> Affected {
        self.routes_by_service.get(service).flat_map(|route| self.parents(route)).collect()
    }

    /// The Gateways that a route names.
    pub fn parents(&self, route: &Id) -> Affected {
        let parents = self.route(route).into_iter().flat_map(|route| &route.spec.parent_refs);
        parents.filter_map(|parent| parent.gateway(&route.name.namespace)).collect()
    }

    /// The routes that name a Gateway, attached or not.
    pub fn routes_of(&self, gateway: &Key) -> impl Iterator<Item = (&Id, &Route)> + use<'_> {
        self.routes_by_gateway.get(gateway).filter_map(|key| Some((key, self.route(key)?)))
    }

    /// The keys of all objects of a kind.
    pub fn keys(&self, kind: Kind) -> impl Iterator<Item = &Id> {
        let from = self.objects.range(Id { kind, name: Key::new("", "") }..);
        from.map(|(key, _)| key).take_while(move |key| key.kind == kind)
    }

    pub fn gateways_of_class(&self, class: &str) -> impl Iterator<Item = &Key> {
        let names = self.keys(Kind::Gateway).map(|key| &key.name);
        names.filter(move |name| self.gateway(name).is_some_and(|gateway| gateway.spec.gateway_class_name == class))
    }

    /// A GatewayClass, if it is Fairlead's.
    pub fn class(&self, name: &str) -> Option<&Class> {
        match self.objects.get(&Id { kind: Kind::GatewayClass, name: Key::new("", name) })? {
            Object::Class(class) if class.controller_name == CONTROLLER_NAME => Some(class),
            _ => None,
        }
    }

    pub fn get(&self, key: &Id) -> Option<&Object> {
        self.objects.get(key)
    }

    /// A Gateway, if it is of one of Fairlead's classes.
    pub fn our_gateway(&self, name: &Key) -> Option<&Gateway> {
        self.gateway(name).filter(|gateway| self.class(&gateway.spec.gateway_class_name).is_some())
    }

    /// Whether any GatewayClass is Fairlead's.
    pub fn has_class(&self) -> bool {
        self.keys(Kind::GatewayClass).any(|class| self.class(&class.name.name).is_some())
    }

    /// Whether any of Fairlead's Gateways admits routes by the labels of their namespace.
    pub fn selects_namespaces(&self) -> bool {
        let gateways = self.keys(Kind::Gateway).filter_map(|gateway| self.our_gateway(&gateway.name));
        let mut listeners = gateways.flat_map(|gateway| &gateway.spec.listeners);
        listeners.any(|listener| listener.allowed_routes.namespaces.from == FromNamespaces::Selector)
    }

    /// A Gateway of any class.
    pub fn gateway(&self, name: &Key) -> Option<&Gateway> {
        match self.objects.get(&Id { kind: Kind::Gateway, name: name.clone() })? {
            Object::Gateway(gateway) => Some(gateway),
            _ => None,
        }
    }

    pub fn route(&self, key: &Id) -> Option<&Route> {
        match self.objects.get(key)? {
            Object::Route(route) => Some(route),
            _ => None,
        }
    }

    pub(super) fn grants_in(&self, namespace: &str) -> impl Iterator<Item = &Grant> {
        self.within(Kind::ReferenceGrant, namespace).filter_map(|(_, object)| match object {
            Object::Grant(grant) => Some(grant),
            _ => None,
        })
    }

    /// `None` while a namespace is not yet known, when even a `NotIn` selector must not admit it.
    pub(super) fn namespace_labels(&self, namespace: &str, origin: Origin) -> Option<BTreeMap<String, String>> {
        let mut labels = match self.objects.get(&Id { kind: Kind::Namespace, name: Key::new("", namespace) }) {
            Some(Object::Namespace(labels)) => labels.clone(),
            _ if origin == Origin::File => BTreeMap::new(),
            _ => return None,
        };
        labels.insert(NAME_LABEL.into(), namespace.into());
        Some(labels)
    }

    fn within(&self, kind: Kind, namespace: &str) -> impl Iterator<Item = (&Id, &Object)> {
        let from = self.objects.range(Id { kind, name: Key::new(namespace, "") }..);
        from.take_while(move |(key, _)| key.kind == kind && *key.name.namespace == *namespace)
    }
}
