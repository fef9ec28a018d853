//! The lab as a whole, and how to raise one.

use std::{
    collections::BTreeMap,
    fs,
    path::Path,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU16, AtomicU32, Ordering::Relaxed},
    },
};

use serde_json::{Value, json};

use crate::{
    ApiServer, EXTERNAL_IP_CIDR, Family, Host, Node, Offload, Router, SERVICE_CIDR, Sandbox, Store, VIP_CIDR, pod_cidr,
    tool,
};

/// Which hook meets outside traffic first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hook {
    /// `--xdp off`.
    Tc,
    /// `--xdp native`, on veths that are ready for it.
    Xdp,
}

impl Hook {
    pub const BOTH: [Self; 2] = [Self::Tc, Self::Xdp];
}

/// Describes a lab. Unless told otherwise it has one node with an agent that reads files and works in TC.
#[derive(Clone, Debug)]
#[must_use = "nothing is raised until `build`"]
pub struct Options {
    pub(crate) nodes: usize,
    pub(crate) hook: Hook,
    pub(crate) offload: Offload,
    pub(crate) mtu: u32,
    pub(crate) vxlan: bool,
    pub(crate) agent_flags: Vec<(String, String)>,
    pub(crate) small_tables: bool,
    api_server: bool,
    agents: bool,
}

impl Options {
    /// At most 99.
    pub fn nodes(self, nodes: usize) -> Self {
        Self { nodes, ..self }
    }

    pub fn hook(self, hook: Hook) -> Self {
        Self { hook, ..self }
    }

    pub fn offload(self, offload: Offload) -> Self {
        Self { offload, ..self }
    }

    /// Of every link.
    pub fn mtu(self, mtu: u32) -> Self {
        Self { mtu, ..self }
    }

    /// Pods on different nodes meet over VXLAN, as under flannel.
    pub fn vxlan(self) -> Self {
        Self { vxlan: true, ..self }
    }

    /// Objects go to a real API server, in place of files.
    pub fn api_server(self) -> Self {
        Self { api_server: true, ..self }
    }

    /// No agent runs until the test starts one.
    pub fn without_agents(self) -> Self {
        Self { agents: false, ..self }
    }

    /// Agents keep their default table sizes, as they always do in an optimised build such as the benchmarks'.
    pub fn default_tables(self) -> Self {
        Self { small_tables: false, ..self }
    }

    /// A flag for every agent: `agent_flag("--socket-lb", "all")`.
    pub fn agent_flag(mut self, flag: &str, value: impl ToString) -> Self {
        self.agent_flags.push((flag.into(), value.to_string()));
        self
    }

    /// Raises the lab. The router sends ClusterIPs, VIPs and externalIPs to `n1`.
    pub fn build(self) -> Lab {
        let (options, sandbox) = (Arc::new(self), Sandbox::new());
        let router = Router::new(&sandbox, options.clone());
        let client = router.outsider("client");
        let store = if options.api_server {
            Store::Api(Box::new(ApiServer::launch(router.outsider("control"), tool("kube-apiserver"))))
        } else {
            let dir = sandbox.dir().join("manifests");
            fs::create_dir(&dir).expect("create the manifests folder");
            Store::Files(dir)
        };
        let source = store.source();
        let nodes: Vec<_> =
            (1..=options.nodes).map(|n| Node::new(&router, n, options.clone(), source.clone())).collect();
        for prefixes in [SERVICE_CIDR, VIP_CIDR, EXTERNAL_IP_CIDR] {
            router.route(prefixes, &[&nodes[0]]);
        }
        if let Store::Api(api) = &store {
            api.wait_ready();
        }

        let lab = Lab(Arc::new(Inner {
            nodes,
            store,
            router,
            client,
            labels: Mutex::default(),
            services: AtomicU32::new(1),
            node_ports: AtomicU16::new(30001),
            syncing: Mutex::default(),
        }));
        lab.nodes().iter().for_each(|node| lab.label(node, "kubernetes.io/hostname", Some(node.name())));
        if options.agents {
            lab.start_agents();
        }
        lab
    }

    /// Sets offload on the veth from `hub`'s `device` to the `eth0` of `edge`, a pod or an outside host.
    pub(crate) fn set_edge_offload(&self, hub: &Host, device: &str, edge: &Host) {
        if self.offload != Offload::On {
            hub.offload_off(device);
        }
        if self.offload == Offload::Off {
            edge.offload_off("eth0");
        }
    }
}

/// A client, a router and some nodes. All of it is taken down when the last handle and Service are dropped.
///
/// Threads that are to see its pins or start its agents must be started after it; see [`Sandbox`].
#[derive(Clone)]
pub struct Lab(pub(crate) Arc<Inner>);

pub(crate) struct Inner {
    nodes: Vec<Node>,
    store: Store,
    router: Router,
    client: Host,
    labels: Mutex<BTreeMap<usize, BTreeMap<String, String>>>,
    services: AtomicU32,
    node_ports: AtomicU16,
    pub(crate) syncing: Mutex<()>,
}

impl Lab {
    pub fn builder() -> Options {
        Options {
            nodes: 1,
            hook: Hook::Tc,
            offload: Offload::OffAtLastHop,
            mtu: 1500,
            vxlan: false,
            agent_flags: Vec::new(),
            small_tables: cfg!(debug_assertions),
            api_server: false,
            agents: true,
        }
    }

    pub fn with_nodes(nodes: usize) -> Self {
        Self::builder().nodes(nodes).build()
    }

    /// The first host outside the cluster. [`Router::outsider`] makes more.
    pub fn client(&self) -> &Host {
        &self.0.client
    }

    pub fn router(&self) -> &Router {
        &self.0.router
    }

    /// `node(1)` is `n1`.
    pub fn node(&self, index: usize) -> &Node {
        &self.0.nodes[index - 1]
    }

    pub fn nodes(&self) -> &[Node] {
        &self.0.nodes
    }

    pub fn sandbox(&self) -> &Arc<Sandbox> {
        self.0.router.sandbox()
    }

    #[track_caller]
    pub fn api(&self) -> &ApiServer {
        match &self.0.store {
            Store::Api(api) => api,
            Store::Files(_) => panic!("this lab has no API server"),
        }
    }

    /// The folder that the agents read.
    #[track_caller]
    pub fn manifests(&self) -> &Path {
        match &self.0.store {
            Store::Files(dir) => dir,
            Store::Api(_) => panic!("this lab's agents read an API server"),
        }
    }

    /// Starts an agent on every node, and waits until all are ready.
    #[track_caller]
    pub fn start_agents(&self) {
        let agents: Vec<_> = self.nodes().iter().map(|node| node.spawn_agent(node.agent_command(&[]))).collect();
        agents.iter().for_each(|agent| agent.wait_ready());
    }

    /// Creates or updates any object, without waiting.
    #[track_caller]
    pub fn put(&self, object: &Value) {
        self.0.store.put(object);
    }

    /// Deletes an object, without waiting.
    #[track_caller]
    pub fn remove(&self, object: &Value) {
        self.0.store.remove(object);
    }

    /// Sets or removes a label of a Node, without waiting.
    pub fn label(&self, node: &Node, key: &str, value: Option<&str>) {
        let mut labels = self.0.labels.lock().unwrap();
        let own = labels.entry(node.index()).or_default();
        match value {
            Some(value) => own.insert(key.into(), value.into()),
            None => own.remove(key),
        };
        drop(labels);
        self.put(&self.node_object(node));
    }

    /// The Node as the lab writes it, for a test to change and [`Lab::put`].
    pub fn node_object(&self, node: &Node) -> Value {
        let pods = pod_cidr(node.index());
        let addresses = Family::BOTH.map(|family| json!({"type": "InternalIP", "address": node.ip(family)}));
        let labels = self.0.labels.lock().unwrap()[&node.index()].clone();
        json!({
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": {"name": node.name(), "labels": labels},
            "spec": {"podCIDR": pods.v4, "podCIDRs": [pods.v4, pods.v6]},
            "status": {"addresses": addresses, "conditions": [{"type": "Ready", "status": "True"}]},
        })
    }

    pub(crate) fn next_service_number(&self) -> u32 {
        self.0.services.fetch_add(1, Relaxed)
    }

    pub(crate) fn next_node_port(&self) -> u16 {
        self.0.node_ports.fetch_add(1, Relaxed)
    }
}
