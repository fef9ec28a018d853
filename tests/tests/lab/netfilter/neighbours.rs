//! The table beside others that translate: kube-proxy's, and a cache that holds a ClusterIP.

use std::time::Duration;

use lb_tests::{Protocol::*, *};

use super::{FIREWALL, Site, listing, path_of};

#[test]
fn kube_proxys_chains_come_second() {
    for mode in ["nftables", "iptables"] {
        let site = Site::new(Lab::builder().api_server());
        let (n1, client) = (site.n1(), site.lab.client());
        n1.nft(FIREWALL);
        let kube_proxy = n1.start_kube_proxy(mode, &[]);
        site.lab.sync();
        // Its health ports answer in both families once either has its rules.
        for (to, _) in site.entrances() {
            eventually("kube-proxy's rules", || client.dial(to).timeout(Duration::from_secs(1)).try_tcp());
        }
        let older: Vec<_> =
            site.entrances().into_iter().map(|(to, pod)| (client.tcp(to), client.udp(to), pod)).collect();
        let assert_older_hold = || {
            for (tcp, udp, pod) in &older {
                assert_eq!([tcp.next_speaker(), udp.next_speaker()], [*pod; 2], "under {mode}");
            }
        };
        assert_older_hold();

        n1.start_agent(&[]);
        site.assert_served_by("netfilter");
        assert_older_hold();
        // kube-proxy masquerades an outside client of a local pod, and gives each a random port.
        for family in Family::BOTH {
            let (near, far) = (client.tcp(site.local.vip(family)), client.tcp(site.remote.vip(family)));
            assert_eq!((near.ask().peer, far.ask().peer.port()), (near.local_addr(), far.local_addr().port()));
        }

        // Its rules stay, and name the old backend.
        kube_proxy.stop();
        site.remote.set_backends([&site.near]);
        for (from, protocol) in [(client, Tcp), (client, Udp), (&**n1, Udp)] {
            assert_eq!(Family::BOTH.map(|family| from.ask(protocol, site.remote.vip(family)).name), ["near"; 2]);
        }
        older.iter().for_each(|(_, udp, _)| assert_eq!(udp.next_speaker(), "near"));
    }
}

#[test]
fn the_table_leaves_a_cluster_ip_to_the_node_that_holds_it() {
    let site = Site::firewalled(&["--socket-lb=off"]);
    let n1 = site.n1();
    let dns = site.lab.service("dns").tcp(PORT).backends([&site.far]).apply();
    let _cache = n1.serve(PORT);
    for to in Family::BOTH.map(|family| dns.cluster_ip(family)) {
        let client = n1.tcp(to);
        assert_eq!((client.next_speaker().as_str(), path_of(n1, &client, to)), ("far", "netfilter"));
        let is_listed = || listing(n1).iter().any(|line| line.starts_with(&format!("{} . tcp", to.ip())));
        n1.ip_batch(&format!("address add {} dev lo", to.ip()));
        wait_until("the table to let go", || !is_listed());
        assert_eq!(n1.ask(Tcp, to).name, "n1");
        n1.ip_batch(&format!("address del {}/{} dev lo", to.ip(), Family::of(to.ip()).pick(32, 128)));
        wait_until("the table to take it back", is_listed);
        assert_eq!(n1.ask(Tcp, to).name, "far");
    }
}

#[test]
fn a_table_that_is_out_of_date_cannot_cut_the_agent_off_from_the_api_server() {
    let site = Site::new(Lab::builder().api_server());
    let n1 = site.n1();
    let api = site.lab.api().address();
    n1.nft(FIREWALL);
    n1.start_agent(&[]);
    let addresses = Dual { v4: api.ip(), v6: "2001:db8:ffff::1".parse().unwrap() };
    let front = site.lab.service("front").tcp(api.port()).external_ip_at(addresses).backends([&site.far]).apply();
    assert_eq!(n1.ask(Tcp, api).name, "far");
    assert!(listing(n1).contains(&format!("{} . tcp . {}", api.ip(), api.port())));

    n1.agent().kill();
    front.set_backends([&site.near]);
    n1.start_agent(&["--socket-lb=off"]);
    assert_eq!(n1.ask(Tcp, api).name, "near");

    // Now there is no socket hook to know the agent by.
    n1.agent().kill();
    front.set_backends([&site.far]);
    n1.start_agent(&[]);
    assert_eq!(n1.ask(Tcp, api).name, "far");
}
