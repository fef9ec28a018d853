//! The sockets of the node's own network namespace.

use std::{
    fs, io,
    net::{IpAddr, SocketAddr},
    os::{fd::AsRawFd, unix::net::UnixDatagram},
};

use netlink_sys::protocols::NETLINK_SOCK_DIAG;
use nix::sys::socket::{Shutdown, SockaddrStorage, getpeername, getsockname, shutdown};

use crate::sys::netlink::{Netlink, bytes_at, u32_at};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const SOCK_DESTROY: u16 = 21;
/// The state of a connected UDP socket.
const ESTABLISHED: u32 = 1;
const SO_NETNS_COOKIE: i32 = 71;

/// `struct inet_diag_sockid`, which goes back to the kernel as it came. Only the peer and the cookie are read.
type SocketId = [u8; 48];

/// The number by which BPF programs know the calling thread's network namespace. It is never reused.
pub fn netns_cookie() -> io::Result<u64> {
    let socket = UnixDatagram::unbound()?;
    let (mut cookie, mut length) = (0u64, size_of::<u64>() as libc::socklen_t);
    // SAFETY: `cookie` is writable for `length` bytes, and both outlive the call.
    let result = unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, SO_NETNS_COOKIE, (&raw mut cookie).cast(), &mut length)
    };
    if result == 0 { Ok(cookie) } else { Err(io::Error::last_os_error()) }
}

/// Shuts down this process's TCP connections from these addresses, so that whoever reads one opens another.
pub(crate) fn shut_down_own(sources: &[IpAddr]) {
    let descriptors = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    for descriptor in descriptors.filter_map(|entry| entry.file_name().to_str()?.parse().ok()) {
        let Ok(local) = getsockname::<SockaddrStorage>(descriptor) else { continue };
        let v4 = local.as_sockaddr_in().map(|address| IpAddr::from(address.ip()));
        let source = v4.or(local.as_sockaddr_in6().map(|address| address.ip().to_canonical()));
        // Listeners and the announcer's sockets have no peer.
        if source.is_some_and(|source| sources.contains(&source)) && getpeername::<SockaddrStorage>(descriptor).is_ok()
        {
            // It may have been closed meanwhile.
            let _ = shutdown(descriptor, Shutdown::Both);
        }
    }
}

/// Aborts each connected UDP socket for whose cookie and peer `stale` holds, and returns how many.
///
/// Such a socket met the connect hook once, and would otherwise send to a dead backend for ever. Its owner's next call
/// fails with `ECONNABORTED`.
pub fn abort_udp(mut stale: impl FnMut(u64, SocketAddr) -> bool) -> io::Result<usize> {
    let mut diag = Netlink::open(NETLINK_SOCK_DIAG)?;
    let mut aborted = 0;
    for family in [libc::AF_INET, libc::AF_INET6] {
        let collect = |all: &mut Vec<SocketId>, message: &[u8]| all.extend(bytes_at(message, 4));
        for id in diag.dump(SOCK_DIAG_BY_FAMILY, &request(family, &[0; 48]), collect)? {
            if !identify(family, &id).is_some_and(|(cookie, peer)| stale(cookie, peer)) {
                continue;
            }
            match diag.request(SOCK_DESTROY, 0, &request(family, &id)) {
                Ok(_) => aborted += 1,
                // It was closed in the meantime.
                Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESTALE)) => {}
                Err(error) => return Err(error),
            }
        }
    }
    Ok(aborted)
}

/// `struct inet_diag_req_v2`.
fn request(family: i32, id: &SocketId) -> Vec<u8> {
    [&[family as u8, libc::IPPROTO_UDP as u8, 0, 0][..], &(1u32 << ESTABLISHED).to_ne_bytes(), id].concat()
}

fn identify(family: i32, id: &SocketId) -> Option<(u64, SocketAddr)> {
    let ip = match family {
        libc::AF_INET => IpAddr::from(bytes_at::<4>(id, 20)?),
        _ => IpAddr::from(bytes_at::<16>(id, 20)?).to_canonical(),
    };
    let cookie = u64::from(u32_at(id, 40)?) | u64::from(u32_at(id, 44)?) << 32;
    Some((cookie, SocketAddr::new(ip, u16::from_be_bytes(bytes_at(id, 2)?))))
}
