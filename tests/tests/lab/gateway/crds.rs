//! Gateway API's definitions: the published ones from the folder `GATEWAY_API_CRDS`, or else stand-ins that
//! validate and default alike.

use std::{env, fs, io::Write};

use lb_tests::{Api, Lab, documents, path_of};
use serde_json::{Value, json};

use super::{CONTROLLER, object, schemas};

const KINDS: [(&str, &str); 5] = [
    ("GatewayClass", "gatewayclasses"),
    ("Gateway", "gateways"),
    ("TCPRoute", "tcproutes"),
    ("UDPRoute", "udproutes"),
    ("ReferenceGrant", "referencegrants"),
];

pub fn install(api: &Api) {
    let (source, definitions): (_, Vec<_>) = match env::var("GATEWAY_API_CRDS").ok().filter(|dir| !dir.is_empty()) {
        Some(dir) => (format!("the CRDs in {dir}"), published(&dir)),
        None => ("stand-in CRDs, as GATEWAY_API_CRDS is unset".into(), KINDS.map(stand_in).into()),
    };
    // Past the test harness, which would show `eprintln!` only on a failure.
    std::io::stderr().write_all(format!("Gateway API: using {source}\n").as_bytes()).unwrap();
    for definition in &definitions {
        api.apply(definition);
    }
}

fn published(dir: &str) -> Vec<Value> {
    let files = fs::read_dir(dir).unwrap_or_else(|error| panic!("GATEWAY_API_CRDS={dir}: {error}"));
    let files =
        files.map(|entry| entry.unwrap().path()).filter(|path| path.extension().is_some_and(|end| end == "yaml"));
    let all: Vec<_> = files.flat_map(|path| documents(&fs::read_to_string(path).unwrap())).collect();
    let find = |(kind, _)| {
        let definition = all.iter().find(|definition| definition["spec"]["names"]["kind"] == kind);
        let mut definition = definition.unwrap_or_else(|| panic!("GATEWAY_API_CRDS={dir} lacks {kind}")).clone();
        definition.as_object_mut().unwrap().remove("status");
        definition
    };
    KINDS.map(find).into()
}

pub fn stand_in((kind, plural): (&str, &str)) -> Value {
    let subresources = if kind == "ReferenceGrant" { json!({}) } else { json!({"status": {}}) };
    let version = |name: &str| {
        let schema = json!({"openAPIV3Schema": schemas::of(kind)});
        let storage = (name == "v1") != (kind == "ReferenceGrant");
        json!({"name": name, "served": true, "storage": storage, "schema": schema, "subresources": subresources})
    };
    let names = if kind.ends_with("Route") { &["v1"][..] } else { &["v1", "v1beta1"] };
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": format!("{plural}.gateway.networking.k8s.io"),
            "annotations": {"api-approved.kubernetes.io": "unapproved, a stand-in for tests"},
        },
        "spec": {
            "group": "gateway.networking.k8s.io",
            "names": {"kind": kind, "plural": plural},
            "scope": if kind == "GatewayClass" { "Cluster" } else { "Namespaced" },
            "versions": Vec::from_iter(names.iter().copied().map(version)),
        },
    })
}

/// Whichever definitions the other tests use, they must be able to catch a wrong object or status.
#[test]
fn the_definitions_refuse_what_is_invalid_and_add_defaults() {
    let lab = Lab::builder().api_server().without_agents().build();
    let api = lab.api();
    install(api);
    let gateway = |listener: &str| {
        object("Gateway", "default", "edge", &format!("gatewayClassName: fairlead, listeners: [{{{listener}}}]"))
    };
    let route =
        |kind, backend: &str| object(kind, "default", "db", &format!("rules: [{{backendRefs: [{{{backend}}}]}}]"));
    let grant = |to: &str| {
        let from = "group: gateway.networking.k8s.io, kind: TCPRoute, namespace: shop";
        object("ReferenceGrant", "default", "open", &format!("from: [{{{from}}}], to: [{{{to}}}]"))
    };
    let class = |controller: &str| object("GatewayClass", "", "fairlead", &format!("controllerName: {controller}"));

    let stored = api.apply(&gateway("name: db, port: 5432, protocol: TCP"));
    assert_eq!(stored["spec"]["listeners"][0]["allowedRoutes"]["namespaces"]["from"], "Same");
    assert_eq!(api.apply(&class(CONTROLLER))["status"]["conditions"][0]["reason"], "Pending");
    api.apply(&grant("group: '', kind: Service"));
    for kind in ["TCPRoute", "UDPRoute"] {
        let backend = &api.apply(&route(kind, "name: db, port: 80"))["spec"]["rules"][0]["backendRefs"][0];
        assert_eq!(*backend, json!({"group": "", "kind": "Service", "name": "db", "port": 80, "weight": 1}));
    }

    let patch = |path: String, body: &Value| api.send("PATCH", &path, "application/merge-patch+json", body).unwrap();
    for invalid in [
        gateway("name: db, port: 0, protocol: TCP"),
        gateway("name: db, port: 5432, protocol: TCP, hostname: example.com"),
        class("example.com/another"),
        grant("kind: Service"),
        route("TCPRoute", "name: db"),
        route("UDPRoute", "name: db, port: 80, weight: -1"),
    ] {
        let (code, answer) = patch(path_of(&invalid), &invalid);
        assert_eq!(code, 422, "{invalid} got {answer}");
    }
    let condition = json!({"type": "Accepted", "status": "True", "reason": "two words", "message": ""});
    for status in [json!({"conditions": [condition]}), json!({"addresses": [{"value": "nowhere"}]})] {
        let (code, answer) = patch(format!("{}/status", path_of(&stored)), &json!({"status": status}));
        assert_eq!(code, 422, "{status} got {answer}");
    }
}
