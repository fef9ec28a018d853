//! Many Services, clients and pods on one agent, and other programs on its hooks.

use std::{collections::BTreeSet, fs, os::unix::process::CommandExt, thread, time::Duration};

use aya::programs::{LinkOrder, SchedClassifier, TcAttachType, tc::TcAttachOptions};
use lb_tests::{
    Family::*,
    Protocol::*,
    testbed::{ACK, Packet},
    *,
};
use nix::sys::resource::{Resource::RLIMIT_NOFILE, setrlimit};

use crate::traffic::site::Site;

#[test]
fn the_plans_tables_grow_under_traffic_and_what_still_does_not_fit_is_counted() {
    let lab = Lab::builder().nodes(2).hook(Hook::Xdp).agent_flag("--max-services", 64).build();
    let (n1, far) = (lab.node(1), lab.node(2).pod("far"));
    let web = lab.service("web").tcp(80).udp(80).backends([&far]).apply();
    let load = Load::start(Family::BOTH.map(|family| (lab.client(), web.vip(family))));
    let first = n1.generation();

    let large = |n| {
        let spec = lab.service(&format!("s{n}")).tcp(80).udp(80).tcp(443).udp(443).backends([&far]);
        spec.annotation("fairlead.dev/forwarding", "dsr").submit()
    };
    let services = Vec::from_iter((0..60).map(large));
    for node in lab.nodes() {
        wait_until("all to be served", || node.status()["services"] == 61 && node.status()["refused"] == 0);
    }
    assert_ne!(n1.generation(), first);
    services.iter().for_each(|service| assert_eq!(lab.client().ask(Tcp, service.vip(V6)).name, "far"));
    assert!(!n1.agent().log().contains("is full"), "{}", n1.agent().log());

    Bulk { ports: 100, external_ips: 100, ..Bulk::SMALL }.objects("n2").iter().for_each(|object| lab.put(object));
    n1.agent().wait_for_log("the table of frontends is full");
    wait_until("the refusal to be counted", || n1.agent().metrics().contains("fairlead_refused_services 1\n"));
    load.finish();
}

#[test]
fn a_large_service_that_keeps_changing_does_not_hold_up_larger_tables() {
    let lab = Lab::builder().nodes(2).without_agents().build();
    let n1 = lab.node(1);
    n1.start_agent(&[]);
    let first = n1.generation();
    let large = |endpoints| Bulk { ports: 12, external_ips: 1, endpoints, forwarding: "dsr", ..Bulk::SMALL };
    let mut pods = 200;
    large(pods).objects("n2").iter().for_each(|object| lab.put(object));
    wait_until("larger tables to serve", || {
        pods = 200 + (pods + 1) % 50;
        lab.put(&large(pods).slices("n2")[0]);
        n1.generation() != first
    });
    wait_until("its last plan to be served", || {
        let status = n1.status();
        let tables = status["tables"].as_array().expect("tables in the status");
        status["refused"] == 0 && tables.iter().any(|it| it["name"] == "endpoints" && it["entries"] == 12 * pods)
    });
}

#[test]
fn health_ports_and_their_idle_clients_leave_the_agent_its_descriptors() {
    let lab = Lab::builder().without_agents().build();
    let (n1, pod) = (lab.node(1), lab.node(1).pod("a"));
    let local = |n| lab.service(&format!("s{n}")).tcp(80).external_local().backends([&pod]).submit();
    let services = Vec::from_iter((0..520).map(local));
    let mut command = n1.agent_command(&[]);
    // SAFETY: the closure makes one system call and does not allocate.
    unsafe { command.pre_exec(|| Ok(setrlimit(RLIMIT_NOFILE, 1024, 2100)?)) };
    n1.spawn_agent(command).wait_ready();

    let status = |service: &Service, family| n1.try_get(service.health_port(n1, family), "/").map(|it| it.status).ok();
    for (service, family) in services.iter().flat_map(|service| Family::BOTH.map(|family| (service, family))) {
        wait_until("a health port", || status(service, family) == Some(200));
    }
    let ports = services[..9].iter().map(|service| service.health_port(n1, V4)).chain([HEALTH, METRICS]);
    let _idle = n1.run(|| Vec::from_iter(ports.flat_map(|port| [port; 130]).map(|port| n1.tcp(port))));
    assert_eq!((n1.get(HEALTH, "/livez").status, status(&services[0], V4)), (200, Some(200)));
    assert_eq!(n1.pod("new").ask(Tcp, services[0].cluster_ip(V4)).name, "a");
    assert!(!n1.agent().log().contains("Too many open files"));
}

/// Each TCX hook that goes waits for an RCU grace period, with the kernel's lock on all devices (RTNL) held.
#[test]
fn the_loop_does_not_wait_for_the_kernel_while_pods_come_and_go() {
    let lab = Lab::builder().build();
    let (n1, pid) = (lab.node(1), lab.node(1).agent().pid());
    let mut waiters = BTreeSet::new();
    thread::scope(|scope| {
        let pods = scope.spawn(|| {
            let far_end = n1.plug_veths("crowd", 20);
            n1.wait_attached("crowd19");
            drop(far_end);
            wait_until("the pods' hooks to go", || !n1.status()["devices"].to_string().contains("crowd"));
        });
        while !pods.is_finished() {
            for task in fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten() {
                let sleeps_in = fs::read_to_string(task.path().join("wchan")).unwrap_or_default();
                if ["rcu", "rtnl", "tcx"].iter().any(|word| sleeps_in.contains(word)) {
                    waiters.insert((task.file_name(), sleeps_in));
                }
            }
            // Bounds the rate.
            thread::sleep(Duration::from_millis(2));
        }
    });
    assert!(!waiters.is_empty(), "no thread was seen to wait: this test needs TCX and /proc/PID/wchan");
    assert!(waiters.iter().all(|(thread, _)| *thread != *pid.to_string()), "the loop is thread {pid}: {waiters:?}");
}

#[test]
fn a_program_that_puts_itself_first_is_moved_behind_and_reported() {
    let lab = Lab::builder().agent_flag("--sync-period", "1s").build();
    let (n1, caller) = (lab.node(1), lab.node(1).pod("caller"));
    let web = lab.service("web").tcp(80).backends([&n1.pod("a")]).apply();
    let mut accepter = SchedClassifier::from_pin(n1.pin_tc_accepter()).unwrap();
    let theirs = accepter.info().unwrap().id();
    for (device, from) in [("eth0".into(), lab.client()), (caller.device(), &caller)] {
        for hook in [TcAttachType::Ingress, TcAttachType::Egress] {
            let first = TcAttachOptions::TcxOrder(LinkOrder::first());
            n1.run(|| accepter.attach_with_options(&device, hook, first).unwrap());
        }
        let [ingress, egress] = ["tc_ingress", "tc_egress"].map(|name| n1.programs()[name].id());
        wait_until("ours to be first again", || {
            let attached = n1.programs_on(&device);
            (attached.ingress, attached.egress) == (vec![ingress, theirs], vec![egress, theirs])
        });
        assert_eq!(from.ask(Tcp, web.cluster_ip(V4)).name, "a");
        let report = format!("ahead of Fairlead's on {device}");
        wait_until("a warning in the status", || n1.status().to_string().contains(&report));
    }
}

/// Such a filter wipes the note in `tc_index`.
#[test]
fn a_filter_behind_fairlead_may_accept_every_packet() {
    let site = Site::new(Lab::builder().nodes(2));
    let (n1, services) = (site.node(1), site.service_each());
    let accepter = n1.pin_tc_accepter();
    let pods = [&site.near, &site.near_bridged, &site.caller].map(Pod::device);
    for device in pods.iter().map(String::as_str).chain(["eth0", "cni0", "lo"]) {
        n1.exec(&format!("tc qdisc add dev {device} clsact"));
        for hook in ["ingress", "egress"] {
            n1.exec(&format!("tc filter add dev {device} {hook} bpf da object-pinned {}", accepter.display()));
        }
    }
    site.exchange_everywhere(&services, 4000, 1000);

    // A packet whose connection is gone still gets its reset, and does not wander off by the default route.
    for (from, family) in [&site.caller, &site.near_bridged].into_iter().zip(Family::BOTH) {
        let (to, before) = (services[2].1.cluster_ip(family), n1.counters());
        let stray = Packet::tcp((from.ip(family), 50_000).into(), to, ACK);
        from.raw_sender(family).send(&stray.bytes(), to.ip());
        wait_until("the reset", || n1.counters().since(&before).drops(Reason::NoFlow) == 1);
    }
}

#[test]
fn changes_arrive_at_once_after_the_nodes_address_has_changed() {
    // No timeout comes to the agent's help within the test's patience.
    let lab = Lab::builder().api_server().agent_flag("--watch-timeout", "10m").build();
    let n1 = lab.node(1);
    let [caller, a, b] = ["caller", "a", "b"].map(|name| n1.pod(name));
    let web = lab.service("web").tcp(80).backends([&a]).apply();
    n1.sysctl("net/ipv4/conf/eth0/promote_secondaries", 1);
    n1.ip_batch(&format!("address add 192.168.0.111/24 dev eth0\naddress delete {}/24 dev eth0", n1.ip(V4)));
    web.submit(|spec| spec.backends([&b]));
    let dial = caller.dial(web.cluster_ip(V4)).timeout(Duration::from_secs(5));
    wait_until("the change", || dial.open(Tcp).ask().name == "b");
}
