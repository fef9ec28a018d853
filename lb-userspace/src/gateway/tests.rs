use serde_json::Value;

use super::*;
use crate::model::{Key, Protocol};

const CLASS: &str = "{metadata: {name: ours}, spec: {controllerName: fairlead.dev/gateway}}";
const LISTENERS: &str = "listeners: [{name: a, port: 1, protocol: TCP}, {name: b, port: 2, protocol: TCP}, \
                         {name: u, port: 1, protocol: UDP}]";
const RULES: &str = "rules: [{backendRefs: [{name: web, port: 80}]}]";

fn parse(kind: Kind, yaml: &str) -> Result<(Id, Object), String> {
    let manifest: Value = serde_saphyr::from_str(yaml).unwrap();
    let text = |field: &str| manifest["metadata"][field].as_str();
    let namespace = if kind.is_namespaced() { text("namespace").unwrap_or("default") } else { "" };
    let key = Id { kind, name: Key::new(namespace, text("name").unwrap()) };
    Object::parse(kind, &manifest, Origin::Api).map(|object| (key, object))
}

fn put(store: &mut Store, kind: Kind, yaml: &str) -> Affected {
    let (key, object) = parse(kind, yaml).unwrap();
    store.set(&key, Some(object))
}

fn edge() -> Key {
    Key::new("default", "edge")
}

fn with_gateway(spec: &str) -> Store {
    let mut store = Store::default();
    put(&mut store, Kind::GatewayClass, CLASS);
    put(&mut store, Kind::Gateway, &format!("{{metadata: {{name: edge}}, spec: {{gatewayClassName: ours, {spec}}}}}"));
    store
}

fn route(store: &mut Store, metadata: &str, parent: &str, rules: &str) -> Id {
    let yaml = format!("{{metadata: {{{metadata}}}, spec: {{parentRefs: [{{name: edge, {parent}}}], {rules}}}}}");
    let (key, object) = parse(Kind::TcpRoute, &yaml).unwrap();
    store.set(&key, Some(object));
    key
}

fn accepted(store: &Store, route: &Id) -> Condition {
    store.resolve(&edge()).unwrap().parents[&(route.clone(), 0)].clone()
}

fn attached(store: &Store) -> Vec<usize> {
    store.resolve(&edge()).unwrap().listeners.iter().map(|listener| listener.routes.len()).collect()
}

fn web_ports(service: &Key) -> ServicePorts {
    (&*service.name == "web").then(|| vec![(Protocol::Tcp, 80), (Protocol::Udp, 53)])
}

#[test]
fn a_parent_ref_selects_listeners_by_name_port_and_protocol() {
    for (parent, reason, counts) in [
        ("kind: Gateway", "Accepted", [1, 1, 0]),
        ("sectionName: b", "Accepted", [0, 1, 0]),
        ("port: 1", "Accepted", [1, 0, 0]),
        ("sectionName: b, port: 2", "Accepted", [0, 1, 0]),
        ("sectionName: b, port: 1", "NoMatchingParent", [0, 0, 0]),
        ("sectionName: nope", "NoMatchingParent", [0, 0, 0]),
        ("sectionName: u", "NotAllowedByListeners", [0, 0, 0]),
    ] {
        let mut store = with_gateway(LISTENERS);
        let key = route(&mut store, "name: r", parent, RULES);
        assert_eq!((accepted(&store, &key).reason, attached(&store)), (reason, counts.to_vec()), "{parent}");
    }
}

#[test]
fn allowed_routes_decide_which_namespaces_attach() {
    for (namespaces, admitted) in [
        ("null", false),
        ("{from: All}", true),
        ("{from: Selector, selector: {}}", true),
        ("{from: Selector, selector: {matchLabels: {team: red}}}", true),
        ("{from: Selector, selector: {matchLabels: {team: blue}}}", false),
        ("{from: Selector, selector: {matchLabels: {kubernetes.io/metadata.name: shop}}}", true),
        ("{from: Selector, selector: {matchExpressions: [{key: team, operator: NotIn, values: [red]}]}}", false),
        ("{from: Selector, selector: {matchExpressions: [{key: team, operator: In, values: [x, red]}]}}", true),
        ("{from: Selector, selector: {matchExpressions: [{key: tier, operator: DoesNotExist}]}}", true),
        ("{from: Selector, selector: {matchExpressions: [{key: tier, operator: Exists}]}}", false),
        ("{from: Selector}", false),
    ] {
        let listener = format!("name: a, port: 1, protocol: TCP, allowedRoutes: {{namespaces: {namespaces}}}");
        let mut store = with_gateway(&format!("listeners: [{{{listener}}}]"));
        let key = route(&mut store, "name: r, namespace: shop", "namespace: default", RULES);
        assert_eq!(accepted(&store, &key).status, namespaces == "{from: All}", "an unknown namespace: {namespaces}");
        let affected = put(&mut store, Kind::Namespace, "{metadata: {name: shop, labels: {team: red}}}");
        assert_eq!((accepted(&store, &key).status, affected), (admitted, [edge()].into()), "{namespaces}");
    }
}

#[test]
fn the_oldest_route_wins_and_names_break_ties() {
    let mut store = with_gateway(LISTENERS);
    let keys = [
        route(&mut store, "name: z, creationTimestamp: '2025-01-01T00:00:00Z'", "port: 1", RULES),
        route(&mut store, "name: b, creationTimestamp: '2025-01-02T00:00:00Z'", "port: 1", RULES),
        route(&mut store, "name: c, creationTimestamp: '2025-01-02T00:00:00Z'", "port: 1", RULES),
        route(&mut store, "name: a", "port: 1", RULES),
    ];
    assert_eq!(store.resolve(&edge()).unwrap().listeners[0].routes, keys);
    let loser = accepted(&store, &keys[1]);
    assert!(loser.status && loser.message.contains("TCPRoute default/z takes all traffic"), "{loser:?}");
}

#[test]
fn indistinct_listeners_all_lose() {
    let store = with_gateway(
        "listeners: [{name: a, port: 1, protocol: TCP}, {name: b, port: 1, protocol: TCP}, \
         {name: c, port: 2, protocol: TCP}, {name: d, port: 2, protocol: HTTPS}, {name: e, port: 2, protocol: UDP}]",
    );
    let resolved = store.resolve(&edge()).unwrap();
    let seen: Vec<_> = resolved.listeners.iter().map(|l| (l.conflicted.status, l.socket)).collect();
    assert_eq!(seen, [(true, None), (true, None), (true, None), (true, None), (false, Some((Protocol::Udp, 2)))]);
    assert_eq!((resolved.accepted.status, resolved.accepted.reason), (true, "ListenersNotValid"));
}

#[test]
fn a_refused_gateway_names_the_field_and_serves_nothing() {
    let listener = |fields: &str| format!("addresses: [{{value: 192.0.2.1}}], listeners: [{{name: a, {fields}}}]");
    let odd = "{namespaces: {from: Selector, selector: {matchExpressions: [{key: k, operator: Near}]}}}";
    for (spec, reason, names) in [
        (listener("port: 1, protocol: HTTP"), "ListenersNotValid", "protocol is \"HTTP\""),
        (listener("port: 70000, protocol: TCP"), "ListenersNotValid", "port is 70000"),
        (listener("port: 1, protocol: TCP, hostname: x"), "ListenersNotValid", "hostname is \"x\""),
        (listener("port: 1, protocol: UDP, tls: {mode: Passthrough}"), "ListenersNotValid", "tls is set"),
        (listener("port: 1, protocol: TCP}, {name: a, port: 2, protocol: TCP"), "Invalid", "[1].name is \"a\""),
        (listener(&format!("port: 1, protocol: TCP, allowedRoutes: {odd}")), "ListenersNotValid", "is \"Near\""),
        ("listeners: []".into(), "Invalid", "spec.listeners has 0"),
        (format!("{LISTENERS}, addresses: [{{value: 10.0.0}}]"), "Invalid", "value is \"10.0.0\""),
        (format!("{LISTENERS}, addresses: [{{value: 0.0.0.0}}]"), "Invalid", "value is \"0.0.0.0\""),
        (format!("{LISTENERS}, addresses: [{{type: Hostname, value: x}}]"), "UnsupportedAddress", "\"Hostname\""),
        (format!("{LISTENERS}, infrastructure: {{parametersRef: {{kind: K, name: p}}}}"), "InvalidParameters", "\"p\""),
    ] {
        let store = with_gateway(&spec);
        let resolved = store.resolve(&edge()).unwrap();
        assert_eq!((resolved.accepted.status, resolved.accepted.reason), (false, reason), "{spec}");
        assert!(resolved.accepted.message.contains(names), "{}", resolved.accepted.message);
        assert!(resolved.addresses().is_empty());
    }
}

#[test]
fn unsupported_route_kinds_are_left_out_of_supported_kinds() {
    for (kinds, supported) in [("{kind: UDPRoute}", None), ("{kind: Other}, {kind: TCPRoute}", Some(Kind::TcpRoute))] {
        let listener = format!("name: a, port: 1, protocol: TCP, allowedRoutes: {{kinds: [{kinds}]}}");
        let store = with_gateway(&format!("listeners: [{{{listener}}}]"));
        let listener = &store.resolve(&edge()).unwrap().listeners[0];
        assert_eq!((listener.supported_kind, listener.resolved_refs.reason), (supported, "InvalidRouteKinds"));
    }
}

#[test]
fn an_address_in_the_spec_is_not_served_until_the_controller_grants_it() {
    let store = with_gateway(&format!("{LISTENERS}, addresses: [{{value: 192.0.2.1}}]"));
    let resolved = store.resolve(&edge()).unwrap();
    assert!(resolved.addresses().is_empty());
}

#[test]
fn an_invalid_route_does_not_attach() {
    for (rules, names) in [
        ("rules: []", "spec.rules has 0"),
        ("rules: [{}]", "backendRefs has 0"),
        ("rules: [{backendRefs: [{name: web}]}]", "backendRefs[0].port is missing"),
        ("rules: [{backendRefs: [{name: web, port: 80, weight: -1}]}]", "weight is -1"),
        ("rules: [{backendRefs: [{name: web, port: 80, weight: 1000001}]}]", "weight is 1000001"),
    ] {
        let mut store = with_gateway(LISTENERS);
        let key = route(&mut store, "name: r", "port: 1", rules);
        let condition = accepted(&store, &key);
        assert!(condition.reason == "UnsupportedValue" && condition.message.contains(names), "{condition:?}");
        assert_eq!(attached(&store), [0, 0, 0]);
    }
}

#[test]
fn an_unreadable_object_names_its_field() {
    let yaml = "{metadata: {name: r}, spec: {rules: [{backendRefs: [{name: web, weight: lots}]}]}}";
    let error = parse(Kind::UdpRoute, yaml).unwrap_err();
    assert!(error.starts_with("spec.rules[0].backendRefs[0].weight: "), "{error}");
    assert!(error.contains("lots"), "{error}");
}

#[test]
fn each_bad_backend_has_its_reason() {
    for (backend, reason) in [
        ("name: web, port: 80", "ResolvedRefs"),
        ("name: gone, port: 80", "BackendNotFound"),
        ("name: web, port: 81", "BackendNotFound"),
        ("name: web, port: 53", "UnsupportedProtocol"),
        ("name: web, kind: Bucket", "InvalidKind"),
        ("name: web, group: example.com, port: 80", "InvalidKind"),
        ("name: gone, namespace: shop, port: 80", "RefNotPermitted"),
    ] {
        let mut store = with_gateway(LISTENERS);
        let key = route(&mut store, "name: r", "port: 1", &format!("rules: [{{backendRefs: [{{{backend}}}]}}]"));
        let backends = store.backends(&key, web_ports);
        assert_eq!((backends.resolved_refs().reason, backends.0[0].weight), (reason, 1), "{backend}");
        assert!(accepted(&store, &key).status, "{backend}");
    }
}

#[test]
fn a_grant_must_match_in_every_field() {
    for (namespace, from, to, permitted) in [
        ("shop", "kind: TCPRoute, namespace: default", "kind: Service", true),
        ("shop", "kind: TCPRoute, namespace: default", "kind: Service, name: web", true),
        ("shop", "kind: TCPRoute, namespace: default", "kind: Service, name: other", false),
        ("shop", "kind: TCPRoute, namespace: default", "kind: Secret", false),
        ("shop", "kind: UDPRoute, namespace: default", "kind: Service", false),
        ("shop", "kind: TCPRoute, namespace: other", "kind: Service", false),
        ("default", "kind: TCPRoute, namespace: default", "kind: Service", false),
    ] {
        let mut store = with_gateway(LISTENERS);
        let rules = "rules: [{backendRefs: [{name: web, namespace: shop, port: 80}]}]";
        let key = route(&mut store, "name: r", "port: 1", rules);
        let spec = format!("from: [{{group: {GROUP}, {from}}}], to: [{{group: '', {to}}}]");
        let grant = format!("{{metadata: {{name: g, namespace: {namespace}}}, spec: {{{spec}}}}}");
        let affected = put(&mut store, Kind::ReferenceGrant, &grant);
        assert_eq!(store.backends(&key, web_ports).resolved_refs().status, permitted, "{grant}");
        assert_eq!(affected.contains(&edge()), namespace == "shop");
    }
}

#[test]
fn a_change_affects_only_the_gateways_that_it_bears_on() {
    let mut store = with_gateway(LISTENERS);
    let key = route(&mut store, "name: r", "port: 1", RULES);
    let web = Key::new("default", "web");
    assert_eq!(store.users_of(&web), [edge()].into());
    assert!(store.users_of(&Key::new("default", "other")).is_empty());
    assert!(put(&mut store, Kind::GatewayClass, CLASS).is_empty(), "nothing changed");

    let moved = format!("{{metadata: {{name: r}}, spec: {{parentRefs: [{{name: next}}], {RULES}}}}}");
    assert_eq!(put(&mut store, Kind::TcpRoute, &moved), [edge(), Key::new("default", "next")].into());
    store.set(&key, None);
    assert!(store.users_of(&web).is_empty());

    let theirs = "{metadata: {name: ours}, spec: {controllerName: example.com/other}}";
    assert_eq!(put(&mut store, Kind::GatewayClass, theirs), [edge()].into());
    assert!(store.resolve(&edge()).is_none());
}
