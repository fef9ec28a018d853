//! The agent's connection to the API server: HTTP/2 with pings, as client-go has it.
//!
//! Pings tell a quiet cluster from a dead path, and cost the server no request. kube's own client speaks only HTTP/1.1,
//! where the one way to tell is to keep ending the watch.

use std::time::Duration;

use anyhow::Result;
use http::{Response, Version};
use hyper::body::Incoming;
use hyper_rustls::{FixedServerNameResolver, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::{self, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use kube::{
    Client, Config,
    client::{Body, ConfigExt},
};
use tower::{BoxError, ServiceBuilder};
use tower_http::decompression::DecompressionLayer;

/// How much of one answer may wait unread.
const STREAM_WINDOW: u32 = 512 << 10;
/// More than all of an agent's watches can fill, so that an unread one never holds up another.
const CONNECTION_WINDOW: u32 = 32 * STREAM_WINDOW;

/// Marks a response whose body fails by itself if the server goes silent.
#[derive(Clone, Copy)]
pub(super) struct Pinged;

/// A client that notices within `silence` that the server no longer answers.
pub(super) fn pinging_client(config: Config, silence: Duration) -> Result<Client> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(config.connect_timeout);
    let mut tls = HttpsConnectorBuilder::new().with_tls_config(config.rustls_client_config()?).https_or_http();
    if let Some(name) = &config.tls_server_name {
        tls = tls.with_server_name_resolver(FixedServerNameResolver::new(name.clone().try_into()?));
    }
    let http = legacy::Client::builder(TokioExecutor::new())
        .timer(TokioTimer::new())
        .pool_timer(TokioTimer::new())
        .http2_keep_alive_interval(silence / 2)
        .http2_keep_alive_timeout(silence / 2)
        .http2_keep_alive_while_idle(true)
        .http2_initial_stream_window_size(STREAM_WINDOW)
        .http2_initial_connection_window_size(CONNECTION_WINDOW)
        .build::<_, Body>(tls.enable_all_versions().wrap_connector(tcp));
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .layer(DecompressionLayer::new().gzip(!config.disable_compression))
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .map_response(|mut response: Response<Incoming>| {
            if response.version() == Version::HTTP_2 {
                response.extensions_mut().insert(Pinged);
            }
            response
        })
        .service(http);
    Ok(Client::new(service, config.default_namespace))
}
