//! Nodes that have rules, routes and devices of their own. Each story is also told with the real kube-proxy, which
//! shows that its ending is the right one.

/// Makes the tests `STORY::kube_proxy`, `STORY::tc` and `STORY::xdp` from each `fn STORY(proxy: Proxy)`.
macro_rules! under_each_proxy {
    ($($story:ident),* $(,)?) => {$(
        mod $story {
            use lb_tests::Hook;

            use crate::node::Proxy;

            #[test]
            fn kube_proxy() {
                super::$story(Proxy::KubeProxy);
            }

            #[test]
            fn tc() {
                super::$story(Proxy::Fairlead(Hook::Tc));
            }

            #[test]
            fn xdp() {
                super::$story(Proxy::Fairlead(Hook::Xdp));
            }
        }
    )*};
}

mod clients;
mod dns_cache;
mod firewall;
mod host;
mod ipsec;
mod ports;
mod random;
mod routes;

use std::net::SocketAddr;

use lb_tests::*;

use crate::traffic::site::{Site, kinds};

const SUBNET: Dual<u8> = Dual { v4: 24, v6: 64 };

#[derive(Clone, Copy, Debug, PartialEq)]
enum Proxy {
    KubeProxy,
    Fairlead(Hook),
}

impl Proxy {
    /// Two nodes with their pods, and no proxy yet.
    fn site(self) -> Site {
        Site::before_agents(match self {
            Self::KubeProxy => Lab::builder().nodes(2).api_server(),
            Self::Fairlead(hook) => Lab::builder().nodes(2).hook(hook),
        })
    }

    fn start(self, site: &Site) {
        self.start_with(site, &[], &[]);
    }

    /// Returns once every node serves the Services written so far.
    fn start_with(self, site: &Site, kube_proxy_flags: &[&str], fairlead_flags: &[&str]) {
        if self == Self::KubeProxy {
            let flags = [&["--iptables-min-sync-period=1ms"], kube_proxy_flags].concat();
            site.nodes().iter().for_each(|node| _ = node.start_kube_proxy("nftables", &flags));
            return site.sync();
        }
        let agents =
            Vec::from_iter(site.nodes().iter().map(|node| node.spawn_agent(node.agent_command(fairlead_flags))));
        agents.iter().for_each(Agent::wait_ready);
    }

    /// Waits until `n1`'s agent has seen a change of rules, and sends outside clients of `service` that way.
    #[track_caller]
    fn wait_for_path(self, site: &Site, service: &Service, wanted: Path) {
        if self == Self::KubeProxy {
            return;
        }
        let (from, to) = (site.client().ip(Family::V4).to_string(), service.vip(Family::V4).to_string());
        wait_until(&format!("n1 to take the path {wanted:?}"), || {
            let explained = site.node(1).cli_json(&["explain", "--from", &from, "--to", &to]);
            (explained["path"] == "netfilter") == (wanted == Path::Netfilter)
        });
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Path {
    Direct,
    Netfilter,
}

/// Asserts that each Service's backend answers `from` at the frontend that `at` picks, in each family and protocol.
#[track_caller]
fn assert_served(from: &Host, services: &[(&Pod, Service)], at: impl Fn(&Service, Family) -> SocketAddr) {
    for (backend, service) in services {
        for (family, protocol) in kinds() {
            let size = if protocol == Protocol::Tcp { 20_000 } else { 1000 };
            assert_eq!(from.dial(at(service, family)).open(protocol).exchange(size, size).name, backend.name());
        }
    }
}

/// Whether a command of `n1`'s tells the operator to set `netfilter: always`.
fn names_always(site: &Site, command: &str) -> bool {
    let (n1, cgroup) = (site.node(1), format!("--cgroup-root={}", site.node(1).cgroup_root().display()));
    let settings = [command, &cgroup, "--node-name=n1", &format!("--cluster-cidr={CLUSTER_CIDR}")];
    let output = n1.cli(if command == "doctor" { &settings } else { &settings[..1] });
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(!text.is_empty(), "fairlead {command}: {}", String::from_utf8_lossy(&output.stderr));
    ["netfilter: always", "--netfilter always", "--netfilter=always"].iter().any(|advice| text.contains(advice))
}

/// One line for each family. `line` is given nft's word for it too.
fn in_both(line: impl Fn(Family, &str) -> String) -> String {
    Family::BOTH.map(|family| line(family, family.pick("ip", "ip6")) + "\n").concat()
}

/// Runs `ip` commands that do not show their family, such as those for routing rules, in each.
fn ip_in_both(host: &Host, lines: impl Fn(Family) -> String) {
    for family in Family::BOTH {
        host.exec_with_input(family.pick("ip -4 -batch -", "ip -6 -batch -"), &(lines(family) + "\n"));
    }
}
