//! Who goes through netfilter, given the setting and the node's objections, and what to say of it. No I/O.

use crate::{
    config::{Netfilter, Settings, SocketLb},
    dataplane::Steering,
    host::objections::{Objection, Objections},
    plan::Notice,
    status::{NetfilterStatus, Path},
};

/// The first layout's flow records have no place for the path through netfilter.
fn mode(settings: &Settings) -> Netfilter {
    if settings.state_layout == 1 { Netfilter::Never } else { settings.netfilter }
}

pub(super) fn decide(settings: &Settings, objections: &Objections) -> Steering {
    match mode(settings) {
        Netfilter::Always => Steering::Everyone,
        Netfilter::Auto | Netfilter::Never if objections.all.is_empty() => Steering::Direct,
        Netfilter::Auto => Steering::Outside,
        Netfilter::Never => Steering::Overruled,
    }
}

/// The parts of the status that follow from the decision.
pub(super) fn describe(
    steering: Steering,
    settings: &Settings,
    objections: &Objections,
    dsr_services: usize,
) -> NetfilterStatus {
    let name = match mode(settings) {
        Netfilter::Auto => "auto",
        Netfilter::Always => "always",
        Netfilter::Never => "never",
    };
    let path = |through| if through { Path::Netfilter } else { Path::Direct };
    let texts = |list: &[Objection]| list.iter().map(ToString::to_string).collect::<Vec<_>>();
    let mut notes = Vec::new();
    if mode(settings) != settings.netfilter {
        notes.push(
            "`stateLayout: 1` has no path through netfilter, so Service connections skip the node's rules".into(),
        );
    } else if steering == Steering::Overruled {
        notes.push("Service connections skip the node's rules, which `netfilter: auto` would have them obey".into());
    }
    if let Some(rule) = objections.for_pods.first().filter(|_| steering != Steering::Everyone) {
        notes.push(format!("pods' connections to Services need `netfilter: always` for this to work: {rule}"));
    }
    if let Some(rule) = objections.for_host.first().filter(|_| settings.socket_lb != SocketLb::Off) {
        notes.push(format!("the host's connections to Services need `socketLB: off` for this to work: {rule}"));
    }
    if dsr_services > 0 && !objections.all.is_empty() {
        notes.push(format!(
            "outside clients of DSR Services ({dsr_services}) skip this node's rules; `fairlead.dev/forwarding: nat` \
             has them obey"
        ));
    }
    NetfilterStatus {
        mode: name.into(),
        path: path(steering.uses_netfilter()),
        pod_path: path(steering == Steering::Everyone),
        objections: texts(&objections.all),
        objections_for_pods: texts(&objections.for_pods),
        notes,
        dsr_services,
        ..NetfilterStatus::default()
    }
}

/// For the owner of a DSR frontend, on a node that has an objection.
pub(super) fn dsr_notice(node: &str, objection: &Objection) -> Notice {
    Notice {
        reason: "DSRSkipsNodeRules",
        message: format!(
            "under DSR, outside clients skip the firewall, IPsec policies and routing rules of {node}; set \
             fairlead.dev/forwarding to nat to have them obeyed. One is this: {objection}"
        ),
    }
}
