//! What LoadBalancers need: the DSR tunnel, L2 announcement and BGP.

use std::io;

use super::{Finding, Node, fail, ok, sockets, warn};
use crate::{
    config::Forwarding,
    sys::netlink::{self, Netlink},
};

const BGP_PORT: u16 = 179;
/// Routes and routing rules have the same header, and the same number for the attribute that names their table.
const ROUTE_HEADER: usize = 12;

/// Who, other than an agent, has bound a UDP port.
fn other_user(port: u16) -> io::Result<Option<String>> {
    let bound = sockets::list("udp")?.into_iter().filter(|socket| socket.local_port == port);
    let mut owners = bound.map(|socket| socket.owner().unwrap_or_else(|| "another process or a tunnel".into()));
    Ok(owners.find(|owner| !owner.starts_with("fairlead")))
}

pub fn dsr(node: &Node<'_>) -> io::Result<Finding> {
    let port = node.settings.dsr_port;
    let report = if node.settings.forwarding == Forwarding::Dsr { fail } else { warn };
    if let Some(user) = other_user(port)? {
        return report(format!("UDP port {port}, the DSR tunnel's, is used by {user}"), "change dsrPort".to_owned());
    }
    if node.settings.node_port_range.contains(&port) {
        return report(
            format!("UDP port {port}, the DSR tunnel's, can become a NodePort"),
            "change dsrPort".to_owned(),
        );
    }
    ok(format!("UDP port {port} is free; for DSR, the network must carry it between nodes"))
}

pub fn l2(node: &Node<'_>) -> io::Result<Finding> {
    let port = node.settings.membership_port;
    if let Some(user) = other_user(port)? {
        return warn(
            format!("UDP port {port} is used by {user}, so this node cannot join an L2 pool"),
            "change membershipPort",
        );
    }
    if !node.outside().any(|device| device.link.ethernet) {
        return warn(
            "no outside-facing device is Ethernet, so this node cannot announce an L2 pool",
            "use a BGP pool, or leave this node out with the pool's node selector",
        );
    }
    ok(format!("UDP port {port} is free or the agent's; for L2 pools, the network must carry it between nodes"))
}

/// The type or action of each route or rule, by `request`, that is in or leads to `table`.
fn in_table(request: u16, table: u32) -> io::Result<Vec<u8>> {
    Netlink::route()?.dump(request, &[0; ROUTE_HEADER], |found: &mut Vec<u8>, message| {
        let number = netlink::attribute(message, ROUTE_HEADER, libc::RTA_TABLE).and_then(|n| netlink::u32_at(n, 0));
        found.extend(message.get(7).filter(|_| number == Some(table)));
    })
}

pub fn bgp(node: &Node<'_>) -> io::Result<Finding> {
    let table = node.settings.bgp_table;
    let routes = in_table(libc::RTM_GETROUTE, table)?;
    let remedy = "set bgpTable, and the BGP daemon's `kernel table`, to a table that nothing else uses";
    if !in_table(libc::RTM_GETRULE, table)?.is_empty() {
        return fail(format!("a routing rule leads to table {table}, whose routes drop what they match"), remedy);
    }
    if routes.iter().any(|kind| *kind != libc::RTN_BLACKHOLE) {
        return warn(format!("table {table} holds someone else's routes, which a BGP daemon would export"), remedy);
    }
    if routes.is_empty() {
        return ok(format!("table {table} has no address to export"));
    }
    let is_session = |socket: &&sockets::Socket| {
        socket.established && (socket.local_port == BGP_PORT || socket.remote_port == BGP_PORT)
    };
    match sockets::list("tcp")?.iter().filter(is_session).count() {
        0 => fail(
            format!("table {table} has addresses to export, but the node has no BGP connection"),
            "set bgp.enabled in the chart, or check the daemon with `birdc show protocols`",
        ),
        sessions => ok(format!("addresses in table {table}: {}; BGP connections: {sessions}", routes.len())),
    }
}
