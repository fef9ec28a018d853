//! Gateway API against a real API server, and what its tests share.

mod conformance;
mod crds;
mod lifecycle;
mod schemas;
mod status;

use std::{
    collections::BTreeSet,
    fs,
    io::ErrorKind,
    net::{IpAddr, SocketAddr},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, ensure};
use lb_tests::*;
use serde_json::{Value, json};

const VERSION: &str = "gateway.networking.k8s.io/v1";
const CONTROLLER: &str = "fairlead.dev/gateway";
const REFUSED: &str = "refused";

/// A lab whose controller and agents have the permissions of `install.yaml`, and no more.
struct Cluster {
    lab: Lab,
    controller: Process,
}

impl Cluster {
    /// With the definitions, the class `fairlead` and a pool, but no agents.
    fn new(nodes: usize) -> Self {
        let cluster = Self::raise(nodes, crds::install);
        cluster.add_class();
        cluster
    }

    fn raise(nodes: usize, prepare: impl FnOnce(&Api)) -> Self {
        let lab = Lab::builder().nodes(nodes).api_server().without_agents().build();
        lab.api().apply_yaml(&read_manifest("install.yaml"));
        lab.api().apply_yaml(&read_manifest("crds/addresspools.yaml"));
        lab.put(&json!({
            "apiVersion": "fairlead.dev/v1alpha1", "kind": "AddressPool", "metadata": {"name": "routed"},
            "spec": {"addresses": ["203.0.113.128/26", "2001:db8:f::1000/120"], "announce": "None"},
        }));
        prepare(lab.api());
        Self { controller: start_controller(&lab), lab }
    }

    fn add_class(&self) -> Handle<'_> {
        self.put("GatewayClass", "", "fairlead", &format!("controllerName: {CONTROLLER}"))
    }

    fn agent_flag(&self) -> String {
        format!("--kubeconfig={}", kubeconfig(&self.lab, "fairlead").display())
    }

    fn start_agents(&self) {
        for node in self.lab.nodes() {
            node.start_agent(&[&self.agent_flag(), "--watch-timeout=3s"]);
        }
    }

    /// `spec` is the inside of a YAML flow mapping.
    #[track_caller]
    fn put(&self, kind: &str, namespace: &str, name: &str, spec: &str) -> Handle<'_> {
        let object = object(kind, namespace, name, spec);
        self.lab.put(&object);
        Handle { api: self.lab.api(), path: path_of(&object) }
    }

    /// The Gateway `edge`.
    #[track_caller]
    fn gateway(&self, namespace: &str, spec: &str) -> Handle<'_> {
        self.put("Gateway", namespace, "edge", &format!("gatewayClassName: fairlead, {spec}"))
    }

    /// A route to the Gateway `edge`. `parent` holds more fields of its `parentRefs` entry.
    #[track_caller]
    fn route(&self, protocol: Protocol, namespace: &str, name: &str, parent: &str, backends: &str) -> Handle<'_> {
        let spec = format!("parentRefs: [{{name: edge, {parent}}}], rules: [{{backendRefs: [{backends}]}}]");
        self.put(&format!("{protocol}Route"), namespace, name, &spec)
    }

    /// A ClusterIP Service with port 80 over TCP and UDP.
    fn service(&self, namespace: &str, name: &str, pods: &[&Pod]) -> Service {
        let service = self.lab.service(name).namespace(namespace).cluster_ip_only().tcp(80).udp(80);
        service.backends(pods.iter().copied()).submit()
    }

    /// Waits until new connections from outside meet exactly these backends, or [`REFUSED`].
    #[track_caller]
    fn expect(&self, protocol: Protocol, to: impl Into<SocketAddr>, wanted: &[&str]) {
        expect(self.lab.client(), protocol, to.into(), wanted);
    }
}

fn read_manifest(name: &str) -> String {
    fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("../manifests").join(name)).unwrap()
}

fn kubeconfig(lab: &Lab, account: &str) -> PathBuf {
    let api = lab.api();
    let file = api.kubeconfig_for(api.address(), &api.token("fairlead-system", account));
    let mut config = documents(&fs::read_to_string(&file).unwrap()).remove(0);
    config["contexts"][0]["context"]["namespace"] = json!("fairlead-system");
    fs::write(&file, config.to_string()).unwrap();
    file
}

fn start_controller(lab: &Lab) -> Process {
    let host = lab.api().host();
    let mut command = host.fairlead();
    command.arg("controller").arg("--kubeconfig").arg(kubeconfig(lab, "fairlead-controller"));
    host.spawn("controller", command)
}

/// An object of Gateway API. `spec` is the inside of a YAML flow mapping.
pub fn object(kind: &str, namespace: &str, name: &str, spec: &str) -> Value {
    let spec = documents(&format!("{{{spec}}}")).remove(0);
    let mut object = json!({"apiVersion": VERSION, "kind": kind, "metadata": {"name": name}, "spec": spec});
    if !namespace.is_empty() {
        object["metadata"]["namespace"] = json!(namespace);
    }
    object
}

/// `listeners`, named `l` and their port.
fn listeners(protocol: Protocol, ports: &[u16]) -> String {
    let each: Vec<_> =
        ports.iter().map(|port| format!("{{name: l{port}, port: {port}, protocol: {protocol}}}")).collect();
    format!("listeners: [{}]", each.join(", "))
}

/// The backend that answers a new connection, or [`REFUSED`].
pub fn answer(from: &Host, protocol: Protocol, to: SocketAddr, timeout: Duration) -> std::io::Result<String> {
    match from.dial(to).timeout(timeout).try_open(protocol).and_then(|client| client.try_ask()) {
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => Ok(REFUSED.into()),
        result => result.map(|answer| answer.name),
    }
}

/// Waits until 40 new connections in a row meet exactly these backends, or [`REFUSED`].
#[track_caller]
pub fn expect(from: &Host, protocol: Protocol, to: SocketAddr, wanted: &[&str]) {
    eventually(&format!("{protocol} to {to} to meet {wanted:?}"), || {
        let ask = |_| answer(from, protocol, to, Duration::from_millis(500));
        let met: BTreeSet<_> = from.run(|| (0..40).map(ask).collect::<Result<_, _>>())?;
        ensure!(met == wanted.iter().map(|name| name.to_string()).collect(), "it meets {met:?}");
        Ok(())
    });
}

/// An object on the API server.
struct Handle<'a> {
    api: &'a Api,
    path: String,
}

impl Handle<'_> {
    fn get(&self) -> Value {
        self.api.get(&self.path)
    }

    fn delete(&self) {
        self.api.delete(&self.path);
    }

    /// Waits until the part of the status that `find` picks has these conditions for the current generation. Each is
    /// written as in `Accepted=False/Invalid`. Returns that part.
    #[track_caller]
    fn wait_at(&self, find: impl Fn(&Value) -> Option<&Value>, wanted: &[&str]) -> Value {
        eventually(&format!("{} to show {wanted:?}", self.path), || {
            let object = self.get();
            let part = find(&object["status"]).with_context(|| format!("its status is {}", object["status"]))?;
            let conditions = part["conditions"].as_array().into_iter().flatten();
            let current =
                conditions.filter(|condition| condition["observedGeneration"] == object["metadata"]["generation"]);
            let brief = |c: &Value| format!("{}={}/{}", c["type"], c["status"], c["reason"]).replace('"', "");
            let shown: Vec<_> = current.map(brief).collect();
            ensure!(wanted.iter().all(|wanted| shown.iter().any(|shown| shown == wanted)), "it shows {part}");
            Ok(part.clone())
        })
    }

    #[track_caller]
    fn wait(&self, wanted: &[&str]) -> Value {
        self.wait_at(|status| Some(status), wanted)
    }

    /// For a route: Fairlead's entry.
    #[track_caller]
    fn wait_parent(&self, wanted: &[&str]) -> Value {
        self.wait_at(|status| status["parents"].as_array()?.iter().find(|p| p["controllerName"] == CONTROLLER), wanted)
    }

    /// For a Gateway: a listener, once it has this many routes.
    #[track_caller]
    fn wait_listener(&self, name: &str, routes: usize, wanted: &[&str]) -> Value {
        let is_it = |listener: &&Value| listener["name"] == name && listener["attachedRoutes"] == routes;
        self.wait_at(|status| status["listeners"].as_array()?.iter().find(is_it), wanted)
    }

    /// For a Gateway: its addresses, once it is programmed.
    #[track_caller]
    fn addresses(&self) -> Vec<IpAddr> {
        let status = self.wait(&[PROGRAMMED]);
        let parse = |address: &Value| {
            assert_eq!(address["type"], "IPAddress");
            address["value"].as_str().unwrap().parse().unwrap()
        };
        status["addresses"].as_array().unwrap().iter().map(parse).collect()
    }

    #[track_caller]
    fn address(&self) -> IpAddr {
        let [address] = self.addresses()[..] else { panic!("{} has not one address", self.path) };
        address
    }
}

const ACCEPTED: &str = "Accepted=True/Accepted";
const PROGRAMMED: &str = "Programmed=True/Programmed";
const RESOLVED: &str = "ResolvedRefs=True/ResolvedRefs";
