//! Finds misspelt and misplaced fields in files. An API server would refuse them; unnoticed, they would change the plan.

use serde_json::Value;

use super::fields::SERVICE_NAME_LABEL;
use crate::{gateway, model::nearest, plan::Kind};

/// The path to a mapping, passing through lists, and all the fields that the API has there.
type Shape = &'static [(&'static str, &'static str)];

const METADATA: &str = "name namespace labels annotations uid resourceVersion generation generateName selfLink \
    creationTimestamp deletionTimestamp deletionGracePeriodSeconds finalizers managedFields ownerReferences";

const SERVICE: Shape = &[
    ("", "apiVersion kind metadata spec status"),
    ("metadata", METADATA),
    (
        "spec",
        "type clusterIP clusterIPs ports selector externalIPs externalName externalTrafficPolicy internalTrafficPolicy \
         healthCheckNodePort sessionAffinity sessionAffinityConfig ipFamilies ipFamilyPolicy loadBalancerClass \
         loadBalancerIP loadBalancerSourceRanges allocateLoadBalancerNodePorts publishNotReadyAddresses \
         trafficDistribution",
    ),
    ("spec.ports", "name port protocol targetPort nodePort appProtocol"),
    ("spec.sessionAffinityConfig", "clientIP"),
    ("spec.sessionAffinityConfig.clientIP", "timeoutSeconds"),
    ("status", "loadBalancer conditions"),
    ("status.loadBalancer", "ingress"),
    ("status.loadBalancer.ingress", "ip hostname ipMode ports"),
];

const SLICE: Shape = &[
    ("", "apiVersion kind metadata addressType endpoints ports"),
    ("metadata", METADATA),
    ("ports", "name port protocol appProtocol"),
    ("endpoints", "addresses conditions nodeName zone targetRef hints hostname deprecatedTopology"),
    ("endpoints.conditions", "ready serving terminating"),
    ("endpoints.hints", "forZones forNodes"),
];

const NODE: Shape = &[("", "apiVersion kind metadata spec status"), ("metadata", METADATA)];

const GATEWAY_CLASS: Shape = &[NODE[0], NODE[1], ("spec", "controllerName description parametersRef")];

const GATEWAY: Shape = &[
    NODE[0],
    NODE[1],
    ("spec", "gatewayClassName listeners addresses infrastructure allowedListeners tls defaultScope"),
    ("spec.addresses", "type value"),
    ("spec.listeners", "name port protocol hostname tls allowedRoutes"),
    ("spec.listeners.allowedRoutes", "namespaces kinds"),
    ("spec.listeners.allowedRoutes.namespaces", "from selector"),
    ("spec.listeners.allowedRoutes.namespaces.selector", "matchLabels matchExpressions"),
];

const ROUTE: Shape = &[
    NODE[0],
    NODE[1],
    ("spec", "parentRefs rules useDefaultGateways"),
    ("spec.parentRefs", "group kind namespace name sectionName port"),
    ("spec.rules", "name backendRefs"),
    ("spec.rules.backendRefs", "group kind namespace name port weight"),
];

const GRANT: Shape =
    &[NODE[0], NODE[1], ("spec", "from to"), ("spec.from", "group kind namespace"), ("spec.to", "group kind name")];

pub(super) fn check(kind: Kind, document: &Value) -> Vec<String> {
    let mut faults = Vec::new();
    let shape = match kind {
        Kind::Service => SERVICE,
        Kind::EndpointSlice => SLICE,
        Kind::Node | Kind::GatewayApi(gateway::Kind::Namespace) => NODE,
        Kind::GatewayApi(gateway::Kind::GatewayClass) => GATEWAY_CLASS,
        Kind::GatewayApi(gateway::Kind::Gateway) => GATEWAY,
        Kind::GatewayApi(gateway::Kind::TcpRoute | gateway::Kind::UdpRoute) => ROUTE,
        Kind::GatewayApi(gateway::Kind::ReferenceGrant) => GRANT,
    };
    for (path, known) in shape {
        let known: Vec<_> = known.split(' ').collect();
        visit(document, path, &mut |field| {
            if known.contains(&field) {
                return;
            }
            let remedy = match nearest(field, known.iter().map(|&name| (name, name))) {
                Some(name) => format!("did you mean {name}?"),
                None => "check its name and indentation".to_owned(),
            };
            let dot = if path.is_empty() { "" } else { "." };
            faults.push(format!("the unknown field {path}{dot}{} is ignored; {remedy}", field.escape_debug()));
        });
    }
    faults.dedup();
    if kind == Kind::EndpointSlice && document["metadata"]["labels"][SERVICE_NAME_LABEL].is_null() {
        faults.push(format!("it belongs to no Service; add the label {SERVICE_NAME_LABEL}"));
    }
    faults
}

fn visit(value: &Value, path: &str, field: &mut impl FnMut(&str)) {
    match value {
        Value::Array(items) => items.iter().for_each(|item| visit(item, path, field)),
        Value::Object(fields) if path.is_empty() => fields.keys().for_each(|name| field(name)),
        Value::Object(_) => {
            let (first, rest) = path.split_once('.').unwrap_or((path, ""));
            visit(&value[first], rest, field);
        }
        _ => {}
    }
}
