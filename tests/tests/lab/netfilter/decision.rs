//! Who goes through netfilter, as the node's rules, the setting and the agent come and go.

use std::{fs, net::SocketAddr};

use lb_tests::{Family::*, Protocol::*, *};
use serde_json::{Value, json};

use super::{FIREWALL, NO_FIREWALL, Site, has_table, listing, path_of, status, status_text, tag_of, wait_for_status};

/// Drops all of the client's packets, ahead of any NAT.
fn ban(site: &Site, client: &Host) {
    let Dual { v4, v6 } = client.addresses();
    site.n1().nft(&format!(
        "table inet bans {{ chain early {{ type filter hook prerouting priority -110; \
         ip saddr {v4} drop; ip6 saddr {v6} drop; }}; }}"
    ));
}

#[track_caller]
fn assert_shut_out(site: &Site, client: &Host) {
    for family in Family::BOTH {
        for (protocol, to) in [(Tcp, site.remote.vip(family)), (Udp, site.remote.node_port(site.n1(), family))] {
            assert_eq!(client.probe(protocol, to), Outcome::Silent, "{protocol} to {to}");
        }
    }
}

#[test]
fn a_clean_node_has_no_table() {
    let site = Site::new(Lab::builder());
    let agent = site.n1().start_agent(&[]);
    site.assert_served_by("direct");
    assert!(!has_table(site.n1()));
    let status = status(site.n1());
    let shown = ["mode", "path", "table", "objections", "notes"].map(|field| status[field].clone());
    assert_eq!(json!(shown), json!(["auto", "direct", "absent", [], []]));
    assert!(agent.metrics().contains("fairlead_path{path=\"direct\"} 1"));
}

#[test]
fn a_rule_is_followed_and_the_table_goes_after_it_and_the_last_connection() {
    for hook in Hook::BOTH {
        let site = Site::new(Lab::builder().hook(hook));
        let (n1, client, banned) = (site.n1(), site.lab.client(), site.lab.router().outsider("banned"));
        let agent = n1.start_agent(&[]);
        assert_eq!(banned.ask(Tcp, site.remote.vip(V4)).name, "far");

        ban(&site, &banned);
        wait_for_status(n1, "path", "netfilter");
        assert_shut_out(&site, &banned);
        site.assert_served_by("netfilter");
        let (cause, text) = (status(n1)["objections"][0].as_str().unwrap().to_owned(), status_text(n1));
        assert!(cause.contains("bans") && cause.contains("early") && text.contains(&cause), "{text}");
        assert!(agent.metrics().contains("fairlead_path{path=\"netfilter\"} 1"));

        // UDP entries would hold the table until they expire.
        n1.exec("conntrack -F");
        let held = Family::BOTH.map(|family| client.tcp(site.remote.vip(family)));
        n1.nft("delete table inet bans");
        wait_for_status(n1, "table", "draining");
        assert_eq!(banned.ask(Tcp, site.remote.vip(V6)).name, "far");
        site.assert_served_by("direct");
        // A backend leaves the table only after some seconds, in which the agent has counted the connections too.
        site.local.delete();
        wait_until("the backend to leave the table", || tag_of(n1, site.near.address(V4)).is_none());
        for connection in held {
            assert!(has_table(n1));
            assert_eq!(connection.finish().name, "far");
        }
        wait_until("the table to go", || !has_table(n1));
        wait_for_status(n1, "table", "absent");

        ban(&site, &banned);
        wait_for_status(n1, "table", "present");
        assert_shut_out(&site, &banned);
        assert_eq!(client.ask(Udp, site.remote.vip(V6)).name, "far");
    }
}

#[test]
fn not_one_packet_gets_past_the_rules_while_an_agent_starts_or_loads_again() {
    let site = Site::new(Lab::builder().hook(Hook::Xdp));
    let (n1, banned) = (site.n1(), site.lab.router().outsider("banned"));
    ban(&site, &banned);
    let targets = Family::BOTH.map(|family| site.remote.vip(family));
    for (generation, args) in [(1, &[][..]), (2, &["--max-flows=4096"])] {
        let agent = n1.spawn_agent(n1.agent_command(args));
        std::thread::scope(|scope| {
            let waiter = scope.spawn(|| agent.wait_for_log(&format!("generation={generation}")));
            while !waiter.is_finished() {
                let knock =
                    |to: &SocketAddr| banned.dial(*to).timeout(std::time::Duration::from_millis(1)).outcome(Udp);
                targets.iter().for_each(|to| _ = knock(to));
            }
        });
    }
    assert_eq!(site.far.server().datagrams(), 0);
    site.assert_served_by("netfilter");
}

#[test]
fn the_mode_changes_under_open_connections() {
    let site = Site::new(Lab::builder().hook(Hook::Xdp));
    let n1 = site.n1();
    let config = n1.sandbox().unique_path("config.yaml");
    let set = |mode: &str| {
        let text = format!("apiVersion: config.fairlead.dev/v1alpha1\nkind: SharedConfiguration\nnetfilter: {mode}\n");
        fs::write(config.with_extension("new"), text).unwrap();
        fs::rename(config.with_extension("new"), &config).unwrap();
    };
    set("auto");
    n1.start_agent(&[&format!("--config={}", config.display())]);
    let mut loads = vec![site.load()];
    let mut expect = |outside: &str, pods: &str| {
        wait_for_status(n1, "path", outside);
        wait_for_status(n1, "podPath", pods);
        site.assert_served_by(outside);
        for to in Family::BOTH.map(|family| site.remote.cluster_ip(family)) {
            let client = site.near.tcp(to);
            assert_eq!((client.next_speaker().as_str(), path_of(n1, &client, to)), ("far", pods));
        }
        loads.iter().for_each(Load::advance);
        loads.push(site.load());
    };

    n1.nft(FIREWALL);
    expect("netfilter", "direct");
    set("always");
    expect("netfilter", "netfilter");
    set("never");
    expect("direct", "direct");
    assert!(status_text(n1).contains("in spite of") && status_text(n1).contains("`netfilter: auto`"));
    set("auto");
    expect("netfilter", "direct");
    n1.nft(NO_FIREWALL);
    expect("direct", "direct");
    loads.into_iter().for_each(Load::finish);
    assert_eq!(n1.status()["generation"], 1);
}

#[test]
fn the_decision_outlives_a_killed_agent_and_a_takeover() {
    let site = Site::new(Lab::builder().hook(Hook::Xdp));
    let (n1, banned) = (site.n1(), site.lab.router().outsider("banned"));
    ban(&site, &banned);
    n1.start_agent(&[]);
    let (before, load) = (listing(n1), site.load());
    let handle = || n1.exec("nft --handle list table inet fairlead").lines().next().unwrap().to_owned();
    let first_handle = handle();

    n1.agent().kill();
    assert_shut_out(&site, &banned);
    assert_eq!(status(n1)["path"], "netfilter");
    load.advance();

    let older = n1.start_agent(&[]);
    load.advance();
    let newer = n1.spawn_agent(n1.agent_command(&[]));
    assert!(older.wait().success());
    newer.wait_ready();
    load.finish();
    assert_shut_out(&site, &banned);
    assert_eq!((listing(n1), handle()), (before, first_handle), "the table and its tags are the same ones");
    assert_eq!(status(n1)["repairs"], 0);
}

#[test]
fn status_names_always_for_a_firewall_that_admits_by_dnat() {
    let site = Site::new(Lab::builder());
    let n1 = site.n1();
    n1.nft(
        "table inet firewall { chain forward { type filter hook forward priority 10; policy drop; \
         ct state established,related accept; ct status dnat accept; }; }",
    );
    n1.start_agent(&[]);
    site.assert_served_by("netfilter");
    assert_eq!(site.near.probe(Tcp, site.remote.cluster_ip(V4)), Outcome::Silent);
    assert!(status_text(n1).contains("need `netfilter: always`"), "{}", status_text(n1));
    assert!(status(n1)["objectionsForPods"][0].as_str().unwrap().contains("firewall"));

    n1.restart_agent(&["--netfilter=always"]);
    for (family, protocol) in [(V4, Tcp), (V6, Tcp), (V4, Udp), (V6, Udp)] {
        let answer = site.near.ask(protocol, site.remote.cluster_ip(family));
        assert_eq!((answer.name.as_str(), answer.peer.ip()), ("far", site.near.ip(family)));
    }
    assert!(!status_text(n1).contains("need `netfilter: always`"));
}

#[test]
fn a_dsr_service_hears_that_it_skips_the_rules() {
    let site = Site::new(Lab::builder().api_server());
    let n1 = site.n1();
    n1.start_agent(&[]);
    site.remote.edit(|spec| spec.annotation("fairlead.dev/forwarding", "dsr"));
    assert_eq!(status(n1)["notes"], json!([]));

    n1.nft(FIREWALL);
    let events = || site.lab.api().list("/api/v1/events?fieldSelector=reason=DSRSkipsNodeRules");
    let event = eventually("an Event", || events().pop().ok_or("none yet"));
    assert_eq!((events().len(), &event["involvedObject"]["name"]), (1, &json!("remote")));
    assert!(event["message"].as_str().unwrap().contains("firewall"), "{event}");
    wait_until("a note", || status_text(n1).contains("DSR Services (1) skip this node's rules"));
}

#[test]
fn explain_and_flows_name_the_rule_that_caused_the_path() {
    let site = Site::firewalled(&[]);
    let (n1, to) = (site.n1(), site.remote.vip(V4));
    let client = site.lab.client().dial(to).open(Tcp);
    assert_eq!(client.next_speaker(), "far");
    let rule = status(n1)["objections"][0].as_str().expect("an objection").to_owned();
    let (from, to) = (format!("--from={}", site.lab.client().ip(V4)), format!("--to={to}"));
    for command in [&["explain", &from, &to][..], &["flows"]] {
        let printed = |output| String::from_utf8(n1.cli(&[command, &["-o", output]].concat()).stdout).unwrap();
        let (text, json) = (printed("table"), serde_json::from_str::<Value>(&printed("json")).unwrap());
        assert!(text.contains("netfilter") && text.contains(&rule), "{text}");
        assert_eq!(json["cause"], rule, "{json}");
    }
}
