//! A TCP relay to the API server, which can fail as networks do.

use std::{
    io::{self, Read, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    path::PathBuf,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    thread,
};

use lb_tests::{ApiServer, Family::V4, Host};

pub struct Relay {
    shared: Arc<Shared>,
    address: SocketAddr,
    host: Host,
    pub kubeconfig: PathBuf,
}

#[derive(Default)]
struct Shared {
    /// Each client's socket, and whether what it is sent gets lost.
    connections: Mutex<Vec<(TcpStream, Arc<AtomicBool>)>>,
    cut: AtomicBool,
    reads: Arc<AtomicUsize>,
    closed: AtomicBool,
}

impl Relay {
    /// Listens in the API server's host, on the address that its certificate names.
    pub fn start(api: &ApiServer) -> Self {
        let (host, server, shared) = (api.host().clone(), api.address(), Arc::<Shared>::default());
        let listener = host.run(|| TcpListener::bind((host.ip(V4), 0))).unwrap();
        let (address, state) = (listener.local_addr().unwrap(), shared.clone());
        host.run(|| {
            thread::spawn(move || {
                for client in listener.incoming().flatten().take_while(|_| !state.closed.load(SeqCst)) {
                    state.relay(client, server).ok();
                }
            })
        });
        Self { shared, address, host, kubeconfig: api.kubeconfig_for(address, api.admin_token()) }
    }

    /// How many times either end has sent something.
    pub fn exchanges(&self) -> usize {
        self.shared.reads.load(SeqCst)
    }

    /// Stops relaying on the open connections, without closing them. New ones work.
    pub fn stall(&self) {
        self.shared.connections.lock().unwrap().iter().for_each(|(_, stalled)| stalled.store(true, SeqCst));
    }

    /// Closes new connections at once, until `mend`.
    pub fn refuse(&self) {
        self.shared.cut.store(true, SeqCst);
    }

    /// As `refuse`, and closes the open connections too.
    pub fn cut(&self) {
        self.refuse();
        for (client, _) in self.shared.connections.lock().unwrap().drain(..) {
            client.shutdown(Shutdown::Both).ok();
        }
    }

    pub fn mend(&self) {
        self.shared.cut.store(false, SeqCst);
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.cut();
        self.shared.closed.store(true, SeqCst);
        self.host.dial(self.address).try_tcp().ok();
    }
}

impl Shared {
    fn relay(&self, client: TcpStream, server: SocketAddr) -> io::Result<()> {
        let mut connections = self.connections.lock().unwrap();
        if self.cut.load(SeqCst) {
            return Ok(());
        }
        let (server, stalled) = (TcpStream::connect(server)?, Arc::<AtomicBool>::default());
        for (mut from, mut to) in [(client.try_clone()?, server.try_clone()?), (server, client.try_clone()?)] {
            let (stalled, reads) = (stalled.clone(), self.reads.clone());
            to.set_nodelay(true)?;
            thread::spawn(move || {
                let mut buffer = [0; 16384];
                while let Ok(length @ 1..) = from.read(&mut buffer) {
                    reads.fetch_add(1, SeqCst);
                    if !stalled.load(SeqCst) && to.write_all(&buffer[..length]).is_err() {
                        break;
                    }
                }
                if !stalled.load(SeqCst) {
                    to.shutdown(Shutdown::Both).ok();
                }
            });
        }
        connections.push((client, stalled));
        Ok(())
    }
}
