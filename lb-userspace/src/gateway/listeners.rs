//! What a Gateway's listeners can serve, before any route is looked at.

use super::{Condition, Kind, Listener, ResolvedListener, validate};
use crate::model::Protocol;

/// The kind of route that a listener of this protocol takes, if Gateway API has one.
fn route_kind(protocol: Protocol) -> Option<Kind> {
    match protocol {
        Protocol::Tcp => Some(Kind::TcpRoute),
        Protocol::Udp => Some(Kind::UdpRoute),
        Protocol::Sctp => None,
    }
}

pub(super) fn resolve(index: usize, all: &[Listener]) -> ResolvedListener {
    let listener = &all[index];
    let route_kind = Protocol::named(&listener.protocol).and_then(route_kind);
    let conflicted = conflicted(index, all);
    let refuse = |reason, message: String| Condition::unmet(Condition::ACCEPTED, reason, message);
    let socket = match (route_kind.and_then(Kind::protocol), validate::listener(index, listener)) {
        (None, _) => Err(refuse(
            "UnsupportedProtocol",
            format!("spec.listeners[{index}].protocol is {:?}; Fairlead serves TCP and UDP", listener.protocol),
        )),
        (_, Err(message)) => Err(refuse("UnsupportedValue", message)),
        _ if conflicted.status => Err(refuse("PortUnavailable", conflicted.message.clone())),
        (Some(protocol), Ok(port)) => Ok((protocol, port)),
    };

    let kinds = &listener.allowed_routes.kinds;
    let resolved_refs = match kinds.iter().position(|listed| !route_kind.is_some_and(|kind| listed.is(kind))) {
        None => Condition::met(Condition::RESOLVED_REFS, "Every kind of route that it allows is supported"),
        Some(position) => Condition::unmet(
            Condition::RESOLVED_REFS,
            "InvalidRouteKinds",
            format!(
                "spec.listeners[{index}].allowedRoutes.kinds[{position}] is {:?}; \
                 a TCP listener takes TCPRoute, and a UDP listener UDPRoute",
                kinds[position].kind
            ),
        ),
    };
    ResolvedListener {
        name: listener.name.clone(),
        socket: socket.as_ref().ok().copied(),
        supported_kind: route_kind.filter(|kind| kinds.is_empty() || kinds.iter().any(|listed| listed.is(*kind))),
        accepted: socket.err().unwrap_or_else(|| Condition::met(Condition::ACCEPTED, "The listener is valid")),
        resolved_refs,
        conflicted,
        routes: Vec::new(),
    }
}

/// Nothing tells a TCP listener's traffic from that of any other listener over TCP on its port, and none may win.
fn conflicted(index: usize, all: &[Listener]) -> Condition {
    let listener = &all[index];
    let clash = |other: &Listener| {
        other.port == listener.port
            && matches!(
                (listener.protocol.as_str(), other.protocol.as_str()),
                ("UDP", "UDP") | ("TCP", "TCP" | "HTTP" | "HTTPS" | "TLS") | ("HTTP" | "HTTPS" | "TLS", "TCP")
            )
    };
    match all.iter().enumerate().find(|(position, other)| *position != index && clash(other)) {
        None => Condition::unmet(Condition::CONFLICTED, "NoConflicts", "No other listener needs its port"),
        Some((_, other)) => Condition {
            kind: Condition::CONFLICTED,
            status: true,
            reason: "ProtocolConflict",
            message: format!("Listener {:?} also uses port {}; give each its own port", other.name, other.port),
        },
    }
}
