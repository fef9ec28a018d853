//! Listening sockets that two agents can share during an upgrade.
//!
//! Every socket joins a `SO_REUSEPORT` group, whose members the kernel numbers from the oldest. A one-instruction
//! program on the group names the member that gets new connections; if there is no such member, any gets them. A
//! starting agent names member 0, the agent before it, and once ready names member 1, itself. So the old agent's queue
//! is empty when it closes, and a new agent whose elder dies is member 0 and answers at once.

use std::{
    collections::{HashMap, HashSet},
    io,
    net::{Ipv4Addr, SocketAddr},
    os::{fd::AsRawFd, unix::fs::FileTypeExt},
    path::Path,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use nix::sys::resource::{Resource::RLIMIT_NOFILE, getrlimit};
use socket2::{Domain, Socket, Type};
use tokio::{
    net::{TcpListener, UnixListener},
    sync::mpsc::UnboundedReceiver,
    task::{JoinHandle, JoinSet},
    time::{sleep, timeout},
};
use tracing::{info, warn};

use super::{Refresh, Shared, Site, clients::Clients};
use crate::plan::Notice;

const RETRY: Duration = Duration::from_millis(500);
/// Time for handshakes that began on a socket to finish before it closes.
const DRAIN: Duration = Duration::from_millis(250);

#[derive(Clone, Copy)]
enum Member {
    Elder = 0,
    Newcomer = 1,
}

fn steer(socket: &impl AsRawFd, member: Member) -> io::Result<()> {
    let mut code = [libc::sock_filter { code: (libc::BPF_RET | libc::BPF_K) as u16, jt: 0, jf: 0, k: member as u32 }];
    let program = libc::sock_fprog { len: 1, filter: code.as_mut_ptr() };
    // SAFETY: `program` and the instruction it points to outlive the call, and the length given is that of `program`.
    let result = unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_ATTACH_REUSEPORT_CBPF,
            (&raw const program).cast(),
            size_of_val(&program) as libc::socklen_t,
        )
    };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

fn bind(address: SocketAddr, member: Member) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    if address.is_ipv6() {
        socket.set_only_v6(true)?;
        // A new address cannot be bound otherwise until duplicate address detection ends.
        socket.set_freebind_v6(true)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_reuse_port(true)?;
    socket.bind(&address.into())?;
    socket.listen(1024)?;
    steer(&socket, member)?;
    TcpListener::from_std(socket.into())
}

pub(super) fn bind_probe_socket(path: &Path) -> Result<std::os::unix::net::UnixListener> {
    let bind = || {
        if path.symlink_metadata().is_ok_and(|left_over| left_over.file_type().is_socket()) {
            std::fs::remove_file(path)?;
        }
        let listener = std::os::unix::net::UnixListener::bind(path)?;
        listener.set_nonblocking(true).map(|()| listener)
    };
    bind().with_context(|| format!("probeSocket: cannot listen on {}", path.display()))
}

struct Listener {
    site: Site,
    socket: Arc<TcpListener>,
    accepting: JoinHandle<()>,
}

pub(super) struct Listeners {
    shared: Arc<Shared>,
    clients: Arc<Clients>,
    /// The most sockets that may listen.
    limit: usize,
    listening: HashMap<SocketAddr, Listener>,
    closing: JoinSet<()>,
    failed: HashSet<SocketAddr>,
    ready: bool,
}

impl Listeners {
    pub fn new(shared: Arc<Shared>) -> Self {
        // Half of the descriptors are for listening, and under a quarter for clients. The rest are the agent's own.
        let descriptors = getrlimit(RLIMIT_NOFILE).map_or(1024, |(soft, _)| soft as usize);
        let (clients, limit) = (Arc::new(Clients::new(shared.clone(), descriptors / 16)), descriptors / 2);
        let (listening, closing, failed) = Default::default();
        Self { shared, clients, limit, listening, closing, failed, ready: false }
    }

    pub async fn run(
        mut self,
        probe_socket: Option<std::os::unix::net::UnixListener>,
        mut requests: UnboundedReceiver<Refresh>,
    ) {
        match probe_socket.map(UnixListener::from_std).transpose() {
            Ok(None) => {}
            Ok(Some(socket)) => drop(tokio::spawn(accept_probes(socket, self.clients.clone()))),
            Err(error) => warn!("cannot serve the probe socket: {error}"),
        }
        loop {
            let request = tokio::select! {
                request = requests.recv() => if request.is_some() { request } else { return },
                () = sleep(RETRY), if !self.failed.is_empty() => None,
            };
            let drain = request.as_ref().is_some_and(|request| request.drain);
            self.refresh(drain).await;
            if drain {
                while self.closing.join_next().await.is_some() {}
                let _ = timeout(DRAIN, self.clients.gone()).await;
            }
        }
    }

    async fn refresh(&mut self, drain: bool) {
        let (sites, ready) = {
            let state = self.shared.state();
            (state.sites(), state.health.ready)
        };
        let unwanted = self.listening.extract_if(|address, listener| sites.get(address) != Some(&listener.site));
        for (_, Listener { accepting, .. }) in unwanted.collect::<Vec<_>>() {
            if drain {
                self.closing.spawn(async move {
                    sleep(DRAIN).await;
                    accepting.abort();
                    let _ = accepting.await;
                });
            } else {
                accepting.abort();
                let _ = accepting.await;
            }
        }
        if ready && !std::mem::replace(&mut self.ready, true) {
            for (address, listener) in &self.listening {
                if let Err(error) = steer(&*listener.socket, Member::Newcomer) {
                    warn!("cannot take {address} over from an older agent: {error}");
                }
            }
        }
        self.failed.retain(|address| sites.contains_key(address));
        for (address, site) in sites {
            if !self.listening.contains_key(&address) {
                self.listen(address, site);
            }
        }
    }

    fn listen(&mut self, address: SocketAddr, site: Site) {
        let bound = match site {
            Site::Service(_) if self.listening.len() >= self.limit => Err(io::Error::other(format!(
                "the agent has {} ports open, which is half of its limit on open files (RLIMIT_NOFILE)",
                self.limit
            ))),
            _ => bind(address, if self.ready { Member::Newcomer } else { Member::Elder }),
        };
        match bound {
            Ok(socket) => {
                if self.failed.remove(&address) {
                    info!("now listening on {address}");
                }
                let socket = Arc::new(socket);
                let accepting = tokio::spawn(accept(socket.clone(), address, site.clone(), self.clients.clone()));
                self.listening.insert(address, Listener { site, socket, accepting });
            }
            // A kernel without IPv6.
            Err(error) if error.raw_os_error() == Some(libc::EAFNOSUPPORT) && address.ip().is_unspecified() => {}
            Err(error) if self.failed.insert(address) => {
                let message = format!("cannot listen on {address}: {error}; trying again until it works");
                match site {
                    Site::Health => warn!("healthzBindAddress: {message}"),
                    Site::Metrics => warn!("metricsBindAddress: {message}"),
                    Site::Service(owner) => {
                        let message = format!("healthCheckNodePort: {message}");
                        let notice = Notice { reason: "FailedToStartServiceHealthcheck", message };
                        self.shared.state().notices.push((owner, notice));
                    }
                }
            }
            Err(_) => {}
        }
    }
}

async fn accept(socket: Arc<TcpListener>, address: SocketAddr, site: Site, clients: Arc<Clients>) {
    loop {
        match socket.accept().await {
            Ok((stream, _)) => clients.answer(stream, site.clone(), address.ip()).await,
            Err(_) => sleep(Duration::from_millis(50)).await,
        }
    }
}

async fn accept_probes(socket: UnixListener, clients: Arc<Clients>) {
    loop {
        match socket.accept().await {
            Ok((stream, _)) => clients.answer(stream, Site::Health, Ipv4Addr::LOCALHOST.into()).await,
            Err(_) => sleep(Duration::from_millis(50)).await,
        }
    }
}
