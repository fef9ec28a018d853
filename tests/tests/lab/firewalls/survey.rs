//! What counts as an objection, as `doctor` tells it.

use lb_tests::{Lab, Node, wait_until};

use self::Needs::*;
use super::{doctor, remove_firewalls};

/// What it takes to honour something on the node.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Needs {
    Nothing,
    /// Outside clients go through netfilter.
    Auto,
    /// That, and `netfilter: always`.
    Always,
    /// That, and `socketLB: off`.
    NoSocketLb,
}

fn lab() -> Lab {
    Lab::builder().without_agents().build()
}

/// Returns doctor's words.
#[track_caller]
fn assert_needs(node: &Node, what: &str, expected: Needs) -> String {
    let finding = doctor(node, "firewall", &[]);
    let needs = match (finding.status.as_str(), finding.detail.contains("go through netfilter, because")) {
        ("ok", false) => Nothing,
        ("ok", true) => Auto,
        ("warn", true) if finding.remedy == "set `netfilter: always`" => Always,
        ("warn", true) if finding.remedy.ends_with("set `socketLB: off`") => NoSocketLb,
        _ => panic!("{what}: {finding:?}"),
    };
    assert_eq!(needs, expected, "{what}: {finding:?}");
    finding.detail
}

#[test]
fn nftables_rules_count_by_what_they_do_and_where() {
    let lab = lab();
    let node = lab.node(1);
    for (hook, rules, needs) in [
        ("forward priority 0", "ip saddr 192.0.2.1 accept; log; counter; meta nftrace set 1", Nothing),
        ("forward priority 0", "policy drop", Auto),
        ("forward priority 0", "tcp dport 1 reject", Auto),
        ("forward priority 0", "limit rate over 1/second drop", Auto),
        ("forward priority 0", "ct state invalid drop; ct state untracked drop", Nothing),
        ("forward priority 0", "ct state invalid,new drop", Auto),
        ("forward priority 0", "ct state != invalid drop", Auto),
        ("forward priority 0", "meta mark set 1 ct state invalid drop", Auto),
        ("forward priority 0", "ct state invalid jump refuse", Nothing),
        ("forward priority 0", "ct state vmap { invalid : drop, established : accept }", Nothing),
        ("forward priority 0", "ct state vmap { new : drop, established : accept }", Auto),
        ("forward priority 0", "iif . ct state vmap { 1 . new : drop }", Auto),
        ("forward priority 0", "ip saddr vmap { 192.0.2.1 : accept, 192.0.2.2 : jump empty }", Nothing),
        ("forward priority 0", "ip saddr vmap { 192.0.2.1 : accept, 192.0.2.2 : goto further }", Auto),
        ("forward priority 0", "ip saddr vmap { 192.0.2.1 : accept, * : drop }", Auto),
        ("forward priority 0", "jump further", Auto),
        ("forward priority 0", "jump { drop; }", Auto),
        ("forward priority 0", "icmp type echo-request drop; meta l4proto icmpv6 drop", Nothing),
        ("forward priority 0", "meta l4proto != icmp drop", Auto),
        ("forward priority 0", "tcp flags syn tcp option maxseg size set 1300", Auto),
        ("forward priority 0", "ct status dnat accept; drop", Always),
        ("forward priority 0", "ct status snat accept; drop", Auto),
        ("forward priority 0", "ct original ip daddr 203.0.113.1 drop", Always),
        ("forward priority 0", "ct status dnat jump empty; drop", Auto),
        ("forward priority 0", "ct status dnat goto empty; drop", Always),
        ("input priority 0", "policy drop; tcp dport 22 reject; meta mark set 1", Nothing),
        ("input priority 0", "policy drop; ct status dnat accept", Always),
        ("input priority 0", "udp dport 69 ct helper set \"tftp\"", Always),
        ("output priority 0", "ip daddr 192.0.2.1 drop", Auto),
        ("output priority 0", "ip daddr 127.0.0.0/8 ip saddr != 127.0.0.0/8 drop", Nothing),
        ("output priority 0", "ip daddr != 127.0.0.0/8 drop", Auto),
        ("output priority 0", "ip daddr 126.0.0.0/7 drop", Auto),
        ("output priority -150", "ip daddr 10.96.0.1 drop", NoSocketLb),
        ("prerouting priority -110", "tcp dport 30000-32767 drop", Always),
        ("prerouting priority -100", "tcp dport 30000-32767 drop", Always),
        ("prerouting priority -99", "tcp dport 8080 drop", Auto),
        ("prerouting priority -110", "fib daddr type local accept; drop", Always),
        ("prerouting priority -110", "ip saddr 192.0.2.1 drop; ip6 saddr 2001:db8::1 tcp sport 1 drop", Auto),
        ("prerouting priority -110", "tcp dport 30000 counter accept", Nothing),
        ("prerouting priority -300", "notrack", Auto),
        ("prerouting priority -300", "ip6 daddr 2001:db8::/32 notrack", Always),
        ("prerouting priority -150", "ct mark set 1", Auto),
        ("prerouting priority 0", "tcp dport 80 tproxy to :1", Auto),
        ("postrouting priority 0", "ip dscp set 1", Auto),
        ("ingress device eth0 priority 0", "drop", Auto),
    ] {
        node.nft(&format!(
            "table inet wall {{
                ct helper tftp {{ type \"tftp\" protocol udp; }}
                chain empty {{ counter; }}
                chain refuse {{ drop; }}
                chain further {{ jump refuse; }}
                chain base {{ type filter hook {hook}; {rules}; }}
            }}"
        ));
        let detail = assert_needs(node, &format!("{hook}: {rules}"), needs);
        assert_eq!(detail.contains("nftables table inet wall, chain "), needs != Nothing, "{detail}");
        node.nft("delete table inet wall");
    }

    for (table, chain, needs) in [
        ("netdev wall {", "type filter hook ingress device eth0 priority 0; udp dport 53 drop", Always),
        ("netdev wall {", "type filter hook egress device eth0 priority 0; udp dport 53 drop", Auto),
        ("bridge wall {", "type filter hook output priority 0; drop", Auto),
        ("arp wall {", "type filter hook input priority 0; drop", Nothing),
        ("ip6 wall { flags dormant;", "type filter hook forward priority 0; drop", Nothing),
        ("inet fairlead {", "type filter hook forward priority 0; drop", Nothing),
        ("ip wall {", "type nat hook prerouting priority -100; tcp dport 80 meta mark set 1 redirect", Nothing),
        ("ip wall {", "type nat hook prerouting priority -120; tcp dport 80 dnat to 192.0.2.1", Always),
        ("ip wall {", "type nat hook postrouting priority 100; snat to 192.0.2.1", Nothing),
        ("ip wall {", "type nat hook postrouting priority 100; ct status dnat masquerade", Always),
    ] {
        node.nft(&format!("table {table}\nchain base {{ {chain}; }}\n}}"));
        assert_needs(node, &format!("{table} {chain}"), needs);
        node.nft(&format!("delete table {}", table.split_once('{').unwrap().0));
    }
    // Asking for a table of iptables-legacy would have made it.
    assert_eq!(node.read("/proc/thread-self/net/ip_tables_names"), "");
}

#[test]
fn iptables_rules_count_alike_in_both_back_ends_and_families() {
    const KUBELET: &str = "-N KUBE-FIREWALL; -A OUTPUT -j KUBE-FIREWALL; -A KUBE-FIREWALL ! -s 127.0.0.0/8 \
                           -d 127.0.0.0/8 -m conntrack ! --ctstate RELATED,ESTABLISHED,DNAT -j DROP";
    let lab = lab();
    let node = lab.node(1);
    for (table, rules, needs) in [
        ("filter", "-A FORWARD -j LOG; -A FORWARD -p tcp; -A FORWARD -j ACCEPT; -N unused; -A unused -j DROP", Nothing),
        ("filter", "-P FORWARD DROP", Auto),
        ("filter", "-P INPUT DROP; -A INPUT -j REJECT", Nothing),
        ("filter", "-N a; -N b; -A FORWARD -j a; -A a -g b; -A b -j RETURN; -A b -j REJECT", Auto),
        (
            "filter",
            "-A FORWARD -m conntrack --ctstate INVALID -j DROP; -A OUTPUT -m state --state INVALID -j DROP",
            Nothing,
        ),
        ("filter", "-A FORWARD -m conntrack ! --ctstate INVALID -j DROP", Auto),
        ("filter", "-A FORWARD -m conntrack --ctstate INVALID,DNAT -j DROP", Always),
        ("filter", "-A FORWARD -m conntrack --ctorigdstport 30080 -j DROP", Always),
        ("filter", "-N a; -A FORWARD -m conntrack --ctstate DNAT -g a; -A FORWARD -j DROP", Always),
        ("filter", "-A FORWARD -p 58 -j DROP", Nothing),
        ("filter", "-A FORWARD ! -p 58 -j DROP", Auto),
        ("filter", KUBELET, Nothing),
        ("filter", "-A OUTPUT ! -d 127.0.0.0/8 -j DROP", Auto),
        ("mangle", "-A PREROUTING -p tcp --sport 1 -j CONNMARK --set-mark 1", Auto),
        ("mangle", "-A PREROUTING -p tcp --dport 1 -j MARK --set-mark 1", Always),
        ("raw", "-A PREROUTING -j CT --notrack", Auto),
        ("raw", "-A PREROUTING -p udp -j CT --helper tftp", Always),
        ("raw", "-A OUTPUT -d 10.96.0.10 -j NOTRACK", NoSocketLb),
        ("nat", "-A POSTROUTING -j MASQUERADE; -A PREROUTING -p tcp --dport 1 -j REDIRECT", Nothing),
    ] {
        let programs = ["iptables-nft", "iptables-legacy", "ip6tables-nft", "ip6tables-legacy"];
        for program in &programs[..if rules.contains("-d 1") { 2 } else { 4 }] {
            let input = format!("*{table}\n{}\nCOMMIT\n", rules.replace("; ", "\n"));
            node.exec_with_input(&format!("{program}-restore"), &input);
            assert_needs(node, &format!("{program} -t {table} {rules}"), needs);
            remove_firewalls(node);
        }
    }
    node.exec_with_input("ip6tables-legacy-restore", "*filter\n-A FORWARD -j LOG\n-A FORWARD -j DROP\nCOMMIT\n");
    let detail = assert_needs(node, "a second rule", Auto);
    assert!(
        detail.ends_with("ip6tables-legacy table filter, chain FORWARD: rule 2 can refuse a connection"),
        "{detail}"
    );
}

#[test]
fn ipsec_policies_routing_rules_and_encapsulation_count() {
    let lab = lab();
    let node = lab.node(1);
    let encap = "encap ip id 1 dst 192.0.2.1";
    for (add, remove, words) in [
        (
            "xfrm policy add dst 10.244.2.0/24 dir out tmpl proto esp mode transport",
            "xfrm policy flush",
            "IPsec policy `src 0.0.0.0/0 dst 10.244.2.0/24 dir out`",
        ),
        ("xfrm policy add src fd00::/8 dir fwd action block", "xfrm policy flush", "src fd00::/8 dst ::/0 dir fwd"),
        ("xfrm policy setdefault fwd block", "xfrm policy setdefault fwd accept", "default IPsec policy"),
        ("rule add pref 7 iif eth0 lookup 100", "rule delete pref 7", "routing rule 7 (see `ip rule`)"),
        ("rule add pref 7 lookup 1000", "rule delete pref 7", "routing rule 7"),
        ("rule add pref 7 lookup main suppress_prefixlength 0", "rule delete pref 7", "routing rule 7"),
        ("-6 rule add pref 8 from fd00::/8 prohibit", "-6 rule delete pref 8", "routing rule 8 (see `ip -6 rule`)"),
        (&format!("route add 10.9.0.0/16 {encap} dev eth0"), "route delete 10.9.0.0/16", "route to 10.9.0.0/16"),
        (
            &format!("route add 10.9.0.0/16 table 300 nexthop dev eth0 nexthop {encap} dev eth0"),
            "route flush table 300",
            "10.9.0.0/16 in table 300",
        ),
        (&format!("nexthop add id 5 {encap} dev eth0"), "nexthop delete id 5", "nexthop 5"),
    ] {
        node.exec(&format!("ip {add}"));
        let detail = assert_needs(node, add, Auto);
        assert!(detail.contains(words), "{detail}");
        node.exec(&format!("ip {remove}"));
        assert_needs(node, remove, Nothing);
    }
    node.ip_batch("rule add pref 100 lookup local\nroute add 10.9.0.0/16 nexthop dev eth0 nexthop dev lo");
    assert_needs(node, "a standard table, and plain hops", Nothing);
}

#[test]
fn doctor_warns_of_every_setting_that_skips_a_rule() {
    let lab = lab();
    let node = lab.node(1);
    let remedy = |check, flags: &[&str]| {
        let finding = doctor(node, check, flags);
        assert_eq!(finding.status, if finding.remedy.is_empty() { "ok" } else { "warn" });
        finding.remedy
    };
    assert_eq!(remedy("firewall", &["--netfilter=never"]), "");
    assert_eq!(remedy("dsr", &["--forwarding=dsr"]), "");

    node.nft("table inet wall { chain base { type filter hook prerouting priority raw; ip saddr 192.0.2.1 drop; }; }");
    assert_eq!(remedy("firewall", &["--netfilter=never"]), "set `netfilter: auto`");
    assert!(remedy("dsr", &["--forwarding=dsr"]).contains("forwarding: nat"));

    node.nft("add rule inet wall base tcp dport 30080 drop");
    assert_eq!(remedy("firewall", &["--netfilter=never"]), "set `netfilter: always`");
    assert_eq!(remedy("firewall", &["--netfilter=always"]), "");
    assert_eq!(remedy("firewall", &["--netfilter=always", "--socket-lb=all"]), "set `socketLB: host`");
}

#[test]
fn doctor_warns_of_a_datapath_that_skips_a_rule_whatever_its_own_flags_say() {
    let lab = Lab::with_nodes(1);
    let node = lab.node(1);
    lab.service("web").tcp(80).annotation("fairlead.dev/forwarding", "dsr").backends([&node.pod("a")]).apply();
    assert_eq!(doctor(node, "dsr", &[]).status, "ok");
    node.agent().kill();
    node.nft("table inet wall { chain base { type filter hook forward priority 0; policy drop; }; }");
    let keeps_direct = || doctor(node, "firewall", &[]).detail.contains("keeps outside clients on the direct path");
    assert!(keeps_direct());

    node.start_agent(&[]);
    wait_until("doctor to see the DSR Service", || doctor(node, "dsr", &[]).status == "warn");
    assert_needs(node, "a running agent", Auto);
    node.restart_agent(&["--netfilter=never"]);
    wait_until("doctor to see the agent's setting", keeps_direct);
}

#[test]
fn one_refusal_is_found_among_many_rules_and_elements_and_few_are_listed() {
    let lab = lab();
    let node = lab.node(1);
    let address = |n: u32| std::net::Ipv4Addr::from_bits(0x0a00_0000 + n);
    let load = |rules: String| {
        let file = lab.sandbox().unique_path("rules");
        std::fs::write(&file, rules).unwrap();
        node.exec(&format!("nft -f {}", file.display()));
    };
    let elements: String = (0..5000).map(|n| format!("{} : accept, ", address(n))).collect();
    let rules = |verdict| (0..5000).map(|n| format!("ip saddr {} {verdict}\n", address(n))).collect::<String>();
    load(format!(
        "table ip wall {{
            map clients {{ type ipv4_addr : verdict; elements = {{ {elements} }}; }}
            chain base {{ type filter hook forward priority 0\n{}ip saddr vmap @clients\n}}
        }}",
        rules("accept")
    ));
    assert_needs(node, "many that accept", Nothing);
    node.nft("add element ip wall clients { 192.0.2.1 : drop }");
    assert_needs(node, "one that drops", Auto);
    load(format!("table ip wall {{ chain base {{\n{}}}\n}}", rules("drop")));
    let detail = assert_needs(node, "many that drop", Auto);
    assert!(detail.len() < 500 && detail.ends_with("and more"), "{detail}");
}
