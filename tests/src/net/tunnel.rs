//! A link with no Ethernet header, as WireGuard and IPIP give, or a VM's link of taps.

use std::{
    fs::File,
    io::{self, PipeWriter, Read, Write},
    os::fd::{AsFd, AsRawFd},
    thread::{self, JoinHandle},
};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::Host;

/// Two tun devices and the thread that carries packets between them. The devices go when it is dropped.
pub struct Tunnel(Option<(PipeWriter, JoinHandle<()>)>);

impl Tunnel {
    /// Makes `device` in both hosts, up and with no address.
    pub fn between(hosts: [&Host; 2], device: &str) -> Self {
        Self::of_kind(libc::IFF_TUN, hosts, device)
    }

    /// As [`Tunnel::between`], with devices that carry Ethernet.
    pub fn taps_between(hosts: [&Host; 2], device: &str) -> Self {
        Self::of_kind(libc::IFF_TAP, hosts, device)
    }

    fn of_kind(kind: libc::c_int, hosts: [&Host; 2], device: &str) -> Self {
        let ends = hosts.map(|host| {
            let end = host.run(|| open_tun(device, kind)).expect("make a tun device");
            host.ip_batch(&format!("link set {device} txqueuelen 10000 up\nlink show dev {device}"));
            end
        });
        let (stopped, stop) = io::pipe().expect("a pipe");
        let thread = thread::spawn(move || {
            let mut packet = vec![0; 1 << 16];
            loop {
                let mut ready =
                    [ends[0].as_fd(), ends[1].as_fd(), stopped.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
                let _ = poll(&mut ready, PollTimeout::NONE);
                if ready[2].any() == Some(true) {
                    return;
                }
                for from in (0..2).filter(|from| ready[*from].any() == Some(true)) {
                    let _ =
                        (&ends[from]).read(&mut packet).and_then(|length| (&ends[1 - from]).write(&packet[..length]));
                }
            }
        });
        Self(Some((stop, thread)))
    }
}

impl Drop for Tunnel {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

fn open_tun(name: &str, kind: libc::c_int) -> io::Result<File> {
    let file = File::options().read(true).write(true).open("/dev/net/tun")?;
    // A `struct ifreq`: the name, then the flags.
    let mut request = [0u8; size_of::<libc::ifreq>()];
    request[..name.len()].copy_from_slice(name.as_bytes());
    request[libc::IFNAMSIZ..][..2].copy_from_slice(&((kind | libc::IFF_NO_PI) as u16).to_ne_bytes());
    // SAFETY: the descriptor is open, and the buffer has the size of the structure that this request takes.
    let result = unsafe { libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, request.as_mut_ptr()) };
    if result == 0 { Ok(file) } else { Err(io::Error::last_os_error()) }
}
