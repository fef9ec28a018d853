//! Hearing of what others do to the table.

use std::{
    io,
    os::fd::{AsRawFd, RawFd},
};

use netlink_sys::{Socket, protocols::NETLINK_NETFILTER};
use nix::sys::socket::{setsockopt, sockopt};
use socket2::{SockFilter, SockRef};

use super::nftables::concerns_table;
use crate::sys::netlink::{self, DATAGRAM_LEN};

/// In rising order of urgency.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Heard {
    Nothing,
    /// Notifications were lost, so anything may have happened.
    TooMuch,
    Altered,
}

pub(super) struct Watch(Socket);

impl Watch {
    /// It never blocks.
    pub(super) fn start(own_port: u32) -> io::Result<Self> {
        let socket = netlink::subscribe(NETLINK_NETFILTER, &[libc::NFNLGRP_NFTABLES as u32])?;
        // Room for another program's reload of its own tables. Memory is taken only while notifications wait.
        setsockopt(&socket, sockopt::RcvBufForce, &(8 << 20))?;
        let watch = Self(socket);
        watch.ignore(own_port).map(|()| watch)
    }

    /// Has the kernel leave out the changes made from a netlink port, which could otherwise overrun the socket.
    fn ignore(&self, port: u32) -> io::Result<()> {
        const AUTHOR_OFFSET: u32 = 12;
        let instruction = |code: u32, skip_if_false, operand| SockFilter::new(code as u16, 0, skip_if_false, operand);
        SockRef::from(&self.0).attach_filter(&[
            instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, AUTHOR_OFFSET),
            // A filter loads words in network order.
            instruction(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, 1, port.to_be()),
            instruction(libc::BPF_RET | libc::BPF_K, 0, 0),
            instruction(libc::BPF_RET | libc::BPF_K, 0, u32::MAX),
        ])
    }

    /// Reads all that has come.
    pub fn poll(&self) -> Heard {
        let (mut heard, mut datagram) = (Heard::Nothing, Vec::with_capacity(DATAGRAM_LEN));
        loop {
            datagram.clear();
            match self.0.recv(&mut datagram, 0) {
                Ok(_) if netlink::messages(&datagram).any(|it| concerns_table(it.payload())) => heard = Heard::Altered,
                Ok(_) => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return heard,
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => heard = heard.max(Heard::TooMuch),
                Err(_) => return heard.max(Heard::TooMuch),
            }
        }
    }
}

impl AsRawFd for Watch {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}
