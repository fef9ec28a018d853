//! What agents cost a real API server, by its own counters.

use std::{
    io::{BufRead, BufReader},
    net::{SocketAddr, TcpListener},
    path::PathBuf,
    time::Duration,
};

use lb_tests::{Family::V4, *};
use lb_userspace::config::Settings;
use serde_json::json;

use super::{
    relay::Relay,
    watches::{Follower, service, slice},
};

fn follow(api: &ApiServer, kubeconfig: PathBuf, seconds: u64) -> Follower {
    let (kubeconfig, watch_timeout) = (Some(kubeconfig), Duration::from_secs(seconds));
    Follower::with(api, Settings { node_name: "n1".into(), kubeconfig, watch_timeout, ..Settings::default() })
}

/// The sum of a metric over the series that have every one of `labels`.
fn metric(api: &ApiServer, name: &str, labels: &[&str]) -> u64 {
    let metrics = api.get("/metrics");
    let series = metrics.as_str().unwrap().lines().filter(|line| line.starts_with(&format!("{name}{{")));
    let wanted = series.filter(|line| labels.iter().all(|label| line.contains(label)));
    wanted.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap() as u64).sum()
}

#[test]
fn agents_ask_little_of_the_api_server() {
    ask_little_of(&ApiServer::standalone());
}

#[test]
fn agents_ask_little_of_kubernetes_1_30() {
    ask_little_of(&ApiServer::oldest());
}

fn ask_little_of(api: &ApiServer) {
    api.apply(&service("web", json!({})));
    an_idle_agent_makes_no_request_and_still_notices_a_dead_path(api);
    two_hundred_agents_converge_after_a_restart(api);
}

fn an_idle_agent_makes_no_request_and_still_notices_a_dead_path(api: &ApiServer) {
    let open = |resource: &str| metric(api, "apiserver_longrunning_requests", &[&format!("resource=\"{resource}\"")]);
    let watched = ["services", "endpointslices", "nodes", "customresourcedefinitions"];
    let before = watched.map(open);
    let relay = Relay::start(api);
    let follower = follow(api, relay.kubeconfig.clone(), 4);
    wait_until("a watch on each", || watched.map(open) == before.map(|count| count + 1));

    // The server counts a watch when it ends. Its own controllers list Services, so only watches of those count.
    let requests = || {
        let count = |labels: &[&str]| metric(api, "apiserver_request_total", labels);
        ["endpointslices", "nodes", "customresourcedefinitions"]
            .map(|resource| count(&[&format!("resource=\"{resource}\""), "verb=\"LIST\""]))
            .into_iter()
            .chain(watched.map(|resource| count(&[&format!("resource=\"{resource}\""), "verb=\"WATCH\""])))
            .collect::<Vec<_>>()
    };
    let (made, exchanges, health) = (requests(), relay.exchanges(), follower.feed.health());
    // A ping and its answer come every half of the watch timeout.
    wait_until("five pings", || relay.exchanges() >= exchanges + 10);
    assert_eq!(requests(), made);
    assert_eq!((health.staleness(), health.counts().failures), (Duration::ZERO, 0));

    relay.refuse();
    relay.stall();
    wait_until("the silence to be noticed", || health.problem().is_some());
    assert!(health.staleness() > Duration::ZERO);
}

fn two_hundred_agents_converge_after_a_restart(api: &ApiServer) {
    api.apply(&slice("web", "web", &[1]));
    let relay = Relay::start(api);
    let mut followers: Vec<_> = (0..200).map(|_| follow(api, relay.kubeconfig.clone(), 10)).collect();
    relay.cut();
    api.apply(&slice("web", "web", &[2]));
    api.forget_history();
    let slices = "resource=\"endpointslices\"";
    let from_etcd = || metric(api, "apiserver_storage_list_total", &["endpointslices"]);
    let served = || metric(api, "apiserver_request_total", &[slices, "verb=\"LIST\"", "code=\"200\""]);
    let before = (from_etcd(), served());
    relay.mend();
    for follower in &mut followers {
        follower.until("the missed change", |follower| follower.backends("web") == ["10.244.0.2"]);
    }
    wait_until("one listing for each agent", || served() - before.1 == 200);
    assert!(before.0 > 0, "the server filled its cache from etcd, and counted that");
    assert_eq!(from_etcd(), before.0);
}

/// The head of the first request that comes to `listener`, in lower case.
fn first_request(listener: &TcpListener) -> String {
    listener.set_nonblocking(true).unwrap();
    let (stream, _) = eventually("a connection", || listener.accept());
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    let lines = BufReader::new(stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty());
    lines.collect::<Vec<_>>().join("\n").to_lowercase()
}

#[test]
fn requests_name_fairlead_ask_for_gzip_and_obey_the_proxy_variables() {
    let lab = Lab::builder().without_agents().build();
    let n1 = lab.node(1);
    let folder = tempfile::tempdir().unwrap();
    for no_proxy in ["example.com", "127.0.0.0/8"] {
        let [server, proxy] = [(); 2].map(|()| n1.run(|| TcpListener::bind("127.0.0.1:0")).unwrap());
        let [server_at, proxy_at] = [&server, &proxy].map(|listener| listener.local_addr().unwrap());
        // The flag replaces the kubeconfig's address, which NO_PROXY does not cover.
        let (path, unused) = (folder.path().join("kubeconfig"), SocketAddr::new(n1.ip(V4), 1));
        let kubeconfig = json!({
            "clusters": [{"name": "c", "cluster": {"server": format!("http://{unused}")}}],
            "contexts": [{"name": "c", "context": {"cluster": "c"}}],
            "current-context": "c",
        });
        std::fs::write(&path, kubeconfig.to_string()).unwrap();
        let flags = [format!("--kubeconfig={}", path.display()), format!("--api-server=http://{server_at}")];
        let mut command = n1.agent_command(&[&flags[0], &flags[1]]);
        command.env("HTTPS_PROXY", format!("http://{proxy_at}")).env("NO_PROXY", no_proxy);
        let _agent = n1.spawn_agent(command);
        if no_proxy == "example.com" {
            assert!(first_request(&proxy).starts_with(&format!("connect {server_at} ")));
        } else {
            let head = first_request(&server);
            assert!(head.contains("user-agent: fairlead/") && head.contains("accept-encoding: gzip"), "{head}");
        }
    }
}
