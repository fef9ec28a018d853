//! `fairlead controller`.

use std::{
    convert::Infallible,
    io,
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
    process::ExitCode,
    time::Duration,
};

use anyhow::{Context, Result};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
    time::{sleep, timeout},
};

use crate::{
    config::Settings,
    controller::{self, Classes, Options},
    kube::connect,
    logging::LogArgs,
    plan::parse_duration,
};

#[derive(clap::Args)]
pub struct Args {
    /// Serve the Services of this loadBalancerClass. Repeatable.
    #[arg(long, env = "FAIRLEAD_LOAD_BALANCER_CLASS", value_name = "CLASS", value_delimiter = ',')]
    #[arg(default_value = "fairlead.dev/lb")]
    load_balancer_class: Vec<String>,
    /// Also serve the LoadBalancer Services that have no class.
    #[arg(long, env = "FAIRLEAD_DEFAULT_LOAD_BALANCER", value_name = "BOOL", action = clap::ArgAction::Set)]
    #[arg(num_args = 0..=1, require_equals = true, default_value_t = false, default_missing_value = "true")]
    default_load_balancer: bool,
    /// The agents' --service-proxy-name. A route's backend that they do not serve is reported as not found.
    #[arg(long, env = "FAIRLEAD_SERVICE_PROXY_NAME", value_name = "NAME")]
    service_proxy_name: Option<String>,
    /// Credentials, in place of the pod's. The Lease and the membership Secret are kept in their namespace.
    #[arg(long, env = "FAIRLEAD_KUBECONFIG", value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The API server's URL, in place of the one in the kubeconfig or the pod's environment.
    #[arg(long, env = "FAIRLEAD_API_SERVER", value_name = "URL")]
    api_server: Option<String>,
    /// How long a standby waits for a silent leader.
    #[arg(long, env = "FAIRLEAD_LEASE_DURATION", value_name = "DURATION", default_value = "15s")]
    #[arg(value_parser = lease_duration)]
    lease_duration: Duration,
    /// Answer /livez, /healthz and /readyz here.
    #[arg(long, env = "FAIRLEAD_HEALTHZ_BIND_ADDRESS", value_name = "ADDRESS:PORT")]
    healthz_bind_address: Option<SocketAddr>,
    #[command(flatten)]
    log: LogArgs,
}

fn lease_duration(text: &str) -> Result<Duration, &'static str> {
    let allowed = Duration::from_secs(1)..=Duration::from_secs(3600);
    parse_duration(text).filter(|duration| allowed.contains(duration)).ok_or("write a duration from 1s to 1h, like 15s")
}

impl Args {
    pub fn run(self) -> Result<ExitCode> {
        self.log.init();
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(self.serve())?;
        Ok(ExitCode::SUCCESS)
    }

    async fn serve(self) -> Result<()> {
        let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let client = connect(self.kubeconfig.as_deref(), self.api_server.as_deref()).await?;
        if let Some(address) = self.healthz_bind_address {
            let listener = listen(address).await;
            let remedy = || format!("cannot listen on {address}; change --healthz-bind-address");
            tokio::spawn(answer_probes(listener.with_context(remedy)?));
        }
        let host = nix::unistd::gethostname().unwrap_or_default();
        let options = Options {
            classes: Classes { named: self.load_balancer_class, default: self.default_load_balancer },
            service_proxy_name: self.service_proxy_name.filter(|name| !name.is_empty()),
            identity: format!("{}_{:08x}", host.display(), rand::random::<u32>()),
            lease_duration: self.lease_duration,
            watch_timeout: Settings::default().watch_timeout,
        };
        let stop = async {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
        };
        controller::run(client, options, stop).await;
        Ok(())
    }
}

/// On a kernel without IPv6, `[::]` stands for `0.0.0.0`.
async fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    match TcpListener::bind(address).await {
        Err(error) if error.raw_os_error() == Some(libc::EAFNOSUPPORT) && address.ip().is_unspecified() => {
            TcpListener::bind((Ipv4Addr::UNSPECIFIED, address.port())).await
        }
        outcome => outcome,
    }
}

/// The controller has one thread, so an answer shows that it is not stuck. A standby is as healthy as the leader.
async fn answer_probes(listener: TcpListener) {
    let answer = service_fn(|request: http::Request<_>| async move {
        let known = matches!(request.uri().path(), "/livez" | "/healthz" | "/readyz");
        let mut response = http::Response::new(String::from(if known { "ok\n" } else { "not found; try /livez\n" }));
        *response.status_mut() = if known { http::StatusCode::OK } else { http::StatusCode::NOT_FOUND };
        Ok::<_, Infallible>(response)
    });
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        let connection = http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(stream), answer);
        tokio::spawn(timeout(Duration::from_secs(5), connection));
    }
}
