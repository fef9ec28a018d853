//! Reaching the API server: credentials, and the thread that its sockets are opened on.

use std::{path::Path, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use kube::{
    Client, Config,
    config::{KubeConfigOptions, Kubeconfig},
};
use tokio::runtime::{Builder, Handle, Runtime};

/// The socket hooks leave threads of this name alone, so the agent never depends on its own datapath.
pub const API_THREAD_NAME: &str = "fairlead-source";

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// A runtime whose threads are all named [`API_THREAD_NAME`]. Dropping it ends its tasks.
///
/// A request opens its socket on the thread that polls it, so an agent both makes and uses its clients here.
pub struct ApiThread {
    handle: Handle,
    runtime: Option<Runtime>,
}

impl ApiThread {
    /// Starts the thread, in the caller's network namespace.
    pub fn start() -> Result<Self> {
        let runtime = Builder::new_multi_thread()
            .worker_threads(1)
            .thread_name(API_THREAD_NAME)
            // This holds for one thread, and does nothing in a process without the privilege.
            .on_thread_start(|| _ = nix::unistd::setfsgid(crate::model::API_GROUP.into()))
            .enable_all()
            .build()
            .context("cannot start the thread that talks to the API server")?;
        Ok(Self { handle: runtime.handle().clone(), runtime: Some(runtime) })
    }

    pub fn handle(&self) -> &Handle {
        &self.handle
    }
}

impl Drop for ApiThread {
    fn drop(&mut self) {
        // A plain drop blocks, which tokio forbids inside another runtime.
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

/// Makes a client from `kubeconfig`, else the pod's service account, else `$KUBECONFIG` or `~/.kube/config`.
///
/// `api_server` replaces the URL found there. Nothing is sent yet, so this works with the server away.
pub async fn connect(kubeconfig: Option<&Path>, api_server: Option<&str>) -> Result<Client> {
    client_for(client_config(kubeconfig, api_server).await?)
}

pub(crate) fn client_for(config: Config) -> Result<Client> {
    let url = config.cluster_url.clone();
    Client::try_from(config).with_context(|| format!("cannot use the credentials for the API server at {url}"))
}

pub(crate) async fn client_config(kubeconfig: Option<&Path>, api_server: Option<&str>) -> Result<Config> {
    let url = api_server.map(parse_url).transpose()?;
    let options = KubeConfigOptions::default();
    let mut config = match kubeconfig {
        Some(path) => async { Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &options).await }
            .await
            .with_context(|| format!("cannot use the kubeconfig {}; check --kubeconfig", path.display()))?,
        // With a URL given, the pod's KUBERNETES_SERVICE_HOST need not be set.
        None => match if url.is_some() { Config::incluster_dns() } else { Config::incluster() } {
            Ok(config) => config,
            Err(in_cluster) => match (Config::from_kubeconfig(&options).await, &url) {
                (Ok(config), _) => config,
                (Err(_), Some(url)) => Config::new(url.clone()),
                (Err(local), None) => bail!(
                    "no API server is known: this is not a pod ({in_cluster}) and there is no kubeconfig ({local}); \
                     pass --kubeconfig FILE, or --manifests PATH to run without a cluster"
                ),
            },
        },
    };
    if let Some(url) = url {
        config.cluster_url = url;
    }
    config.connect_timeout = Some(CONNECT_TIMEOUT);
    // Callers back off themselves, and say so; hidden retries would only hide an outage.
    config.default_retry = false;
    Ok(config)
}

fn parse_url(text: &str) -> Result<http::Uri> {
    let remedy = || format!("the API server's address {text:?} is not a URL; write it as https://HOST:PORT");
    let url: http::Uri =
        if text.contains("://") { text.parse() } else { format!("https://{text}").parse() }.with_context(remedy)?;
    ensure!(matches!(url.scheme_str(), Some("http" | "https")) && url.host().is_some_and(|h| !h.is_empty()), remedy());
    Ok(url)
}
