//! Traffic that runs in the background and must lose nothing.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use super::{Client, Protocol};
use crate::{Host, wait_until};

/// Bounds the rate.
const PAUSE: Duration = Duration::from_millis(2);

/// For each client and address: one TCP connection and one UDP socket that stay, and a stream of new ones.
///
/// A datagram is never sent twice, and a retransmitted SYN counts as a failure, so one lost packet shows.
pub struct Load {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

/// How a [`Load`]'s new connections end.
#[derive(Clone, Copy)]
pub enum Ending {
    ServerCloses,
    /// This leaves no TIME_WAIT for a later connection to run into, once a full flow table has forgotten the port.
    Reset,
}

#[derive(Default)]
struct Shared {
    stop: AtomicBool,
    rounds: AtomicU64,
}

struct Path {
    from: Host,
    to: SocketAddr,
    held: [(Client, String); 2],
}

impl Load {
    #[track_caller]
    pub fn start<'a>(paths: impl IntoIterator<Item = (&'a Host, SocketAddr)>) -> Self {
        Self::ending_with(Ending::ServerCloses, paths)
    }

    #[track_caller]
    pub fn ending_with<'a>(ending: Ending, paths: impl IntoIterator<Item = (&'a Host, SocketAddr)>) -> Self {
        let open = |(from, to): (&Host, SocketAddr)| {
            let held = [from.tcp(to), from.udp(to)].map(|client| {
                let speaker = client.next_speaker();
                (client, speaker)
            });
            Path { from: from.clone(), to, held }
        };
        let paths: Vec<_> = paths.into_iter().map(open).collect();
        let shared = Arc::new(Shared::default());
        let state = shared.clone();
        let thread = thread::spawn(move || {
            while !state.stop.load(SeqCst) {
                for path in &paths {
                    path.from.run(|| path.exercise(ending));
                    thread::sleep(PAUSE);
                }
                state.rounds.fetch_add(1, SeqCst);
            }
        });
        Self { shared, thread: Some(thread) }
    }

    /// Waits until every path has been used from start to end after this call.
    #[track_caller]
    pub fn advance(&self) {
        let goal = self.shared.rounds.load(SeqCst) + 2;
        wait_until("the traffic to go on", || {
            assert!(!self.thread.as_ref().is_some_and(JoinHandle::is_finished), "the traffic has failed");
            self.shared.rounds.load(SeqCst) >= goal
        });
    }

    /// Stops after a last [`Load::advance`].
    #[track_caller]
    pub fn finish(mut self) {
        self.advance();
        self.shared.stop.store(true, SeqCst);
        assert!(self.thread.take().is_some_and(|thread| thread.join().is_ok()), "the traffic has failed");
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.shared.stop.store(true, SeqCst);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

impl Path {
    fn exercise(&self, ending: Ending) {
        for (client, speaker) in &self.held {
            assert_eq!(client.next_speaker(), *speaker, "a flow from {} to {} has moved", self.from.name(), self.to);
        }
        self.from.ask(Protocol::Udp, self.to);
        let fresh = self.from.tcp(self.to);
        assert_eq!(retransmissions(&fresh), 0, "a handshake from {} to {} lost a packet", self.from.name(), self.to);
        match ending {
            Ending::ServerCloses => drop(fresh.finish()),
            Ending::Reset => {
                fresh.ask();
                fresh.reset();
            }
        }
    }
}

/// How many segments a TCP client has had to send again.
pub fn retransmissions(client: &Client) -> u32 {
    use std::os::fd::AsRawFd;
    // SAFETY: `tcp_info` is plain data, for which zero is a valid value.
    let mut info: libc::tcp_info = unsafe { std::mem::zeroed() };
    let mut length = size_of_val(&info) as libc::socklen_t;
    let socket = client.stream().as_raw_fd();
    // SAFETY: `info` is writable for `length` bytes.
    let result =
        unsafe { libc::getsockopt(socket, libc::SOL_TCP, libc::TCP_INFO, (&raw mut info).cast(), &mut length) };
    assert_eq!(result, 0, "TCP_INFO: {}", std::io::Error::last_os_error());
    info.tcpi_total_retrans
}
