//! Blocking netlink requests.
//!
//! Replies are read attribute by attribute, so that one which a newer kernel has changed cannot hide a whole device.

use std::{io, net::IpAddr};

use netlink_packet_core::{
    DefaultNla, Emitable, NLM_F_ACK, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR,
    NetlinkBuffer, NlasIterator,
};
use netlink_sys::{Socket, SocketAddr};

const HEADER_LEN: usize = 16;
/// The kernel fills a dump's datagrams up to 32 KiB.
pub(crate) const DATAGRAM_LEN: usize = 64 << 10;
pub const NETFILTER_HEADER: usize = 4;
const DUMP_ATTEMPTS: usize = 20;

/// A socket for requests to the kernel, in the network namespace of the thread that opened it.
pub struct Netlink {
    socket: Socket,
    sequence: u32,
    buffer: Vec<u8>,
}

impl Netlink {
    pub fn open(protocol: isize) -> io::Result<Self> {
        let mut socket = Socket::new(protocol)?;
        socket.bind_auto()?;
        socket.connect(&SocketAddr::new(0, 0))?;
        Ok(Self { socket, sequence: 0, buffer: Vec::with_capacity(DATAGRAM_LEN) })
    }

    pub fn route() -> io::Result<Self> {
        Self::open(netlink_sys::protocols::NETLINK_ROUTE)
    }

    /// Has the kernel apply the filters in a dump request's header, which it otherwise ignores.
    pub fn filter_dumps(&self) -> io::Result<()> {
        self.socket.set_netlink_get_strict_chk(true)
    }

    /// Sends one request and returns the payload of its last reply, empty if there is only an acknowledgement.
    pub fn request(&mut self, kind: u16, flags: u16, payload: &[u8]) -> io::Result<Vec<u8>> {
        let mut last = Vec::new();
        self.exchange(kind, flags | NLM_F_ACK, payload, |reply| last = reply.to_vec())?;
        Ok(last)
    }

    /// Folds a dump's replies into a `T`, starting again if a change interrupted the dump.
    pub fn dump<T: Default>(&mut self, kind: u16, payload: &[u8], fold: impl Fn(&mut T, &[u8])) -> io::Result<T> {
        for _ in 0..DUMP_ATTEMPTS {
            let mut all = T::default();
            if self.exchange(kind, NLM_F_DUMP, payload, |reply| fold(&mut all, reply))? {
                return Ok(all);
            }
        }
        Err(io::Error::other("the kernel's tables kept changing while they were listed"))
    }

    /// Returns whether the replies were consistent.
    fn exchange(&mut self, kind: u16, flags: u16, payload: &[u8], mut each: impl FnMut(&[u8])) -> io::Result<bool> {
        self.sequence = self.sequence.wrapping_add(1);
        let mut request = [&[0; HEADER_LEN], payload].concat();
        let mut header = NetlinkBuffer::new(&mut request);
        header.set_length((HEADER_LEN + payload.len()) as u32);
        header.set_message_type(kind);
        header.set_flags(flags | NLM_F_REQUEST);
        header.set_sequence_number(self.sequence);
        self.socket.send(&request, 0)?;

        let mut consistent = true;
        loop {
            self.buffer.clear();
            match self.socket.recv(&mut self.buffer, 0) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                other => other?,
            };
            for message in messages(&self.buffer).filter(|message| message.sequence_number() == self.sequence) {
                consistent &= message.flags() & NLM_F_DUMP_INTR == 0;
                match message.message_type() {
                    NLMSG_DONE | NLMSG_ERROR => {
                        return match u32_at(message.payload(), 0).unwrap_or(0) as i32 {
                            0.. => Ok(consistent),
                            code => Err(io::Error::from_raw_os_error(-code)),
                        };
                    }
                    _ => each(message.payload()),
                }
            }
        }
    }
}

/// What `parse` makes of a dump of netfilter's, in all families. Empty if the kernel lacks that part of netfilter.
pub fn list_netfilter<T>(kind: u16, parse: impl Fn(&[u8]) -> Option<T>) -> io::Result<Vec<T>> {
    let collect = |all: &mut Vec<T>, message: &[u8]| all.extend(parse(message));
    let netlink = Netlink::open(netlink_sys::protocols::NETLINK_NETFILTER);
    match netlink.and_then(|mut netlink| netlink.dump(kind, &[0; NETFILTER_HEADER], collect)) {
        Err(error) if matches!(error.raw_os_error(), Some(libc::EPROTONOSUPPORT | libc::EINVAL)) => Ok(Vec::new()),
        other => other,
    }
}

/// The messages of one datagram.
pub(crate) fn messages(mut datagram: &[u8]) -> impl Iterator<Item = NetlinkBuffer<&[u8]>> {
    std::iter::from_fn(move || {
        let message = NetlinkBuffer::new_checked(datagram).ok()?;
        datagram = datagram.get((message.length() as usize).next_multiple_of(4)..).unwrap_or_default();
        Some(message)
    })
}

/// The value of the attribute `kind`, among those that follow a fixed header of `header_len` bytes.
pub fn attribute(payload: &[u8], header_len: usize, kind: u16) -> Option<&[u8]> {
    let found = NlasIterator::new(payload.get(header_len..)?).flatten().find(|attribute| attribute.kind() == kind)?;
    let length = usize::from(found.length());
    found.into_inner().get(4..length)
}

/// The value at a path of nested attributes.
pub fn nested<'a>(attributes: &'a [u8], path: &[u16]) -> Option<&'a [u8]> {
    path.iter().try_fold(attributes, |nest, kind| attribute(nest, 0, *kind))
}

/// One attribute, padded, to append to a request.
pub fn encode(kind: u16, value: &[u8]) -> Vec<u8> {
    let attribute = DefaultNla::new(kind, value.to_vec());
    let mut bytes = vec![0; attribute.buffer_len()];
    attribute.emit(&mut bytes);
    bytes
}

pub fn bytes_at<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}

pub fn u32_at(bytes: &[u8], offset: usize) -> Option<u32> {
    bytes_at(bytes, offset).map(u32::from_ne_bytes)
}

pub fn u16_at(bytes: &[u8], offset: usize) -> Option<u16> {
    bytes_at(bytes, offset).map(u16::from_ne_bytes)
}

/// A C string, up to its terminator.
pub fn text(value: &[u8]) -> String {
    String::from_utf8_lossy(value.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
}

pub fn address(value: &[u8]) -> Option<IpAddr> {
    match value.len() {
        4 => bytes_at::<4>(value, 0).map(IpAddr::from),
        16 => bytes_at::<16>(value, 0).map(IpAddr::from),
        _ => None,
    }
}
