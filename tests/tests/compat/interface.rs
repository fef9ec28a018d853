//! What scripts and dashboards rely on. Both binaries are asked the same, and today's may only have more to say.

use std::{collections::BTreeSet, process::Command};

use lb_tests::{Family::*, Protocol::*, *};
use serde_json::Value;

use crate::Version;

type Facts = BTreeSet<String>;

/// `samples` are some of the released facts, which show that `survey` reads what it should.
#[track_caller]
fn assert_nothing_has_gone(survey: fn(Version) -> Facts, samples: &[&str]) {
    let (released, today) = (survey(Version::Released), survey(Version::Today));
    for sample in samples {
        assert!(released.contains(*sample), "no {sample:?} in {released:#?}");
    }
    let gone = Vec::from_iter(released.difference(&today));
    assert!(gone.is_empty(), "the released binary has these, and today's does not: {gone:#?}");
}

fn output_of(version: Version, args: &[&str]) -> String {
    let output = Command::new(version.binary()).args(args).env_clear().env("COLUMNS", "10000").output().unwrap();
    assert!(output.status.success(), "{version:?} {args:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn every_command_and_flag_is_still_there() {
    let samples = [
        "config show: --node-name",
        "run: --xdp takes native",
        "flows: --from alias --client",
        "flows: --path takes hairpin",
        "status: -o",
        "status: --pin-dir env FAIRLEAD_PIN_DIR=",
        "probe: <PROBE> takes ready",
    ];
    assert_nothing_has_gone(|version| flags(version, &[]), &samples);
}

/// What the help of `command`, and of each command under it, offers.
fn flags(version: Version, command: &[&str]) -> Facts {
    let (help, mut facts) = (output_of(version, &[command, &["-h"]].concat()), Facts::new());
    let (mut section, mut flag, mut offers) = ("", "", Vec::new());
    for line in help.lines().filter(|line| !line.is_empty()) {
        let (head, _) = line.trim().split_once("  ").unwrap_or((line.trim(), ""));
        if !line.starts_with(' ') {
            section = line;
            continue;
        } else if section == "Commands:" {
            if head != "help" {
                facts.extend(flags(version, &[command, &[head]].concat()));
            }
            continue;
        } else if section == "Arguments:" && head.starts_with(['<', '[']) {
            flag = head;
            offers.push(flag.into());
        } else if head.starts_with('-') {
            for name in head.split([' ', ',', '[']).filter(|word| word.starts_with('-')) {
                flag = name;
                offers.push(flag.into());
            }
            // A choice is written in lower case: `<CIDR,...|primary>`.
            let choices = head.split(['<', '|', '>']).skip(1).filter(|word| word.starts_with(char::is_lowercase));
            offers.extend(choices.map(|choice| format!("{flag} takes {choice}")));
        }
        for (key, values) in line.split('[').filter_map(|note| note.split_once(']')?.0.split_once(": ")) {
            let verb = match key {
                "possible values" => "takes",
                "alias" | "aliases" => "alias",
                "env" | "default" => key,
                _ => continue,
            };
            offers.extend(values.split(", ").map(|value| format!("{flag} {verb} {value}")));
        }
    }
    facts.extend(offers.iter().map(|offer| format!("{}: {offer}", command.join(" "))));
    facts
}

#[test]
fn every_config_field_is_still_there_with_its_default() {
    let survey = |version| {
        let schema: Value = serde_json::from_str(&output_of(version, &["config", "schema"])).unwrap();
        let mut facts = Facts::new();
        for kind in schema["oneOf"].as_array().expect("a schema for each kind") {
            fields(kind, kind["properties"]["kind"]["const"].as_str().expect("a kind"), &mut facts);
        }
        facts
    };
    let samples = ["SharedConfiguration.tables.flows default 512000", "InstanceConfiguration.xdp enum \"native\""];
    assert_nothing_has_gone(survey, &samples);
}

fn fields(schema: &Value, path: &str, facts: &mut Facts) {
    for (key, value) in schema.as_object().into_iter().flatten() {
        let each = || value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice).iter();
        match key.as_str() {
            "properties" => {
                value.as_object().unwrap().iter().for_each(|(name, it)| fields(it, &format!("{path}.{name}"), facts))
            }
            "anyOf" | "oneOf" | "items" => each().for_each(|it| fields(it, path, facts)),
            "type" | "enum" | "const" => facts.extend(each().map(|it| format!("{path} {key} {it}"))),
            "default" => _ = facts.insert(format!("{path} {key} {value}")),
            _ => {}
        }
    }
}

#[test]
fn every_json_field_and_metric_is_still_there() {
    let samples = [
        "status.devices[].xdp is text",
        "status.tables[].name is flows",
        "doctor.checks[].name is kernel",
        "flows.flows[].backend is text",
        "explain.pickedBy is text",
        "drops --follow.reason is text",
        "# TYPE fairlead_drops counter",
        "fairlead_service_packets_total{service=\"default/web\",direction=\"reply\"}",
    ];
    assert_nothing_has_gone(reports, &samples);
}

/// The fields of each command's JSON, and the series of `/metrics`, on a node with a little of everything.
fn reports(version: Version) -> Facts {
    let lab = Lab::builder().nodes(2).hook(Hook::Xdp).without_agents().build();
    let (n1, client) = (lab.node(1), lab.client());
    let (near, far) = (n1.pod("near"), lab.node(2).pod("far"));
    let web = lab.service("web").tcp(80).udp(80).affinity(600).backends([&far]).apply();
    let direct = lab.service("direct").tcp(80).annotation("fairlead.dev/forwarding", "dsr").backends([&far]).apply();
    let guarded = lab.service("guarded").tcp(80).external_local().external_ip().source_ranges(&["192.0.2.0/24"]);
    let guarded = guarded.backends([near.endpoint(), far.endpoint().draining()]).apply();
    let shaky = lab.service("shaky").tcp(80).annotation("fairlead.dev/outlier-ejection", "true");
    let shaky = shaky.backends([near.endpoint(), far.endpoint().port(9)]).apply();
    let empty = lab.service("empty").tcp(80).annotation("fairlead.dev/forwarding", "sideways").apply();
    lab.nodes().iter().for_each(|node| node.use_binary(version.binary()));
    lab.start_agents();

    let open = [client.tcp(web.vip(V4)), client.tcp(direct.vip(V6)), near.udp(web.cluster_ip(V6)), n1.tcp(web.vip(V4))];
    open.iter().for_each(|flow| assert_eq!(flow.next_speaker(), "far"));
    wait_until("an ejection", || {
        client.probe(Tcp, shaky.vip(V4));
        n1.agent().metrics().contains("fairlead_ejected_backends{")
    });
    let mut follow = n1.fairlead();
    follow.args(["drops", "--follow", "--count=1", "-o=json", "--pin-dir"]).arg(n1.pin_dir());
    let follower = n1.spawn("drops", follow);
    wait_until("a sampled drop", || client.probe(Tcp, empty.vip(V4)) == Outcome::Refused && !follower.is_running());

    let mut facts = Facts::new();
    let sample = follower.log().lines().find_map(|line| serde_json::from_str(line).ok()).expect("a drop as JSON");
    shape(&sample, "drops --follow", &mut facts);
    let explain =
        |from: &dyn ToString, to: std::net::SocketAddr| format!("explain --from {} --to {to}", from.to_string());
    let settings = format!("--node-name n1 --cluster-cidr {CLUSTER_CIDR} --cgroup-root {}", n1.cgroup_root().display());
    for line in [
        "status --pods".into(),
        "services".into(),
        "flows".into(),
        "drops".into(),
        explain(&open[0].local_addr(), web.vip(V4)),
        explain(&client.ip(V6), direct.vip(V6)),
        explain(&client.ip(V4), guarded.vip(V4)),
        explain(&near.ip(V4), shaky.cluster_ip(V4)),
        explain(&n1.ip(V4), web.cluster_ip(V4)),
        format!("doctor {settings}"),
        format!("config show {settings}"),
        format!("plan {settings} -f {}", lab.manifests().display()),
    ] {
        let words = Vec::from_iter(line.split(' ').chain(["-o", "json"]));
        let output = n1.cli(&words);
        let json = serde_json::from_slice(&output.stdout);
        let json = json.unwrap_or_else(|_| panic!("{version:?} {line}: {}", String::from_utf8_lossy(&output.stderr)));
        shape(&json, words[0], &mut facts);
    }

    for path in ["/healthz", "/livez"] {
        shape(&n1.get(HEALTH, path).json(), path, &mut facts);
    }
    shape(&client.get(guarded.health_port(n1, V4), "/").json(), "healthCheckNodePort", &mut facts);
    for line in n1.agent().metrics().lines().filter(|line| !line.starts_with("# HELP")) {
        let series = if line.starts_with('#') { line } else { line.rsplit_once(' ').expect("a value").0 };
        facts.insert(series.split("version=").next().unwrap().into());
    }
    facts
}

/// Each field with the kind of its value. The names of a list's entries count too, since scripts select by them.
fn shape(value: &Value, path: &str, facts: &mut Facts) {
    facts.insert(path.into());
    let kind = match value {
        Value::Null => return,
        Value::Object(fields) => return fields.iter().for_each(|(key, it)| shape(it, &format!("{path}.{key}"), facts)),
        Value::Array(items) => return items.iter().for_each(|item| shape(item, &format!("{path}[]"), facts)),
        Value::String(name) if path.ends_with("[].name") => name,
        Value::String(_) => "text",
        Value::Number(_) => "a number",
        Value::Bool(_) => "true or false",
    };
    facts.insert(format!("{path} is {kind}"));
}
