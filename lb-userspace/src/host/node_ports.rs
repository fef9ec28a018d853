//! The addresses that NodePorts answer on, once `nodePortAddresses` has keywords in it.

use std::net::{IpAddr, Ipv4Addr};

use super::{View, Wishes, node_port_addresses, primary_addresses};
use crate::config::{NodePortAddresses, NodePortKeyword, Settings};

/// As in kube-proxy's iptables mode, ::1 and the rest of 127.0.0.0/8 never answer.
const LOCALHOST: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

/// Every address that the settings select, sorted.
pub(crate) fn selected_node_port_addresses(view: &View, wishes: &Wishes<'_>, settings: &Settings) -> Vec<IpAddr> {
    let cidrs = match &settings.node_port_addresses {
        NodePortAddresses::Cidrs(cidrs) => &cidrs[..],
        NodePortAddresses::All | NodePortAddresses::Primary => &[],
    };
    let mut selected = node_port_addresses(view, wishes, &settings.node_port_addresses);
    if !settings.node_port_keywords.is_empty() && settings.node_port_addresses != NodePortAddresses::Primary {
        // Keywords speak for both families, so a family with no CIDR does not fall back to the default.
        selected.retain(|address| cidrs.iter().any(|cidr| cidr.contains(address)));
    }
    for keyword in &settings.node_port_keywords {
        match keyword {
            NodePortKeyword::All => selected.extend(view.own_addresses().into_iter().chain([LOCALHOST])),
            NodePortKeyword::Primary => selected.extend(primary_addresses(view, wishes)),
            NodePortKeyword::Localhost => selected.push(LOCALHOST),
        }
    }
    // 127.0.0.0/8 asks for loopback. A CIDR that only happens to cover it, as 0.0.0.0/0 does, opens nothing there.
    if cidrs.iter().any(|cidr| cidr.addr().is_loopback() && cidr.contains(&LOCALHOST)) {
        selected.push(LOCALHOST);
    }
    selected.sort_unstable();
    selected.dedup();
    selected
}
