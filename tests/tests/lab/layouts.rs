//! Moving between layouts and sizes with real agents. The upgrade from the released binary is in `compat`.

use std::fs;

use lb_tests::{Family::*, *};

use crate::restart::Cluster;

fn tables(node: &Node) -> Vec<String> {
    names_in(&node.pin_dir().join("state")).into_iter().filter(|name| name.starts_with("flows-")).collect()
}

fn layout(node: &Node) -> String {
    fs::read_link(node.pin_dir().join("state/layout")).unwrap().display().to_string()
}

#[test]
fn flows_and_counters_move_to_the_next_layout_and_back() {
    let cluster = Cluster::new(Lab::builder().hook(Hook::Xdp), &["--state-layout=1", "--max-flows=4096"]);
    let (n1, client) = (cluster.n1(), cluster.lab.client());
    let idle =
        Family::BOTH.map(|family| TCP_AND_UDP.map(|protocol| client.dial(cluster.remote.vip(family)).open(protocol)));
    let answers = || Vec::from_iter(idle.as_flattened().iter().map(Client::ask));
    let opened = || {
        let metrics = n1.agent().metrics();
        let line = metrics.lines().find(|line| line.starts_with("fairlead_service_flows") && line.contains("remote"));
        line.unwrap_or_else(|| panic!("{metrics}")).rsplit(' ').next().unwrap().parse::<u64>().unwrap()
    };
    let (before, counted) = (answers(), opened());
    assert_eq!(counted, 4);
    // The number of Services is the size of the counters' map.
    for (to, table, services) in [("2", "flows-4096-v2", 300), ("1", "flows-4096", 600), ("2", "flows-4096-v2", 600)] {
        n1.restart_agent(&[&format!("--state-layout={to}"), "--max-flows=4096", &format!("--max-services={services}")]);
        assert_eq!((layout(n1).as_str(), tables(n1)), (to, vec![table.to_string()]));
        assert_eq!((answers(), opened()), (before.clone(), counted));
    }
}

#[test]
fn flows_stay_where_they_are_while_a_device_runs_older_programs() {
    let cluster = Cluster::new(Lab::builder(), &["--max-flows=4096"]);
    let (n1, near) = (cluster.n1(), &cluster.near);
    let held = near.tcp(cluster.remote.cluster_ip(V4));
    held.ask();

    // The link stays attached under another name, and no agent can get at it.
    let index = n1.exec(&format!("ip -o link show {}", near.device()));
    let pin = n1.pin_dir().join(format!("links/{}-ingress", index.split(':').next().unwrap()));
    let hidden = n1.pin_dir().join("hidden");
    n1.agent().kill();
    fs::rename(&pin, &hidden).unwrap();
    fs::create_dir(&pin).unwrap();
    n1.start_agent(&["--max-flows=8192"]);
    let warnings = n1.cli_json(&["status"])["warnings"].to_string();
    assert!(warnings.contains(&format!("while {} runs older programs", near.device())), "{warnings}");
    let newer = near.tcp(cluster.remote.cluster_ip(V6));
    [&held, &newer].iter().for_each(|client| assert_eq!(client.next_speaker(), "far"));

    fs::remove_dir(&pin).unwrap();
    fs::rename(&hidden, &pin).unwrap();
    wait_until("the flows to move", || tables(n1) == ["flows-8192-v2"]);
    [&held, &newer].iter().for_each(|client| assert_eq!(client.next_speaker(), "far"));
}
