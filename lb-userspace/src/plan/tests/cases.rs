//! kube-proxy's selection, case by case.

use super::*;
use crate::files::documents;

#[test]
fn every_selection_case_holds() {
    let mut cases = Vec::new();
    documents::parse(include_bytes!("../../../../tests/selection-cases.yaml"), |case| cases.push(case.value)).unwrap();
    assert_eq!(cases.len(), 40);
    for case in &cases {
        check(case, false);
        check(case, true);
    }
}

fn check(case: &Value, reversed: bool) {
    let own = case["node"].as_str().unwrap();
    let mut cluster = Cluster::with(Settings { node_name: own.into(), ..Settings::default() });
    let labels = case.get("zone").map(|zone| json!({"topology.kubernetes.io/zone": zone}));
    let policies = json!({
        "internalTrafficPolicy": case["internal"],
        "externalTrafficPolicy": case["external"],
        "healthCheckNodePort": 32000,
    });
    cluster.apply([node(own, labels.into()), web(json!({"spec": policies}))]);
    for (index, given) in case["endpoints"].as_array().unwrap().iter().enumerate() {
        let names = |list: &str| {
            given[list].as_array().map(|names| Vec::from_iter(names.iter().map(|name| json!({"name": name}))))
        };
        let fields = json!({
            "nodeName": given["node"],
            "conditions": {"ready": given["ready"], "serving": given["serving"], "terminating": given["terminating"]},
            "hints": {"forZones": names("forZones"), "forNodes": names("forNodes")},
        });
        let letter = given["id"].as_str().unwrap().parse().unwrap();
        let name = format!("web-{}", if reversed { 9 - index } else { index });
        cluster.apply([slice(&name, [merged(endpoint(letter, ""), fields)])]);
    }

    let want = ["clusterIP", "inside", "outside"].map(|side| match &case["want"][side] {
        Value::Array(letters) => letters.iter().filter_map(Value::as_str).collect(),
        action => action.as_str().unwrap().to_owned(),
    });
    assert_eq!(cluster.outcomes(), want, "{}", case["name"]);
    let local = cluster.plan("web").health_check.and_then(|check| check.local_v4);
    assert_eq!(json!(local), case["want"]["localEndpoints"], "{}", case["name"]);
}
