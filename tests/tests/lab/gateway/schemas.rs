//! Schemas for the parts of Gateway API that Fairlead reads and writes.
//!
//! The API server refuses, prunes and defaults by them as it does by the published ones, so a status that the
//! controller gets wrong fails a test.

use serde_json::{Value, json};

const GROUP: &str = "gateway.networking.k8s.io";
const DNS_LABEL: &str = "[a-z0-9]([a-z0-9-]*[a-z0-9])?";

/// The schema of a kind's `spec`, and of its `status` if it has one.
pub fn of(kind: &str) -> Value {
    object(match kind {
        "GatewayClass" => class(),
        "Gateway" => json!({"spec!": gateway_spec(), "status": gateway_status()}),
        "TCPRoute" | "UDPRoute" => route(),
        "ReferenceGrant" => grant(),
        _ => panic!("there is no schema for {kind}"),
    })
}

fn class() -> Value {
    let parameters = object(json!({"group!": group(), "kind!": kind(), "name!": text(253), "namespace": namespace()}));
    let controller = rule(controller_name(), "self == oldSelf");
    let features = keyed("name", list(object(json!({"name!": text(253)})), 0, 64));
    let status = object(json!({"conditions": conditions(0), "supportedFeatures": features}));
    json!({
        "spec!": object(json!({"controllerName!": controller, "description": text(64), "parametersRef": parameters})),
        "status": default(status, pending(&["Accepted"])),
    })
}

fn gateway_spec() -> Value {
    let from = default(one_of(&["All", "Selector", "Same"]), "Same");
    let namespaces = default(object(json!({"from": from, "selector": selector()})), json!({}));
    let allowed = default(object(json!({"namespaces": namespaces, "kinds": route_kinds()})), json!({}));
    let listener = object(json!({
        "name!": dns_name(), "port!": port(), "protocol!": text(255), "hostname": text(253), "tls": opaque(),
        "allowedRoutes": allowed,
    }));
    let listener = rule(listener, "!(self.protocol in ['TCP', 'UDP']) || !(has(self.hostname) || has(self.tls))");
    let parameters = object(json!({"group!": group(), "kind!": kind(), "name!": text(253)}));
    object(json!({
        "gatewayClassName!": text(253),
        "listeners!": keyed("name", list(listener, 1, 64)),
        "addresses": addresses("value"),
        "infrastructure": object(json!({"labels": strings(), "annotations": strings(), "parametersRef": parameters})),
    }))
}

fn gateway_status() -> Value {
    let listener = object(json!({
        "name!": dns_name(), "attachedRoutes!": number(0, i32::MAX.into()), "conditions!": conditions(0),
        "supportedKinds": route_kinds(),
    }));
    let status = object(json!({
        "addresses": addresses("value!"), "conditions": conditions(0), "listeners": keyed("name", list(listener, 0, 64)),
    }));
    default(status, pending(&["Accepted", "Programmed"]))
}

fn route() -> Value {
    let parent = object(json!({
        "group": default(group(), GROUP), "kind": default(kind(), "Gateway"), "name!": text(253),
        "namespace": namespace(), "sectionName": dns_name(), "port": port(),
    }));
    let backend = object(json!({
        "group": default(group(), ""), "kind": default(kind(), "Service"), "name!": text(253),
        "namespace": namespace(), "port": port(), "weight": default(number(0, 1_000_000), 1),
    }));
    let backend = rule(backend, "has(self.port) || self.group != '' || self.kind != 'Service'");
    let rules = list(object(json!({"name": dns_name(), "backendRefs!": list(backend, 1, 16)})), 1, 1);
    let verdict =
        object(json!({"parentRef!": parent, "controllerName!": controller_name(), "conditions!": conditions(1)}));
    json!({
        "spec!": object(json!({"parentRefs": list(parent, 0, 32), "rules!": rules})),
        "status": object(json!({"parents!": list(verdict, 0, 32)})),
    })
}

fn grant() -> Value {
    let from = object(json!({"group!": group(), "kind!": kind(), "namespace!": namespace()}));
    let to = object(json!({"group!": group(), "kind!": kind(), "name": text(253)}));
    json!({"spec!": object(json!({"from!": list(from, 1, 16), "to!": list(to, 1, 16)}))})
}

fn conditions(least: u32) -> Value {
    let condition = object(json!({
        "type!": text(316),
        "status!": one_of(&["True", "False", "Unknown"]),
        "reason!": matching(1024, "[A-Za-z]([A-Za-z0-9_,:]*[A-Za-z0-9_])?"),
        "message!": {"type": "string", "maxLength": 32_768},
        "lastTransitionTime!": {"type": "string", "format": "date-time"},
        "observedGeneration": {"type": "integer", "minimum": 0},
    }));
    keyed("type", list(condition, least, 8))
}

/// The status that an object has until a controller writes one.
fn pending(kinds: &[&str]) -> Value {
    let since = "1970-01-01T00:00:00Z";
    let condition = |kind| json!({"type": kind, "status": "Unknown", "reason": "Pending", "message": "", "lastTransitionTime": since});
    json!({"conditions": Vec::from_iter(kinds.iter().map(condition))})
}

fn addresses(value_field: &str) -> Value {
    let address = object(json!({"type": default(text(253), "IPAddress"), value_field: text(253)}));
    list(rule(address, "self.type != 'IPAddress' || !has(self.value) || isIP(self.value)"), 0, 16)
}

fn route_kinds() -> Value {
    list(object(json!({"group": default(group(), GROUP), "kind!": kind()})), 0, 8)
}

fn selector() -> Value {
    let values = json!({"type": "array", "items": {"type": "string"}});
    let expression = object(json!({"key!": text(317), "operator!": text(63), "values": values}));
    object(json!({"matchLabels": strings(), "matchExpressions": {"type": "array", "items": expression}}))
}

fn controller_name() -> Value {
    matching(253, &format!(r"{DNS_LABEL}(\.{DNS_LABEL})*/\S+"))
}

fn dns_name() -> Value {
    matching(253, &format!(r"{DNS_LABEL}(\.{DNS_LABEL})*"))
}

fn group() -> Value {
    matching(253, &format!(r"({DNS_LABEL}(\.{DNS_LABEL})*)?"))
}

fn kind() -> Value {
    matching(63, "[A-Za-z]([A-Za-z0-9-]*[A-Za-z0-9])?")
}

fn namespace() -> Value {
    matching(63, DNS_LABEL)
}

fn port() -> Value {
    number(1, 65_535)
}

/// A field whose name ends in `!` is required.
fn object(fields: Value) -> Value {
    let fields = fields.as_object().expect("fields");
    let required = Vec::from_iter(fields.keys().filter_map(|name| name.strip_suffix('!')));
    let properties = fields.iter().map(|(name, schema)| (name.trim_end_matches('!'), schema.clone()));
    json!({"type": "object", "required": required, "properties": Value::from_iter(properties)})
}

fn list(items: Value, least: u32, most: u32) -> Value {
    json!({"type": "array", "items": items, "minItems": least, "maxItems": most})
}

/// No two items of the list may have the same `key`.
fn keyed(key: &str, mut list: Value) -> Value {
    list["x-kubernetes-list-type"] = "map".into();
    list["x-kubernetes-list-map-keys"] = json!([key]);
    list
}

fn default(mut schema: Value, value: impl Into<Value>) -> Value {
    schema["default"] = value.into();
    schema
}

fn rule(mut schema: Value, rule: &str) -> Value {
    schema["x-kubernetes-validations"] = json!([{"rule": rule}]);
    schema
}

fn text(longest: u32) -> Value {
    json!({"type": "string", "minLength": 1, "maxLength": longest})
}

fn matching(longest: u32, pattern: &str) -> Value {
    json!({"type": "string", "maxLength": longest, "pattern": format!("^{pattern}$")})
}

fn one_of(words: &[&str]) -> Value {
    json!({"type": "string", "enum": words})
}

fn number(least: i64, most: i64) -> Value {
    json!({"type": "integer", "minimum": least, "maximum": most})
}

fn strings() -> Value {
    json!({"type": "object", "additionalProperties": {"type": "string"}})
}

/// For what Fairlead only notes the presence of.
fn opaque() -> Value {
    json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
}
