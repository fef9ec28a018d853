//! One load of the programs, and the plan in its tables.

use std::{path::PathBuf, sync::Arc, thread};

use anyhow::{Context, Result};
use rustc_hash::FxHashMap;
use tokio::sync::oneshot;
use tracing::warn;

use super::feed::Feed;
use super::{migration::Migrating, node::Survey};
use crate::{
    config::{Settings, SocketLb},
    dataplane::{
        Datapath, Dirs, HostFacts,
        pins::{Generation, PinDir, mounts::Cgroup},
    },
    host::connections,
    plan::{Owner, ServicePlan},
};

pub(super) struct Loaded {
    pub datapath: Datapath,
    pub generation: Generation,
    /// The generation that was serving when this one was loaded.
    pub replaces: Option<PathBuf>,
    /// Where its socket hooks go. `None` under `socketLB: off`.
    pub cgroup: Option<Cgroup>,
    pub migrating: Migrating,
    settings: Arc<Settings>,
    host: Option<HostFacts>,
}

impl Loaded {
    fn load(pins: &PinDir, settings: Arc<Settings>) -> Result<Self> {
        let wants_cgroup = settings.socket_lb != SocketLb::Off;
        let cgroup = wants_cgroup.then(|| Cgroup::open(settings.cgroup_root.as_deref())).transpose()?;
        let cannot = || format!("cannot make a generation in {}", pins.path().display());
        let generations = pins.lock_generations().with_context(cannot)?;
        let generation = pins.new_generation(&generations).with_context(cannot)?;
        let replaces = pins.current();
        let dirs = Dirs { state: &pins.state(), generation: generation.path(), serving: replaces.as_deref() };
        let datapath = Datapath::load(&settings, dirs)?;
        Ok(Self { datapath, generation, replaces, cgroup, migrating: Migrating::NotBegun, settings, host: None })
    }

    /// Whether loading under `settings` would give the same programs and tables.
    pub fn suits(&self, settings: &Settings) -> bool {
        // The settings named here take effect without a load. Any other, a new one included, causes one.
        let at_load = |settings: &Settings| {
            let blank = Settings::default();
            Settings {
                node_ips: blank.node_ips,
                watch_timeout: blank.watch_timeout,
                sync_period: blank.sync_period,
                service_proxy_name: blank.service_proxy_name,
                topology_keys: blank.topology_keys,
                devices: blank.devices,
                xdp: blank.xdp,
                netfilter: blank.netfilter,
                masquerade_all: blank.masquerade_all,
                external_ips: blank.external_ips,
                node_port_addresses: blank.node_port_addresses,
                node_port_keywords: blank.node_port_keywords,
                snat_ports: blank.snat_ports,
                conntrack: blank.conntrack,
                healthz_bind_address: blank.healthz_bind_address,
                metrics_bind_address: blank.metrics_bind_address,
                linger: blank.linger,
                log_level: blank.log_level,
                log_format: blank.log_format,
                ..settings.clone()
            }
        };
        at_load(&self.settings) == at_load(settings)
    }

    pub fn set_host(&mut self, Survey { facts, routing, .. }: &Survey) {
        if let Err(error) = self.datapath.set_routing(routing) {
            warn!("SNAT may use an address of another subnet: {error:#}");
        }
        if self.host.as_ref() != Some(facts) {
            self.datapath.set_host(facts);
            self.host = Some(facts.clone());
        }
    }

    /// Tells the datapath of the connections that conntrack has on SNAT's ports, if those ports are new to it.
    pub fn guard_older_connections(&mut self) -> Result<()> {
        let Some(host) = self.host.as_ref().filter(|_| self.datapath.lacks_older_connections()) else { return Ok(()) };
        let older = connections::open_from(|source| host.may_translate_to(source));
        self.datapath.add_older_connections(&older.context("cannot list conntrack's entries")?)
    }

    /// A refusal becomes an Event on its owner.
    pub fn apply(&mut self, owner: &Owner, plan: Option<Arc<ServicePlan>>, feed: &Feed) {
        if let Err(refusal) = self.datapath.apply(owner, plan) {
            feed.report(owner, refusal.into());
        }
    }

    pub fn commit(&mut self) {
        self.datapath.commit();
    }

    /// Applies the whole plan.
    pub fn fill(&mut self, plans: &FxHashMap<Owner, Arc<ServicePlan>>, feed: &Feed) {
        for (owner, plan) in plans {
            self.apply(owner, Some(plan.clone()), feed);
        }
        self.commit();
    }
}

/// A load on a thread of its own: the verifier takes a while, and the serving generation must stay current meanwhile.
pub(super) struct Loading {
    outcome: oneshot::Receiver<Result<Loaded>>,
    settings: Arc<Settings>,
}

impl Loading {
    pub fn start(pins: &PinDir, settings: &Arc<Settings>) -> Result<Self> {
        let (pins, own) = (pins.clone(), settings.clone());
        let (done, outcome) = oneshot::channel();
        let load = move || drop(done.send(Loaded::load(&pins, own)));
        thread::Builder::new().name("fairlead-load".into()).spawn(load).context("cannot start a thread")?;
        Ok(Self { outcome, settings: settings.clone() })
    }

    /// Empties `slot` when its load ends, and never returns if it is empty. Cancel-safe.
    pub async fn finished(slot: &mut Option<Self>) -> (Arc<Settings>, Result<Loaded>) {
        let Some(Self { outcome, settings }) = slot else { return std::future::pending().await };
        let finished = (settings.clone(), outcome.await.context("loading the programs failed").flatten());
        *slot = None;
        finished
    }
}
