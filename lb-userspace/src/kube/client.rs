//! Reaching the API server: credentials, and the thread that its sockets are opened on.

use std::{path::Path, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use http::{HeaderValue, header::USER_AGENT};
use kube::{
    Client, Config,
    config::{KubeConfigOptions, Kubeconfig, KubeconfigError},
};
use tokio::runtime::{Builder, Handle, Runtime};

use super::{pace::SHORTEST_TIMEOUT, transport::pinging_client};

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
    let config = client_config(kubeconfig, api_server).await?;
    let cannot = cannot_use(&config);
    Client::try_from(config).context(cannot)
}

/// A client for an agent's long watches. Through a proxy it is kube's own, and watches are short.
pub(crate) fn agent_client(config: Config, watch_timeout: Duration) -> Result<Client> {
    let cannot = cannot_use(&config);
    match config.proxy_url {
        Some(_) => Client::try_from(config).context(cannot),
        None => pinging_client(config, watch_timeout.max(SHORTEST_TIMEOUT)).context(cannot),
    }
}

fn cannot_use(config: &Config) -> String {
    format!("cannot use the credentials for the API server at {}", config.cluster_url)
}

pub(crate) async fn client_config(kubeconfig: Option<&Path>, api_server: Option<&str>) -> Result<Config> {
    let url = api_server.map(parse_url).transpose()?;
    let mut config = match kubeconfig {
        Some(path) => from_file(Kubeconfig::read_from(path), url.as_ref())
            .await
            .with_context(|| format!("cannot use the kubeconfig {}; check --kubeconfig", path.display()))?,
        // With a URL given, the pod's KUBERNETES_SERVICE_HOST need not be set.
        None => match if url.is_some() { Config::incluster_dns() } else { Config::incluster() } {
            Ok(config) => config,
            Err(in_cluster) => match (from_file(Kubeconfig::read(), url.as_ref()).await, &url) {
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
    config.headers.push((USER_AGENT, HeaderValue::from_static(concat!("fairlead/", env!("CARGO_PKG_VERSION")))));
    // Callers back off themselves, and say so; hidden retries would only hide an outage.
    config.default_retry = false;
    Ok(config)
}

async fn from_file(
    file: Result<Kubeconfig, KubeconfigError>,
    url: Option<&http::Uri>,
) -> Result<Config, KubeconfigError> {
    let mut file = file?;
    // NO_PROXY must be matched against the address that is used.
    for cluster in file.clusters.iter_mut().filter_map(|named| named.cluster.as_mut()) {
        cluster.server = url.map(ToString::to_string).or(cluster.server.take());
    }
    Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await
}

fn parse_url(text: &str) -> Result<http::Uri> {
    let remedy = || format!("the API server's address {text:?} is not a URL; write it as https://HOST:PORT");
    let url: http::Uri =
        if text.contains("://") { text.parse() } else { format!("https://{text}").parse() }.with_context(remedy)?;
    ensure!(matches!(url.scheme_str(), Some("http" | "https")) && url.host().is_some_and(|h| !h.is_empty()), remedy());
    Ok(url)
}
