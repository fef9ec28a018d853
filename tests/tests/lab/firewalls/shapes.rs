//! Rule sets shaped like those of well-known firewalls. The real kube-proxy and Fairlead must both do as each one says.

use std::{net::SocketAddr, thread};

use lb_tests::{Protocol::*, *};

use self::{Backend::*, Caller::*, Frontend::*};
use super::{doctor, remove_firewalls};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Caller {
    /// Two outside clients. Most of the rule sets hold something against the second.
    Customer,
    Stranger,
    /// A pod on `n1`.
    Tenant,
    /// `n1` itself.
    Daemon,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Frontend {
    ClusterIp,
    NodePort,
    LoadBalancer,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Backend {
    /// A pod on `n1`.
    Near,
    /// A pod on `n2`.
    Far,
    /// A server in `n1`'s own namespace.
    Hosted,
}

#[derive(Clone, Copy, Debug)]
struct Call {
    from: Caller,
    through: Frontend,
    to: Backend,
    protocol: Protocol,
    family: Family,
}

impl Call {
    fn is_from_outside(self) -> bool {
        matches!(self.from, Customer | Stranger)
    }
}

enum Rules {
    Nftables(&'static str),
    /// For `iptables-restore`, in both families and back ends.
    Iptables(&'static str),
}

struct Shape {
    name: &'static str,
    rules: Rules,
    admits: fn(Call) -> bool,
    /// The flags that `doctor` must ask for.
    remedies: &'static [&'static str],
}

const ALWAYS: &str = "--netfilter=always";
const NO_SOCKET_LB: &str = "--socket-lb=off";

const SHAPES: [Shape; 6] = [
    Shape {
        name: "firewalld",
        rules: Rules::Nftables(include_str!("shapes/firewalld.nft")),
        admits: |_| true,
        remedies: &[ALWAYS, NO_SOCKET_LB],
    },
    Shape {
        name: "ufw",
        rules: Rules::Iptables(include_str!("shapes/ufw.iptables")),
        admits: |call| match call.from {
            Daemon => true,
            Tenant => call.to != Hosted,
            Customer => call.to != Hosted && call.protocol == Tcp,
            Stranger => false,
        },
        remedies: &[],
    },
    Shape {
        name: "Docker",
        rules: Rules::Iptables(include_str!("shapes/docker.iptables")),
        admits: |call| (call.from, call.through) != (Stranger, NodePort) || call.to == Hosted,
        remedies: &[ALWAYS],
    },
    Shape {
        name: "Calico",
        rules: Rules::Iptables(include_str!("shapes/calico.iptables")),
        admits: |call| {
            (call.from, call.through) != (Stranger, NodePort)
                && (call.from == Daemon || (call.to, call.protocol) != (Near, Udp))
        },
        remedies: &[ALWAYS],
    },
    Shape {
        name: "kube-router",
        rules: Rules::Iptables(include_str!("shapes/kube-router.iptables")),
        admits: |call| call.to != Near || !call.is_from_outside(),
        remedies: &[],
    },
    Shape {
        name: "Talos",
        rules: Rules::Nftables(include_str!("shapes/talos.nft")),
        admits: |call| {
            call.from == Daemon || (call.to != Hosted && (call.through != NodePort || call.from == Customer))
        },
        remedies: &[ALWAYS],
    },
];

struct Site {
    /// In the order of [`Caller`].
    callers: [Host; 4],
    /// In the order of [`Backend`], each with the name that it answers by.
    services: [(Service, &'static str); 3],
    near: Pod,
    _hosted: Server,
    lab: Lab,
}

impl Site {
    fn new(options: Options) -> Self {
        let lab = options.nodes(2).without_agents().build();
        let n1 = lab.node(1);
        let (near, far, tenant) = (n1.pod("near"), lab.node(2).pod("far"), n1.pod("tenant"));
        let backends =
            [("near", (&near).into()), ("far", (&far).into()), ("n1", Endpoint::at(n1.addresses()).node("n1"))];
        let services =
            backends.map(|(name, backend)| (lab.service(name).tcp(80).udp(80).backends([backend]).apply(), name));
        let callers = [lab.client().clone(), lab.router().outsider("stranger"), Host::clone(&tenant), Host::clone(n1)];
        Self { callers, services, near, _hosted: n1.serve(PORT), lab }
    }

    /// Runs `work` with the shape in force on `n1`, once for each back end that can hold it.
    fn with(&self, shape: &Shape, work: impl Fn(&str)) {
        let n1 = self.lab.node(1);
        match shape.rules {
            Rules::Nftables(rules) => {
                n1.nft(rules);
                work(shape.name);
                remove_firewalls(n1);
            }
            Rules::Iptables(rules) => {
                for back_end in ["nft", "legacy"] {
                    for family in Family::BOTH {
                        let rules = (rules.replace("$PODS", CLUSTER_CIDR[family]))
                            .replace("$STRANGER", &self.callers[Stranger as usize].ip(family).to_string())
                            .replace("$NEAR", &self.near.ip(family).to_string())
                            .replace("$ICMP", family.pick("icmp", "ipv6-icmp"));
                        n1.exec_with_input(
                            &format!("{}-{back_end}-restore", family.pick("iptables", "ip6tables")),
                            &rules,
                        );
                    }
                    work(&format!("{} in iptables-{back_end}", shape.name));
                    remove_firewalls(n1);
                }
            }
        }
    }

    fn address(&self, call: Call) -> SocketAddr {
        let (service, _) = &self.services[call.to as usize];
        match call.through {
            ClusterIp => service.cluster_ip(call.family),
            NodePort => service.node_port(self.lab.node(1), call.family),
            LoadBalancer => service.vip(call.family),
        }
    }

    /// Makes every call that is `wanted`, all at once, and fails with those that did not go as the shape says.
    fn assert_obeyed(&self, shape: &Shape, what: &str, wanted: impl Fn(Call) -> bool) {
        let is_served = |call: Call| {
            let (caller, to) = (&self.callers[call.from as usize], self.address(call));
            let dial = if (shape.admits)(call) { caller.dial(to) } else { caller.dial(to).timeout(SILENCE) };
            let answer = dial.try_open(call.protocol).and_then(|client| client.try_ask());
            answer.inspect(|answer| assert_eq!(answer.name, self.services[call.to as usize].1)).is_ok()
        };
        let faults: Vec<_> = thread::scope(|scope| {
            let calls = calls().into_iter().filter(|call| wanted(*call));
            let running: Vec<_> = calls.map(|call| (call, scope.spawn(move || is_served(call)))).collect();
            let outcomes = running.into_iter().map(|(call, thread)| (call, thread.join().unwrap()));
            let faults = outcomes.filter(|(call, served)| *served != (shape.admits)(*call));
            faults.map(|(call, served)| format!("{}: {call:?}", if served { "served" } else { "refused" })).collect()
        });
        assert!(faults.is_empty(), "{what}:\n{}", faults.join("\n"));
    }
}

/// How long a call that should be refused is given to prove otherwise.
const SILENCE: std::time::Duration = std::time::Duration::from_millis(700);

fn calls() -> Vec<Call> {
    let mut calls = Vec::new();
    for from in [Customer, Stranger, Tenant, Daemon] {
        for through in [ClusterIp, NodePort, LoadBalancer] {
            for to in [Near, Far, Hosted] {
                for family in Family::BOTH {
                    calls.extend([Tcp, Udp].map(|protocol| Call { from, through, to, protocol, family }));
                }
            }
        }
    }
    calls
}

#[test]
fn kube_proxy_does_as_each_firewall_says() {
    let site = Site::new(Lab::builder().api_server());
    site.lab.node(1).start_kube_proxy("nftables", &[]);
    site.lab.sync();
    for shape in &SHAPES {
        site.with(shape, |name| site.assert_obeyed(shape, name, |_| true));
    }
}

fn fairlead_does_as_each_firewall_says(hook: Hook) {
    let site = Site::new(Lab::builder().hook(hook));
    let n1 = site.lab.node(1);
    for shape in &SHAPES {
        site.with(shape, |name| {
            let finding = doctor(n1, "firewall", &[]);
            let asked = [(ALWAYS, "set `netfilter: always`"), (NO_SOCKET_LB, "set `socketLB: off`")];
            let asked: Vec<_> =
                asked.iter().filter(|(_, words)| finding.remedy.contains(words)).map(|(flag, _)| *flag).collect();
            assert_eq!(asked, shape.remedies, "{name}: {finding:?}");

            // Under the defaults, the rules hold for everyone whom doctor does not warn about.
            let agent = n1.start_agent(&[]);
            site.assert_obeyed(shape, name, |call| match call.from {
                Customer | Stranger => true,
                Tenant => !asked.contains(&ALWAYS),
                Daemon => !asked.contains(&NO_SOCKET_LB),
            });
            agent.kill();
            if !asked.is_empty() {
                assert_eq!(doctor(n1, "firewall", &asked).status, "ok");
                let agent = n1.start_agent(&asked);
                site.assert_obeyed(shape, &format!("{name}, with {asked:?}"), |_| true);
                agent.kill();
            }
        });
    }
}

#[test]
fn fairlead_does_as_each_firewall_says_in_tc() {
    fairlead_does_as_each_firewall_says(Hook::Tc);
}

#[test]
fn fairlead_does_as_each_firewall_says_in_xdp() {
    fairlead_does_as_each_firewall_says(Hook::Xdp);
}
