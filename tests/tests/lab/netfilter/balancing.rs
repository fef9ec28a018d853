//! The programs still pick on this path, with every policy.

use lb_tests::{Family::*, Protocol::*, *};
use serde_json::json;

use super::{Site, path_of};
use crate::weights::{assert_shares, tally, weigh};

#[test]
fn weights_hold() {
    let site = Site::firewalled(&["--socket-lb=off"]);
    let (lab, n1) = (&site.lab, site.n1());
    let web = lab.service("web").tcp(80).udp(80).no_slices().apply();
    weigh(lab, "web", &[(&site.near, 1), (&site.far, 3)]);
    for (from, protocol, to) in [
        (lab.client(), Tcp, web.vip(V4)),
        (lab.client(), Udp, web.vip(V6)),
        // These have the table's own slots.
        (&**n1, Udp, web.cluster_ip(V4)),
        (&**n1, Tcp, web.node_port(n1, V6)),
    ] {
        assert_shares(&tally(from, protocol, to, 800), 8.0, &[("near", 25.0), ("far", 75.0)]);
        let client = from.dial(to).open(protocol);
        client.ask();
        assert_eq!(path_of(n1, &client, to), "netfilter", "{protocol} from {} to {to}", from.name());
    }
}

#[test]
fn affinity_holds() {
    let site = Site::firewalled(&["--socket-lb=off"]);
    let web = site.lab.service("web").tcp(80).udp(80).backends([&site.near, &site.far]).apply();
    assert_eq!(site.lab.client().speakers(Tcp, web.vip(V4), 40), ["far", "near"]);
    web.edit(|spec| spec.affinity(600));
    for (from, family) in [site.lab.client(), &**site.n1()].into_iter().flat_map(|from| [(from, V4), (from, V6)]) {
        for protocol in TCP_AND_UDP {
            assert_eq!(from.speakers(protocol, web.vip(family), 30).len(), 1, "{protocol} from {}", from.name());
        }
    }
}

#[test]
fn traffic_policies_hold_and_a_source_changes_only_when_it_must() {
    let site = Site::firewalled(&[]);
    let (n1, client) = (site.n1(), site.lab.client());
    let web = site.lab.service("web").tcp(80).udp(80).external_local().backends([&site.near, &site.far]).apply();
    for (family, protocol) in [(V4, Tcp), (V6, Tcp), (V4, Udp), (V6, Udp)] {
        assert_eq!(client.speakers(protocol, web.vip(family), 20), ["near"]);
        let local = client.dial(web.node_port(n1, family)).open(protocol);
        assert_eq!(local.ask().peer, local.local_addr());
        assert_eq!(path_of(n1, &local, web.node_port(n1, family)), "netfilter");

        let remote = client.dial(site.remote.vip(family)).source_port(700).open(protocol);
        assert_eq!(remote.exchange(4000, 4000).peer, (n1.ip(family), 700).into(), "masquerade keeps the port");
    }

    web.set_backends([&site.far]);
    site.remote.edit(ServiceSpec::no_backends);
    for family in Family::BOTH {
        assert_eq!(client.probe(Tcp, web.vip(family)), Outcome::Silent);
        for from in [client, n1] {
            assert_eq!(
                TCP_AND_UDP.map(|it| from.dial(site.remote.vip(family)).outcome(it)),
                [Outcome::Refused, Outcome::Refused]
            );
        }
    }
}

#[test]
fn masquerade_all_hides_the_client_from_a_local_backend_too() {
    let site = Site::firewalled(&["--masquerade-all"]);
    for family in Family::BOTH {
        let answer = site.lab.client().ask(Tcp, site.local.vip(family));
        assert_eq!(answer.name, "near");
        assert_ne!(answer.peer.ip(), site.lab.client().ip(family));
    }
}

#[test]
fn source_ranges_hold() {
    let site = Site::firewalled(&["--socket-lb=off"]);
    let (n1, client, stranger) = (site.n1(), site.lab.client(), site.lab.router().outsider("stranger"));
    let admit = |host: &Host| {
        let ranges = [format!("{}/32", host.ip(V4)), format!("{}/128", host.ip(V6))];
        site.remote.edit(|spec| spec.source_ranges(&[&ranges[0], &ranges[1]]));
    };
    for (admitted, others) in [(client, [&stranger, n1]), (n1, [&stranger, client])] {
        admit(admitted);
        for (to, protocol) in [(site.remote.vip(V4), Tcp), (site.remote.vip(V6), Udp)] {
            assert_eq!(admitted.ask(protocol, to).name, "far");
            assert_eq!(others.map(|other| other.probe(protocol, to)), [Outcome::Silent, Outcome::Silent]);
        }
    }
}

#[test]
fn a_silent_backend_fails_no_connection_and_is_ejected() {
    let site = Site::firewalled(&[]);
    let (n1, client, dead) = (site.n1(), site.lab.client(), site.lab.node(2).pod("dead"));
    dead.nft("table inet fault { chain input { type filter hook input priority 0; tcp dport 8080 drop; }; }");
    let web = site.lab.service("web").tcp(80).annotation("fairlead.dev/outlier-ejection", "true");
    let web = web.backends([&site.near, &site.far, &dead]).apply();
    for family in Family::BOTH {
        let to = web.vip(family);
        let is_ejected = || {
            let explained =
                n1.cli_json(&["explain", "--from", &client.ip(family).to_string(), "--to", &to.to_string()]);
            explained["candidates"]["ejected"] == json!([dead.address(family)])
        };
        wait_until("the backend to be ejected", || {
            // Each that picks the silent backend first is answered by another after its second SYN.
            std::thread::scope(|scope| (0..20).for_each(|_| _ = scope.spawn(|| client.ask(Tcp, to))));
            is_ejected()
        });
        assert_eq!(path_of(n1, &client.tcp(to), to), "netfilter");
    }
}

#[test]
fn a_connection_outlives_its_backends_place_in_the_table() {
    let site = Site::firewalled(&[]);
    let held = Family::BOTH.map(|family| site.lab.client().tcp(site.remote.vip(family)));
    site.remote.set_backends([&site.near]);
    wait_until("the backend to leave the table", || super::tag_of(site.n1(), site.far.address(V6)).is_none());
    for connection in held {
        assert_eq!(connection.exchange(100_000, 100_000).name, "far");
    }
}
