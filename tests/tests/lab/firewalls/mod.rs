//! The node's own rules, policies and routes: which of them object to the direct path, and that they then hold.

mod shapes;
mod survey;

use lb_tests::{CLUSTER_CIDR, Node};
use serde_json::Value;

/// One check of `fairlead doctor`.
#[derive(Debug)]
struct Finding {
    status: String,
    detail: String,
    remedy: String,
}

fn doctor(node: &Node, check: &str, flags: &[&str]) -> Finding {
    let output = node.cli(&[&["doctor", "-o", "json", &format!("--cluster-cidr={CLUSTER_CIDR}")], flags].concat());
    let report: Value = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("no report: {output:?}"));
    let found = report["checks"].as_array().unwrap().iter().find(|found| found["name"] == check).unwrap();
    let [status, detail, remedy] = ["status", "detail", "remedy"].map(|key| found[key].as_str().unwrap_or("").into());
    Finding { status, detail, remedy }
}

/// Removes every rule but those of the lab's CNI and of the Service proxies.
fn remove_firewalls(node: &Node) {
    let is_kept = |table: &&str| [" cni", " kube-proxy", " fairlead"].iter().any(|name| table.ends_with(name));
    let tables = node.exec("nft list tables");
    node.nft(
        &tables.lines().filter(|table| !is_kept(table)).map(|table| format!("delete {table}\n")).collect::<String>(),
    );
    for (program, names) in [("iptables", "ip_tables_names"), ("ip6tables", "ip6_tables_names")] {
        for table in node.read(&format!("/proc/thread-self/net/{names}")).lines() {
            let saved = node.exec(&format!("{program}-legacy-save -t {table}"));
            let built_in = saved.lines().filter_map(|line| line.strip_prefix(':')?.split_once(' '));
            let built_in = built_in.filter(|(_, policy)| !policy.starts_with('-'));
            let policies: String = built_in.map(|(chain, _)| format!(":{chain} ACCEPT [0:0]\n")).collect();
            node.exec_with_input(&format!("{program}-legacy-restore"), &format!("*{table}\n{policies}COMMIT\n"));
        }
    }
}
