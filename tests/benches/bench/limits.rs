//! What large work costs a bystander, how work grows with size, and how quickly too much is refused.

use std::{
    fs,
    os::unix::process::CommandExt,
    process::Command,
    thread,
    time::{Duration, Instant},
};

use lb_tests::{Bulk, Bystander, Lab, fairlead_bin, wait_until};
use nix::sys::resource::{Resource::RLIMIT_AS, setrlimit};
use serde_json::{Value, json};

use crate::{
    Options, cluster, files, progress,
    report::{Report, Target},
};

/// How long the bystander is watched once the work has arrived, for what the agent goes on doing by itself.
const AFTERMATH: Duration = Duration::from_secs(3);

pub fn run(options: &Options, report: &mut Report) {
    refusals(report);
    growth(report);
    stalls(options, report);
}

fn list(objects: Vec<Value>) -> String {
    json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string()
}

/// `fairlead plan`, with 1 GiB of address space.
fn refusals(report: &mut Report) {
    let file = tempfile::NamedTempFile::new().expect("make a file");
    let bulk =
        |ports, external_ips, endpoints| list(Bulk { ports, external_ips, endpoints, ..Bulk::SMALL }.objects("n2"));
    for (input, text) in [
        ("3,000 ports × 3,000 addresses", bulk(3000, 3000, 1)),
        ("1,000 ports × 2,000 endpoints", bulk(1000, 0, 2000)),
        ("a JSON array of 40 MB", format!("[{}0]", "0,".repeat(20_000_000))),
        ("a YAML array of 40 MB", format!("[{}a]", "a,".repeat(20_000_000))),
        ("two million empty documents", "---\n".repeat(2_000_000)),
    ] {
        fs::write(&file, text).expect("write a file");
        let refuse = |_| {
            let mut command = Command::new(fairlead_bin());
            command.args(["plan", "--strict", "--node-name=n1", "-f"]).arg(file.path());
            // SAFETY: the closure makes one system call and does not allocate.
            unsafe { command.pre_exec(|| Ok(setrlimit(RLIMIT_AS, 1 << 30, 1 << 30)?)) };
            let (started, output) = (Instant::now(), command.output().expect("run fairlead"));
            let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
            assert!(output.status.code() == Some(1) && said.contains("limit of"), "{input}: {}: {said}", output.status);
            started.elapsed().as_secs_f64()
        };
        report.add("", format!("Refusing {input}"), "s", &[(); 3].map(refuse)).target(Target::Under(1.0));
    }
}

fn growth(report: &mut Report) {
    let lab = Lab::builder().default_tables().without_agents().build();
    type Sized = fn(u32) -> Bulk;
    let dimensions: [(_, _, Sized); 3] = [
        (["1,000", "10,000"], "ports", |ports| Bulk { ports, endpoints: 10, ..Bulk::SMALL }),
        (["1,000", "10,000"], "addresses", |external_ips| Bulk { ports: 4, external_ips, ..Bulk::SMALL }),
        (["5,000", "50,000"], "endpoints", |size| Bulk { ports: 4, endpoints: 5 * size, ..Bulk::SMALL }),
    ];
    for (sizes, dimension, bulk) in dimensions {
        let folders = [1000, 10_000].map(|size| files::folder(&lab, bulk(size).objects("elsewhere").into_iter()));
        let names = [format!("{} {dimension}", sizes[0]), format!("One Service of {} {dimension}", sizes[1])];
        files::compare_starts(report, names, |size| files::start(lab.node(1), &folders[size], &[]));
    }
    let lab = Lab::builder().default_tables().nodes(2).without_agents().build();
    let _far_ends = [lab.node(1).plug_veths("few", 110), lab.node(2).plug_veths("many", 1100)];
    let names = ["110 veths", "1,100 veths"].map(String::from);
    files::compare_starts(report, names, |size| files::start(&lab.nodes()[size], lab.manifests(), &[]));
}

/// The objects come from a real API server, as fast as it takes them.
fn stalls(options: &Options, report: &mut Report) {
    let lab = &Lab::builder().default_tables().nodes(2).api_server().without_agents().build();
    let node = lab.node(1);
    node.start_agent(&[]);
    let mut bystander = Bystander::new(lab);
    let mut beside = |work: &str, act: &(dyn Fn() + Sync)| {
        progress(work);
        let waits = bystander.waits_during(|| {
            act();
            lab.sync();
            thread::sleep(AFTERMATH);
        });
        for (what, wait) in [("another Service's change", waits.change), ("a new pod's hooks", waits.hooks)] {
            let measure = format!("While {work}, the longest wait for {what}");
            report.add("", measure, "ms", &[wait.as_secs_f64() * 1e3]).target(Target::Under(250.0));
        }
    };
    beside("1,100 veths are made and deleted", &|| {
        let far_end = node.plug_veths("crowd", 1100);
        node.wait_attached("crowd1099");
        drop(far_end);
        wait_until("their hooks to go", || !node.status()["devices"].to_string().contains("crowd"));
    });
    let come_and_go = |bulk: Bulk| {
        let objects = bulk.objects("n2");
        objects.iter().for_each(|object| lab.put(object));
        lab.sync();
        thread::sleep(AFTERMATH);
        objects.iter().rev().for_each(|object| lab.remove(object));
    };
    for (work, bulk) in [
        ("10,000 ports in 100 slices", Bulk { ports: 10_000, endpoints: 10, ..Bulk::SMALL }),
        ("1,000 ports × 1,000 externalIPs", Bulk { ports: 1000, external_ips: 1000, ..Bulk::SMALL }),
        (
            "DSR, 100 ports × 200 pods",
            Bulk { ports: 100, external_ips: 1, endpoints: 200, forwarding: "dsr", ..Bulk::SMALL },
        ),
    ] {
        beside(&format!("a Service of {work} comes and goes"), &|| come_and_go(bulk));
    }
    // Half of them are past the limit on endpoints.
    let (services, endpoints, label) = options.pick((1000, 50, "1,000"), (10_000, 5, "10,000"));
    let crowd = |number| Bulk { number, ports: 20, endpoints, ..Bulk::SMALL };
    beside(&format!("{label} Services of 20 ports arrive, of which half fit"), &|| {
        for number in 0..services {
            lab.api().post(cluster::SERVICES, &crowd(number).service());
            lab.api().post(cluster::SLICES, &crowd(number).slices("n2")[0]);
        }
    });
    assert!(node.status()["refused"].as_u64() >= Some((services / 2).into()), "{}", node.status());
}
