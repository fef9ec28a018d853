//! Whether time and memory grow in step with the number of Services.

use std::{
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use lb_tests::{Bulk, Lab, Node, eventually_within};
use serde_json::Value;

use crate::{
    Options, cluster, interleave, progress,
    report::{Report, Target},
};

/// What one start of an agent took.
pub struct Start {
    seconds: f64,
    peak_mib: f64,
}

pub fn folder(lab: &Lab, objects: impl Iterator<Item = Value>) -> PathBuf {
    let folder = lab.sandbox().unique_path("manifests");
    cluster::write_files(&folder, objects);
    folder
}

/// Runs an agent until it serves all that is in `folder`, and cleans up.
pub fn start(node: &Node, folder: &Path, flags: &[&str]) -> Start {
    let (source, started) = (format!("--manifests={}", folder.display()), Instant::now());
    let agent = node.spawn_agent(node.agent_command(&[&[&*source], flags].concat()));
    eventually_within(Duration::from_secs(600), "the agent", || {
        agent.assert_running();
        (agent.is_ready() && agent.metrics().contains("fairlead_refused_services 0"))
            .then_some(())
            .ok_or("it is not ready")
    });
    let start = Start { seconds: started.elapsed().as_secs_f64(), peak_mib: cluster::peak_memory(agent.pid()) };
    assert!(!agent.log().contains("WARN"), "the agent had trouble:\n{}", agent.log());
    agent.stop();
    assert!(node.cli(&["cleanup"]).status.success(), "cleanup failed");
    start
}

/// Adds rows for a size, number 0, and for ten times that, number 1.
pub fn compare_starts(report: &mut Report, [small, large]: [String; 2], start: impl Fn(usize) -> Start) {
    let mut memory = [Vec::new(), Vec::new()];
    let times = interleave(3, 2, |size| {
        let Start { seconds, peak_mib } = start(size);
        memory[size].push(peak_mib);
        seconds
    });
    for (name, unit, samples) in [("start", "s", &times[..]), ("peak memory", "MiB", &memory[..])] {
        let row = report.add("", format!("{large}, {name}"), unit, &samples[1]);
        row.beside(&small, &samples[0]).target(Target::RatioAtMost(12.0));
    }
}

pub fn run(options: &Options, report: &mut Report) {
    let sizes = options.pick([1000, 10_000], [10_000, 100_000]);
    let [small, large] = options.pick(["1,000", "10,000"], ["10,000", "100,000"]);
    progress(format!("writing {small} and {large} Services to files"));
    let lab = Lab::builder().default_tables().nodes(2).without_agents().build();
    let usual = |n| [cluster::service(n, "TCP"), cluster::usual_slice(n, "elsewhere")];
    let folders = sizes.map(|size| folder(&lab, (0..size).flat_map(usual)));
    let names = [format!("{small} Services"), format!("{large} Services × 10 from files")];
    compare_starts(report, names, |size| {
        start(lab.node(1), &folders[size], &["--max-services=100000", "--max-endpoints=1000000"])
    });

    let dsr = |number| Bulk { number, ports: 4, external_ips: 2, endpoints: 6, forwarding: "dsr", ..Bulk::SMALL };
    let nodes = lab.nodes().iter().map(|node| lab.node_object(node));
    let full = start(lab.node(1), &folder(&lab, (0..20_000).flat_map(|n| dsr(n).objects("n2")).chain(nodes)), &[]);
    report.add("", "20,000 DSR Services of 4 ports × 6 pods in the default tables, start", "s", &[full.seconds]);
}
