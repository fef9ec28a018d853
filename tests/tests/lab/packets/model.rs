//! What should become of any bytes at all, with one flow open. It shares no code with the programs.

use std::net::{IpAddr, SocketAddr};

use lb_tests::{CLUSTER_CIDR, Dual, Family, testbed::*};
use lb_userspace::dataplane::Role;

use super::{answers::*, paths::*, scene::*, tunnel::encapsulated};

type Ends = (SocketAddr, SocketAddr);

fn number(bytes: &[u8], at: usize) -> Option<u16> {
    Some(u16::from_be_bytes(*bytes.get(at..)?.first_chunk()?))
}

/// An IP header and its extensions.
#[derive(Clone, Copy)]
struct Header {
    from: IpAddr,
    to: IpAddr,
    protocol: u8,
    l4: usize,
    length: usize,
    ttl: u8,
    offset: u16,
    more: bool,
    may_fragment: bool,
}

impl Header {
    fn read(family: Family, ip: &[u8]) -> Option<Self> {
        if family == Family::V4 {
            let (l4, place) = (usize::from(ip.get(..20)?[0] & 0xf) * 4, number(ip, 6)?);
            let [from, to] = [12, 16].map(|at| IpAddr::from(*ip[at..].first_chunk::<4>().unwrap()));
            let (length, ttl, protocol) = (number(ip, 2)?.into(), ip[8], ip[9]);
            let (offset, more, may_fragment) = (place & 0x1fff, place & 0x2000 != 0, place & 0x4000 == 0);
            let header = Self { from, to, protocol, l4, length, ttl, offset, more, may_fragment };
            return (ip[0] >> 4 == 4 && l4 >= 20).then_some(header);
        }
        let (length, protocol, ttl) = (usize::from(number(ip.get(..40)?, 4)?) + 40, ip[6], ip[7]);
        let [from, to] = [8, 24].map(|at| IpAddr::from(*ip[at..].first_chunk::<16>().unwrap()));
        let mut header = Self { from, to, protocol, l4: 40, length, ttl, offset: 0, more: false, may_fragment: false };
        let mut extensions = 0;
        while matches!(header.protocol, 0 | 43 | 44 | 60) && header.offset == 0 {
            let extension = ip.get(header.l4..header.l4 + 8).filter(|_| extensions < 8)?;
            match header.protocol {
                43 if extension[3] != 0 => return None,
                44 => (header.offset, header.more) = (number(extension, 2)? >> 3, extension[3] & 1 != 0),
                _ => header.l4 += usize::from(extension[1]) * 8,
            }
            (header.protocol, header.l4, extensions) = (extension[0], header.l4 + 8, extensions + 1);
        }
        (ip[0] >> 4 == 6 && from.to_canonical() == from && to.to_canonical() == to).then_some(header)
    }

    fn ends(&self, ip: &[u8]) -> Option<Ends> {
        Some(((self.from, number(ip, self.l4)?).into(), (self.to, number(ip, self.l4 + 2)?).into()))
    }

    fn has_ports(&self) -> bool {
        matches!(self.protocol, 6 | 17)
    }

    fn addresses(&self) -> std::ops::Range<usize> {
        if self.from.is_ipv4() { 12..20 } else { 8..40 }
    }

    fn checksum_at(&self) -> usize {
        self.l4 + [(6, 16), (17, 6)].iter().find(|known| known.0 == self.protocol).map_or(2, |known| known.1)
    }

    /// Of what the transport's checksum covers, but for the pseudo-header's length and protocol.
    fn transport_sum(&self, ip: &[u8]) -> u32 {
        (sum(&ip[self.l4..]) + if self.protocol == 1 { 0 } else { sum(&ip[self.addresses()]) }) % 0xffff
    }

    /// Changes a packet, and then its checksums so that each covers the same sum as before: right or wrong alike.
    fn edit(&self, ip: &mut [u8], (from, to): (IpAddr, IpAddr), hops: u8, change: impl FnOnce(&mut [u8])) {
        let (header_sum, transport_sum) = (sum(&ip[..self.l4]), self.transport_sum(ip));
        ip[self.addresses()].copy_from_slice(&[octets(from), octets(to)].concat());
        ip[if from.is_ipv4() { 8 } else { 7 }] -= hops;
        change(&mut ip[self.l4..]);
        let restore = |ip: &mut [u8], at: usize, was: u32, is: u32, zero: u16| {
            let checksum = ((u32::from(number(ip, at).unwrap()) + was + 0xffff - is) % 0xffff) as u16;
            ip[at..at + 2].copy_from_slice(&if checksum == 0 { zero } else { checksum }.to_be_bytes());
        };
        if from.is_ipv4() {
            restore(ip, 10, header_sum, sum(&ip[..self.l4]), 0);
        }
        match (self.protocol, number(ip, self.checksum_at())) {
            (_, None) | (17, Some(0)) => {}
            (protocol, _) => {
                let zero = if protocol == 17 { 0xffff } else { 0 };
                restore(ip, self.checksum_at(), transport_sum, self.transport_sum(ip), zero);
            }
        }
    }

    fn translate(&self, ip: &mut [u8], (from, to): Ends, hops: u8) {
        let ports = [from.port().to_be_bytes(), to.port().to_be_bytes()].concat();
        self.edit(ip, (from.ip(), to.ip()), hops, |segment| segment[..4].copy_from_slice(&ports));
    }
}

fn sum(bytes: &[u8]) -> u32 {
    bytes.chunks(2).map(|pair| u32::from(pair[0]) << 8 | u32::from(*pair.get(1).unwrap_or(&0))).sum::<u32>() % 0xffff
}

/// Whether it is a whole TCP, UDP or ICMP packet whose checksums are all right.
pub fn is_valid(family: Family, ip: &[u8]) -> bool {
    let Some(header) = Header::read(family, ip).filter(|it| it.l4 + 8 <= it.length && it.length <= ip.len()) else {
        return false;
    };
    let rest = if header.protocol == 1 { 0 } else { (header.length - header.l4) as u32 + u32::from(header.protocol) };
    let unsummed = header.protocol == 17 && number(ip, header.checksum_at()) == Some(0);
    (header.offset == 0 && !header.more)
        && (family == Family::V6 || sum(&ip[..header.l4]) == 0)
        && (unsummed || (header.transport_sum(&ip[..header.length]) + rest).is_multiple_of(0xffff))
}

/// A packet that may belong to a flow.
struct Member<'a> {
    ip: &'a [u8],
    header: Header,
    /// For an ICMP error: the header that it quotes.
    quoted: Option<Header>,
    protocol: u8,
    ends: Ends,
    flags: u8,
    l4_header: usize,
}

impl<'a> Member<'a> {
    fn read(family: Family, ip: &'a [u8], header: Header) -> Option<Self> {
        let segment = &ip[header.l4..header.length];
        let (flags, l4_header, least) = match header.protocol {
            6 => (*segment.get(13)?, usize::from(segment[12] >> 4) * 4, 20),
            17 => (0, 8, 8),
            protocol => {
                let errors: &[u8] = family.pick(&[3, 11, 12], &[1, 2, 3, 4]);
                let whole = header.offset == 0 && !header.more;
                let quote = segment.get(8..).filter(|_| whole && protocol == family.pick(1, 58))?;
                let quoted = Header::read(family, quote).filter(|quoted| {
                    quoted.has_ports() && quoted.offset == 0 && quoted.l4 + 8 <= quote.len() && quoted.from == header.to
                })?;
                let ((to, from), protocol) = (quoted.ends(quote)?, quoted.protocol);
                let member =
                    Self { ip, header, quoted: Some(quoted), protocol, ends: (from, to), flags: 0, l4_header: 8 };
                return errors.contains(&segment[0]).then_some(member);
            }
        };
        let (protocol, ends) = (header.protocol, header.ends(ip)?);
        (least..=segment.len()).contains(&l4_header).then_some(Self {
            ip,
            header,
            quoted: None,
            protocol,
            ends,
            flags,
            l4_header,
        })
    }

    fn opens(&self) -> bool {
        self.quoted.is_none() && (self.protocol == 17 || self.flags & (SYN | ACK | RST) == SYN)
    }

    fn refuse(&self, gate: Gate, reason: Reason, kind: Dual<(u8, u8)>, rest: u32) -> Fate {
        let (from, to) = self.ends;
        let unicast = match from.ip() {
            IpAddr::V4(v4) => (1..224).contains(&v4.octets()[0]),
            IpAddr::V6(v6) => !v6.is_multicast() && !v6.is_unspecified(),
        };
        if self.quoted.is_some() || self.flags & RST != 0 || !unicast {
            return dropped(reason);
        }
        let Header { l4, length, .. } = self.header;
        let answer = if self.protocol == 6 && kind == UNREACHABLE {
            let [sequence, acknowledged] =
                [4, 8].map(|at| u32::from_be_bytes(*self.ip[l4 + at..].first_chunk().unwrap()));
            let transport =
                Transport::Tcp { flags: self.flags, sequence, acknowledged, window: 0, options: Vec::new() };
            refusal(&Packet::new(from, to, transport).carrying(length - l4 - self.l4_header))
        } else {
            Packet::icmp(to.ip(), from.ip(), kind[Family::of(to.ip())], rest, &self.ip[..length.min(128)])
        };
        answered(reason, gate.device(), &answer)
    }

    fn too_big(&self, leg: &Leg) -> Option<Fate> {
        let absorbed = self.header.may_fragment && self.quoted.is_none() && leg.way == Way::Redirect(&OVERLAY);
        let room = room(leg).filter(|&room| self.header.length > room as usize && !absorbed)?;
        Some(self.refuse(leg.gate, Reason::TooBig, TOO_BIG, room))
    }

    fn follow(&self, leg: &Leg) -> Fate {
        let (header, hops) = (&self.header, u8::from(matches!(leg.way, Way::Redirect(_))));
        if hops > 0 && header.ttl <= 1 {
            return self.refuse(leg.gate, Reason::TtlExpired, TIME_EXCEEDED, 0);
        }
        if let Some(fate) = self.too_big(leg) {
            return fate;
        }
        let (mut ip, (from, to)) = (self.ip[..header.length].to_vec(), leg.after);
        match self.quoted {
            _ if leg.before == leg.after => {}
            None => header.translate(&mut ip, leg.after, hops),
            Some(quoted) => {
                let stays = leg.way == Way::Stack && header.from != self.ends.0.ip();
                let addresses = (if stays { header.from } else { from.ip() }, to.ip());
                header.edit(&mut ip, addresses, hops, |icmp| quoted.translate(&mut icmp[8..], (to, from), 0));
            }
        }
        let mut fate = leg.delivered(&ip);
        fate.frame.extend(&self.ip[header.length..]);
        fate
    }
}

pub struct Model<'a> {
    pub family: Family,
    /// The open flow's protocol and directions.
    pub protocol: u8,
    pub legs: &'a [Leg],
    pub gate: Gate,
}

impl Model<'_> {
    pub fn frame(&self, ip: &[u8]) -> Vec<u8> {
        if self.gate == Gate::Tunnel {
            return ETH0.arriving(&encapsulated(PEERS[0], NODE, self.legs[0].backend, 0, ip).bytes());
        }
        let mut frame = self.gate.frame(ip);
        frame[12..14].copy_from_slice(&self.family.pick([8, 0], [0x86, 0xdd]));
        frame
    }

    /// `actual` only says which source port a new flow was given. None for a packet that only a clash would translate.
    pub fn predict(&self, ip: &[u8], actual: &Fate) -> Option<Fate> {
        let not_ours = |reason| if self.gate == Gate::Tunnel { dropped(reason) } else { passed(self.frame(ip)) };
        let Some(header) = Header::read(self.family, ip).filter(|it| it.l4 <= it.length && it.length <= ip.len())
        else {
            return Some(not_ours(Reason::TunnelMalformed));
        };
        let ingress = !matches!(self.gate, Gate::Out(_));
        if header.offset != 0 && header.has_ports() {
            let ours = ingress && [VIP, CLUSTER_IP].iter().any(|address| address[self.family] == header.to);
            return Some(if ours { dropped(Reason::FragmentUnmatched) } else { not_ours(Reason::FragmentUnmatched) });
        }
        let Some(member) = Member::read(self.family, ip, header) else {
            return Some(not_ours(Reason::TunnelMalformed));
        };
        let (from, to) = member.ends;
        let leg = |ends| self.legs.iter().find(|leg| leg.before == ends && member.protocol == self.protocol);
        Some(match leg((from, to)) {
            Some(leg) if matches!(leg.gate, Gate::Out(_)) != ingress => member.follow(&Leg { gate: self.gate, ..*leg }),
            Some(_) => not_ours(Reason::TunnelBackend),
            None if leg((to, from)).is_some() && member.opens() => return None,
            None if !ingress => self.for_host(&member, actual).unwrap_or_else(|| not_ours(Reason::TunnelBackend)),
            None => self.balance(&member, actual).unwrap_or_else(|| not_ours(Reason::TunnelBackend)),
        })
    }

    /// For a packet with no flow, at egress. None unless the host opens a connection to a frontend with it.
    fn for_host(&self, member: &Member, actual: &Fate) -> Option<Fate> {
        let (family, (client, frontend)) = (self.family, member.ends);
        let is_own = DEVICES.iter().filter_map(|device| device.addresses).any(|own| own[family] == client.ip());
        let path = SERVED.into_iter().find(|path| path.frontend.0.at(family, path.frontend.1) == frontend);
        let path = path.filter(|_| is_own && member.opens())?;
        let backend = path.backend.0.at(family, path.backend.1);
        let behind = [(SIDE_POD, &ETH1), (OVERLAY_POD, &OVERLAY), (POD_A, &VETH_A), (POD_B, &VETH_B)];
        let device = behind.into_iter().find(|it| it.0 == path.backend.0).map_or(&ETH0, |it| it.1);
        let to_host = path.backend.0 == NODE;
        let address = device.addresses.filter(|_| !to_host).map_or(client.ip(), |own| own[family]);
        let port = match member.protocol {
            17 => client.port(),
            _ => self.given_port(member, actual),
        };
        let after = ((address, port).into(), backend);
        let leg =
            Leg { name: path.name, gate: self.gate, way: Way::Redirect(device), before: member.ends, after, backend };
        let too_big = member.too_big(&leg).filter(|_| !to_host);
        let by_loopback = to_host || too_big.is_some();
        let mut fate = too_big.unwrap_or_else(|| {
            let mut ip = member.ip[..member.header.length].to_vec();
            member.header.translate(&mut ip, after, 0);
            sent(device, &[&ip, &member.ip[member.header.length..]].concat())
        });
        fate.frame.iter_mut().take(if by_loopback { 12 } else { 0 }).for_each(|byte| *byte = 0);
        Some(fate)
    }

    /// The source port that a packet left with, if its client's may be moved there. Otherwise zero.
    fn given_port(&self, member: &Member, actual: &Fate) -> u16 {
        let given = actual.frame.get(14 + member.header.l4..).and_then(|segment| number(segment, 0));
        given.filter(|port| ports_for(member.ends.0.port()).contains(port)).unwrap_or(0)
    }

    /// For a packet with no flow, at ingress. None if it is not ours.
    fn balance(&self, member: &Member, actual: &Fate) -> Option<Fate> {
        let (family, gate, (client, frontend)) = (self.family, self.gate, member.ends);
        let Some(path) = SERVED.into_iter().find(|path| path.frontend.0.at(family, path.frontend.1) == frontend) else {
            let refused = gate != Gate::Tunnel && frontend.ip() == CLUSTER_IP[family] && member.opens();
            return refused.then(|| member.refuse(gate, Reason::UndefinedPort, UNREACHABLE, 0));
        };
        let (role, backend) = (gate.device().role, path.backend.0.at(family, path.backend.1));
        let is_pods = CLUSTER_CIDR[family].parse::<ipnet::IpNet>().unwrap().contains(&client.ip());
        let in_cluster = is_pods || PEERS.iter().any(|peer| peer[family] == client.ip());
        let direct = path.direct_return() && (gate == Gate::Tunnel || (role == Role::Outside && !in_cluster));
        let here = [POD_A, POD_B, NODE].contains(&path.backend.0);
        let leg = |way, after| Leg { name: path.name, gate, way, before: member.ends, after, backend };
        let tunnel = leg(Way::Tunnel, member.ends);
        match (direct, member.opens(), gate == Gate::Tunnel) {
            (false, false, _) | (false, _, true) => return None,
            (true, false, _) if here => return Some(member.refuse(gate, Reason::NoFlow, UNREACHABLE, 0)),
            (true, false, true) => {
                let copied = Fate { verdict: Verdict::Copied, frame: Vec::new(), reason: None };
                return Some(member.too_big(&tunnel).unwrap_or(copied));
            }
            (true, true, true) if backend != self.legs[0].backend => return None,
            (true, ..) if !here => return Some(member.follow(&tunnel)),
            _ => {}
        }
        let any_port = self.given_port(member, actual);
        let (way, source) = if role == Role::Pod && is_pods {
            let (way, address) =
                if backend.ip() == client.ip() { (Way::Back, frontend.ip()) } else { (Way::Stack, client.ip()) };
            // The open flow may have this very port towards the backend.
            let taken =
                member.protocol == self.protocol && self.legs[0].after == ((address, client.port()).into(), backend);
            (way, (address, if taken { any_port } else { client.port() }))
        } else if role == Role::Pod && here && path.backend.0 != NODE {
            // A pod forwards for a stranger, which is masqueraded.
            (Way::Redirect(if path.backend.0 == POD_A { &VETH_A } else { &VETH_B }), (NODE[family], any_port))
        } else if here {
            (Way::Stack, (client.ip(), client.port()))
        } else {
            let behind = [(SIDE_POD, &ETH1), (OVERLAY_POD, &OVERLAY)].into_iter().find(|it| it.0 == path.backend.0);
            let device = behind.map_or(&ETH0, |it| it.1);
            (Way::Redirect(device), (device.addresses.unwrap()[family], any_port))
        };
        Some(member.follow(&leg(way, (source.into(), backend))))
    }
}
