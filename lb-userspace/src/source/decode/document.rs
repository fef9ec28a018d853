//! A document from a file, which may be of any kind, or of none.

use serde::Deserialize;
use serde_json::Value;

use super::{DecodedNode, DecodedService, DecodedSlice, fields::*, spelling};
use crate::{
    gateway::{self, Origin},
    model::{Key, intern, is_dns_name, nearest},
    plan::{Kind, Object},
};

pub type Id = (Kind, Key);

pub(in crate::source) enum Outcome {
    /// With warnings about parts of it.
    Good(Id, Object, Vec<String>),
    /// With its identity, if that much could be read.
    Bad(Option<Id>, String),
    /// Of a kind that has no bearing on the plan.
    Other,
}

/// Each kind that is read, with its `apiVersion` and whether it lives in a namespace.
const KINDS: &[(Kind, &str, &str, bool)] = &[
    (Kind::Service, "Service", "v1", true),
    (Kind::EndpointSlice, "EndpointSlice", "discovery.k8s.io/v1", true),
    (Kind::Node, "Node", "v1", false),
    (Kind::GatewayApi(gateway::Kind::Namespace), "Namespace", "v1", false),
    (Kind::GatewayApi(gateway::Kind::GatewayClass), "GatewayClass", GATEWAY_API, false),
    (Kind::GatewayApi(gateway::Kind::Gateway), "Gateway", GATEWAY_API, true),
    (Kind::GatewayApi(gateway::Kind::TcpRoute), "TCPRoute", GATEWAY_API, true),
    (Kind::GatewayApi(gateway::Kind::UdpRoute), "UDPRoute", GATEWAY_API, true),
    (Kind::GatewayApi(gateway::Kind::ReferenceGrant), "ReferenceGrant", GATEWAY_API, true),
];

const GATEWAY_API: &str = "gateway.networking.k8s.io/v1";
/// These versions have the same fields.
const OLDER_GATEWAY_API: [&str; 2] = ["gateway.networking.k8s.io/v1beta1", "gateway.networking.k8s.io/v1alpha2"];

pub(in crate::source) fn decode(document: &Value) -> Outcome {
    let bad = |message: String| Outcome::Bad(None, message);
    let Some(written) = document["kind"].as_str() else {
        return bad("a document is skipped, since it has no kind; is it a Kubernetes object?".into());
    };
    let version = document["apiVersion"].as_str();
    if written == "Endpoints" {
        return bad("an Endpoints object is skipped; write it as an EndpointSlice".into());
    }
    let known = KINDS.iter().find(|(_, name, ..)| name.eq_ignore_ascii_case(written.trim()));
    let Some(&(kind, name, wanted_version, namespaced)) = known else {
        return match nearest(written, KINDS.iter().map(|&(_, name, ..)| (name, name))) {
            Some(name) => bad(format!("kind {written:?} is skipped; did you mean {name}?")),
            None if written.is_empty() || !written.chars().all(|c| c.is_ascii_alphanumeric() || c == '-') => {
                bad(format!("kind {written:?} is skipped; a kind has only ASCII letters and digits"))
            }
            None => Outcome::Other,
        };
    };
    // Other groups have kinds of the same name, Knative's Service for one.
    let group = |version: &'_ str| version.split_once('/').map(|(group, _)| group.to_owned());
    if version.and_then(group).is_some_and(|other| other.contains('.') && Some(other) != group(wanted_version)) {
        return Outcome::Other;
    }
    let key = match key(document, namespaced) {
        Ok(key) => key,
        Err(fault) => return bad(format!("a {name} is skipped: {fault}")),
    };
    let object = match version {
        _ if written != name => Err(format!("kind: {written:?} must be written {name}")),
        Some(version) if wanted_version == GATEWAY_API && OLDER_GATEWAY_API.contains(&version) => {
            object(kind, document)
        }
        Some(version) if version != wanted_version => Err(format!("apiVersion: {version:?} is not {wanted_version}")),
        _ => object(kind, document),
    };
    match object {
        Ok(object) => {
            let warnings = spelling::check(kind, document).into_iter().map(|fault| format!("{name} {key}: {fault}"));
            Outcome::Good((kind, key.clone()), object, warnings.collect())
        }
        Err(fault) => Outcome::Bad(Some((kind, key.clone())), format!("{name} {key} is skipped: {fault}")),
    }
}

fn key(document: &Value, namespaced: bool) -> Result<Key, String> {
    let field = |field: &str| {
        let text =
            typed::<Scalar<String>>(&document["metadata"][field]).map_err(|e| format!("metadata.{field}: {e}"))?.0;
        match text.is_empty() || is_dns_name(&text) {
            true => Ok(text),
            false => Err(format!(
                "metadata.{field}: {text:?} is not a name; use lower-case letters and digits, with - or . between"
            )),
        }
    };
    let (name, namespace) = (field("name")?, field("namespace")?);
    let namespace = match namespace.as_str() {
        _ if name.is_empty() => return Err("metadata.name is missing".into()),
        _ if !namespaced => "",
        "" => "default",
        namespace => namespace,
    };
    Ok(Key::new(intern(namespace), intern(&name)))
}

fn object(kind: Kind, document: &Value) -> Result<Object, String> {
    Ok(match kind {
        Kind::Service => Object::Service(typed::<DecodedService>(document)?.0),
        Kind::EndpointSlice => Object::EndpointSlice(typed::<DecodedSlice>(document)?.0),
        Kind::Node => Object::Node(typed::<DecodedNode>(document)?.whole()),
        Kind::GatewayApi(kind) => {
            Object::GatewayApi(kind, gateway::Object::parse(kind, document, Origin::File)?.into())
        }
    })
}

/// Tracking the path costs time, so only a value that fails is decoded that way.
fn typed<'a, T: Deserialize<'a>>(value: &'a Value) -> Result<T, String> {
    T::deserialize(value).or_else(|_| serde_path_to_error::deserialize(value)).map_err(|error| error.to_string())
}
