//! Conntrack pins a UDP flow to its first translation, so the agent has to delete the entries that go stale.

use std::time::Duration;

use lb_tests::{Family::*, *};

use super::{Site, path_of, status};

#[test]
fn flows_move_when_their_backend_goes_and_only_then() {
    let site = Site::firewalled(&["--netfilter=always"]);
    let (n1, dns) = (site.n1(), &site.remote);
    let (pod, bridged, other) = (n1.pod("client"), n1.bridged_pod("bridged"), site.lab.node(2).pod("other"));
    let mut flows = Vec::new();
    for family in Family::BOTH {
        for (from, to) in [
            (site.lab.client(), dns.vip(family)),
            (site.lab.client(), dns.node_port(n1, family)),
            (&pod, dns.cluster_ip(family)),
            (&bridged, dns.cluster_ip(family)),
            (n1, dns.cluster_ip(family)),
            (n1, dns.node_port(n1, family)),
        ] {
            let flow = from.udp(to);
            assert_eq!((flow.next_speaker().as_str(), path_of(n1, &flow, to)), ("far", "netfilter"), "{to}");
            flows.push(flow);
        }
    }
    let assert_all_reach = |pod: &str| flows.iter().for_each(|flow| assert_eq!(flow.next_speaker(), pod));

    dns.set_backends([site.far.endpoint().draining(), other.endpoint()]);
    assert_all_reach("far");
    assert_eq!(status(n1)["staleEntries"], 0);
    dns.set_backends([&other]);
    assert_all_reach("other");
    dns.set_backends([&site.near]);
    assert_all_reach("near");

    dns.edit(ServiceSpec::no_backends);
    flows.iter().for_each(|flow| assert_eq!(Outcome::of(flow.try_ask()), Outcome::Refused, "{}", flow.peer_addr()));
    dns.set_backends([&site.far]);
    assert_all_reach("far");

    n1.agent().kill();
    dns.set_backends([&other]);
    n1.start_agent(&["--netfilter=always"]);
    site.lab.sync();
    assert_all_reach("other");
}

#[test]
fn a_flow_that_began_before_its_service_is_served_and_ends_with_it() {
    let site = Site::firewalled(&[]);
    let (n1, dns) = (site.n1(), &site.remote);
    let open = |from: &Host, to| from.dial(to).timeout(Duration::from_millis(300)).open(Protocol::Udp);
    let flows =
        [V4, V6].map(|family| [open(site.lab.client(), dns.node_port(n1, family)), open(n1, dns.cluster_ip(family))]);
    let assert_unserved = || flows.iter().flatten().for_each(|flow| assert!(flow.try_ask().is_err()));
    dns.edit(|spec| spec.without_port(Protocol::Udp, 80));
    assert_unserved();

    dns.edit(|spec| spec.udp(80));
    for flow in flows.iter().flatten() {
        assert_eq!(eventually("an answer", || flow.try_ask()).name, "far");
    }
    dns.delete();
    assert_unserved();
}
