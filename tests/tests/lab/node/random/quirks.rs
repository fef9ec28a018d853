//! What an operator might have done to a node, at random.

use lb_tests::*;
use rand::{Rng, RngExt, seq::IndexedRandom};

use crate::node::{Site, ip_in_both};

/// Beside the node's own on `eth0`.
pub const SECOND_ADDRESS: Dual<&str> = Dual { v4: "192.168.0.111", v6: "fd00:192:168::111" };
/// On a device of its own.
pub const THIRD_ADDRESS: Dual<&str> = Dual { v4: "172.16.50.1", v6: "fd00:172:16:50::1" };
/// A bit that kube-proxy does not use.
const MARK: &str = "0x10";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Quirk {
    Rule(Firewall, Place, Match, Action),
    /// A chain that drops the new TCP and UDP that it does not match.
    AdmitOnly(Firewall, Place, Match),
    Routing(Routing),
    SecondAddress,
    AnotherDevice,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Firewall {
    Nftables,
    IptablesNft,
    IptablesLegacy,
}

/// A hook, and the table of iptables that has that priority.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Place(&'static str, &'static str);

/// Only nftables has the last two.
const PLACES: [Place; 10] = [
    Place("prerouting", "raw"),
    Place("prerouting", "mangle"),
    Place("input", "filter"),
    Place("forward", "mangle"),
    Place("forward", "filter"),
    Place("output", "raw"),
    Place("output", "filter"),
    Place("postrouting", "mangle"),
    Place("prerouting", "filter"),
    Place("ingress", "filter"),
];

/// None goes by the source address that a proxy gives a connection. The two differ in that, as docs/services.md lists.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Match {
    FromClient,
    FromCallingPod,
    ToVips,
    ToClusterIps,
    ToBackendsOf(usize),
    ToPorts(u16, u16),
    Udp,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    Accept,
    Drop,
    Reject,
    /// A routing rule then discards what is marked.
    Mark,
    Notrack,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Routing {
    ProhibitClient,
    NoTransitToOtherNode,
    NoRouteToVipsFromOutside,
    OtherNodeInItsOwnTable,
}

impl Quirk {
    pub fn random(random: &mut impl Rng) -> Self {
        use {Action::*, Firewall::*, Match::*, Routing::*};
        let firewall = *[Nftables, Nftables, IptablesNft, IptablesLegacy].choose(random).unwrap();
        let place = *PLACES[..if firewall == Nftables { 10 } else { 8 }].choose(random).unwrap();
        let ports = [ToPorts(80, 80), ToPorts(PORT, PORT), ToPorts(30_000, 32_000)];
        let others = [FromClient, FromCallingPod, ToVips, ToClusterIps, ToBackendsOf(1), ToBackendsOf(2), Udp];
        let matching = *[&ports[..], &others].concat().choose(random).unwrap();
        let special = match place {
            Place(_, "raw") => Notrack,
            Place(_, "mangle") => Mark,
            Place("ingress" | "prerouting", _) => Drop,
            _ => Reject,
        };
        let routing = [ProhibitClient, NoTransitToOtherNode, NoRouteToVipsFromOutside, OtherNodeInItsOwnTable];
        match random.random_range(0..12) {
            0 => Self::SecondAddress,
            1 => Self::AnotherDevice,
            2 | 3 => Self::Routing(*routing.choose(random).unwrap()),
            4 if matches!(place, Place("input" | "forward", _)) => Self::AdmitOnly(firewall, place, matching),
            _ => Self::Rule(firewall, place, matching, *[Accept, Drop, Drop, special, special].choose(random).unwrap()),
        }
    }
}

impl Match {
    /// In the words of nft, then of iptables.
    fn words(self, site: &Site, family: Family, protocol: &str) -> Option<[String; 2]> {
        let ip = family.pick("ip", "ip6");
        let from = |prefix: &str| (format!("{ip} saddr {prefix}"), format!("-s {prefix}"));
        let to = |prefix: &str| (format!("{ip} daddr {prefix}"), format!("-d {prefix}"));
        let (nft, iptables) = match self {
            Self::FromClient => from(&site.client().ip(family).to_string()),
            Self::FromCallingPod => from(&site.caller.ip(family).to_string()),
            Self::ToVips => to(VIP_CIDR[family]),
            Self::ToClusterIps => to(SERVICE_CIDR[family]),
            Self::ToBackendsOf(node) => {
                let (nft, iptables) = to(&pod_cidr(node)[family]);
                (format!("{nft} th dport {PORT}"), format!("{iptables} --dport {PORT}"))
            }
            Self::ToPorts(first, last) if first == last => (format!("th dport {first}"), format!("--dport {first}")),
            Self::ToPorts(first, last) => (format!("th dport {first}-{last}"), format!("--dport {first}:{last}")),
            Self::Udp if protocol == "udp" => Default::default(),
            Self::Udp => return None,
        };
        Some([format!("meta l4proto {protocol} {nft}"), format!("-p {protocol} {iptables}")])
    }
}

impl Action {
    fn words(self) -> [String; 2] {
        match self {
            Self::Accept => ["accept", "-j ACCEPT"].map(Into::into),
            Self::Drop => ["drop", "-j DROP"].map(Into::into),
            Self::Reject => ["reject", "-j REJECT"].map(Into::into),
            Self::Mark => [format!("meta mark set meta mark | {MARK}"), format!("-j MARK --or-mark {MARK}")],
            Self::Notrack => ["notrack", "-j CT --notrack"].map(Into::into),
        }
    }
}

/// Does all that to `n1`.
pub fn apply(site: &Site, quirks: &[Quirk]) {
    let n1 = site.node(1);
    let length = |family: Family| family.pick("32", "128 nodad");
    for (number, quirk) in quirks.iter().enumerate() {
        let add_rule = |rule: &dyn Fn(Family) -> String| {
            ip_in_both(n1, |family| format!("rule add priority {} {}", 100 + number, rule(family)));
        };
        match *quirk {
            Quirk::Rule(firewall, place, matching, action) => {
                add_chain(site, number, firewall, place, &[(matching, action)], None);
                if action == Action::Mark {
                    add_rule(&|_| format!("fwmark {MARK}/{MARK} blackhole"));
                }
            }
            Quirk::AdmitOnly(firewall, place, matching) => {
                add_chain(site, number, firewall, place, &[(matching, Action::Accept)], Some(Action::Drop));
            }
            Quirk::Routing(Routing::ProhibitClient) => {
                add_rule(&|it| format!("from {} prohibit", site.client().ip(it)))
            }
            Quirk::Routing(Routing::NoTransitToOtherNode) => {
                add_rule(&|family| format!("iif eth0 to {} blackhole", pod_cidr(2)[family]));
            }
            Quirk::Routing(Routing::NoRouteToVipsFromOutside) => {
                add_rule(&|family| format!("iif eth0 to {} unreachable", VIP_CIDR[family]));
            }
            Quirk::Routing(Routing::OtherNodeInItsOwnTable) => {
                ip_in_both(n1, |it| format!("route replace {} via {} table 100", pod_cidr(2)[it], site.node(2).ip(it)));
                add_rule(&|family| format!("to {} table 100", pod_cidr(2)[family]));
            }
            _ if quirks[..number].contains(quirk) => {}
            // With no lifetime, it is not taken as the source of the node's own connections.
            Quirk::SecondAddress => ip_in_both(n1, |it| {
                format!("address add {}/{} dev eth0 preferred_lft 0", SECOND_ADDRESS[it], length(it))
            }),
            Quirk::AnotherDevice => {
                n1.ip_batch("link add extra up type bridge");
                ip_in_both(n1, |it| format!("address add {}/{} dev extra", THIRD_ADDRESS[it], length(it)));
            }
        }
    }
}

/// `rest` is for the new connections that no rule has decided on.
fn add_chain(
    site: &Site,
    number: usize,
    firewall: Firewall,
    place: Place,
    rules: &[(Match, Action)],
    rest: Option<Action>,
) {
    let (n1, Place(hook, table)) = (site.node(1), place);
    let lines = |family, dialect: usize| {
        let mut lines = Vec::new();
        for protocol in ["tcp", "udp"] {
            for (matching, action) in rules {
                let words = matching.words(site, family, protocol);
                lines.extend(words.map(|words| format!("{} {}", words[dialect], action.words()[dialect])));
            }
            let (nfproto, new) = (family.pick("ipv4", "ipv6"), "-m conntrack --ctstate NEW");
            let new = [
                format!("meta nfproto {nfproto} meta l4proto {protocol} ct state new"),
                format!("-p {protocol} {new}"),
            ];
            lines.extend(rest.map(|action| format!("{} {}", new[dialect], action.words()[dialect])));
        }
        lines
    };
    if firewall == Firewall::Nftables {
        let (family, device) = if hook == "ingress" { ("netdev", "device eth0") } else { ("inet", "") };
        let priority = match table {
            "raw" => -300,
            "mangle" => -150,
            _ => 0,
        };
        let rules = Family::BOTH.map(|family| lines(family, 0)).concat().join("\n");
        let chain =
            format!("chain quirk{number} {{\ntype filter hook {hook} {device} priority {priority}\n{rules}\n}}");
        return n1.nft(&format!("table {family} quirks {{\n{chain}\n}}"));
    }
    for family in Family::BOTH {
        for line in lines(family, 1) {
            n1.exec(&format!("{} -t {table} -A {} {line}", iptables(firewall, family), hook.to_uppercase()));
        }
    }
}

fn iptables(firewall: Firewall, family: Family) -> String {
    let variant = if firewall == Firewall::IptablesNft { "nft" } else { "legacy" };
    format!("{}-{variant} -w", family.pick("iptables", "ip6tables"))
}

/// Undoes [`apply`].
pub fn remove(site: &Site, quirks: &[Quirk]) {
    let n1 = site.node(1);
    n1.nft("table inet quirks\ndelete table inet quirks\ntable netdev quirks\ndelete table netdev quirks");
    for (number, quirk) in quirks.iter().enumerate() {
        if let Quirk::Routing(_) | Quirk::Rule(.., Action::Mark) = quirk {
            ip_in_both(n1, |_| format!("rule delete priority {}", 100 + number));
        }
        match *quirk {
            Quirk::Rule(firewall, Place(_, table), ..) | Quirk::AdmitOnly(firewall, Place(_, table), _)
                if firewall != Firewall::Nftables =>
            {
                Family::BOTH.iter().for_each(|&it| _ = n1.exec(&format!("{} -t {table} -F", iptables(firewall, it))));
            }
            _ if quirks[..number].contains(quirk) => {}
            Quirk::SecondAddress => ip_in_both(n1, |family| {
                format!("address delete {}/{} dev eth0", SECOND_ADDRESS[family], family.pick(32, 128))
            }),
            Quirk::AnotherDevice => _ = n1.ip_batch("link delete extra"),
            _ => {}
        }
    }
}
