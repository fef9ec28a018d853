//! One face for both origins of objects, and what they hand their objects to.

use anyhow::Result;
use futures::FutureExt;
use kube::Client;
use tracing::info;

use super::{Roster, cluster::Cluster, files::Files};
use crate::{
    config::Settings,
    kube::{Health, agent_client, client_config},
    model::Key,
    plan::{Kind, Object, Planner},
};

/// How many groups of changes that are already waiting [`Source::gather`] takes in.
const MAX_GATHER: usize = 64;

/// Takes a source's objects.
pub(crate) trait Sink {
    fn put(&mut self, key: &Key, object: Object);

    fn remove(&mut self, kind: Kind, key: &Key);

    /// What the objects so far need decides which further kinds are watched.
    fn planner(&self) -> &Planner;
}

pub(crate) struct Source(Origin);

enum Origin {
    Cluster(Box<Cluster>),
    Files(Box<Files>),
}

impl Source {
    /// With `resuming`, files count as listed only once every one of them parses.
    pub async fn start(
        settings: &Settings,
        resuming: bool,
        health: &Health,
        roster: Roster,
        sink: &mut impl Sink,
    ) -> Result<Self> {
        if !settings.manifests.is_empty() {
            return Ok(Self(Origin::Files(Files::start(settings.manifests.clone(), resuming, health, sink)?.into())));
        }
        let config = client_config(settings.kubeconfig.as_deref(), settings.api_server.as_deref()).await?;
        info!("reading Services from the API server at {}", config.cluster_url);
        let client = agent_client(config, settings.watch_timeout)?;
        Ok(Self(Origin::Cluster(Cluster::start(client, settings, health, roster).into())))
    }

    /// `None` for files.
    pub fn client(&self) -> Option<Client> {
        match &self.0 {
            Origin::Cluster(cluster) => Some(cluster.client().clone()),
            Origin::Files(_) => None,
        }
    }

    /// Whether every kind has been listed once.
    pub fn is_listed(&self) -> bool {
        match &self.0 {
            Origin::Cluster(cluster) => cluster.is_listed(),
            Origin::Files(files) => files.is_listed(),
        }
    }

    /// Waits for changes and hands them over. Cancel-safe.
    pub async fn advance(&mut self, sink: &mut impl Sink) {
        match &mut self.0 {
            Origin::Cluster(cluster) => cluster.advance(sink).await,
            Origin::Files(files) => files.advance(sink).await,
        }
    }

    /// Hands over the changes that have already arrived.
    pub fn gather(&mut self, sink: &mut impl Sink) {
        let Origin::Cluster(cluster) = &mut self.0 else { return };
        for _ in 0..MAX_GATHER {
            if cluster.advance(sink).now_or_never().is_none() {
                break;
            }
        }
    }

    /// Starts or ends watches, after the planner's settings have changed.
    pub fn follow_needs(&mut self, sink: &mut impl Sink) {
        if let Origin::Cluster(cluster) = &mut self.0 {
            cluster.follow_needs(sink);
        }
    }
}
