//! What the expressions of an nftables rule can do.
//!
//! They are read by attribute number, from `linux/netfilter/nf_tables.h`. `netlink-packet-netfilter` has no types for
//! `ct`, `nat`, `fib`, `objref` or iptables' extensions, which are most of what is judged here.

use std::ops::ControlFlow::{self, Break, Continue};

use netlink_packet_core::NlasIterator;

use super::{
    firewall::{Effect, Rule},
    xtables::{self, LIVE_STATES},
};
use crate::sys::netlink::{bytes_at, nested, text, u32_at};

/// Conntrack's status bit for a translated destination.
const DST_NAT: u32 = 1 << 5;
const VERDICT_REGISTER: i32 = 0;

/// A run of attributes.
#[derive(Clone, Copy)]
pub(super) struct Attributes<'a>(pub &'a [u8]);

impl<'a> Attributes<'a> {
    pub fn bytes(self, path: &[u16]) -> Option<&'a [u8]> {
        nested(self.0, path)
    }

    pub fn number(self, path: &[u16]) -> Option<i32> {
        bytes_at(self.bytes(path)?, 0).map(i32::from_be_bytes)
    }

    pub fn text(self, path: &[u16]) -> Option<String> {
        self.bytes(path).map(text)
    }

    /// The elements of the list at `path`.
    pub fn list(self, path: &[u16]) -> impl Iterator<Item = Self> + use<'a> {
        NlasIterator::new(self.bytes(path).unwrap_or_default()).flatten().map(|element| {
            let length = element.length().into();
            Self(&element.into_inner()[4..length])
        })
    }
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Verdict {
    code: i32,
    chain: Option<String>,
}

impl Verdict {
    /// The verdict in the `nft_data` at attribute `kind`, if it holds one.
    pub fn parse(attributes: Attributes<'_>, kind: u16) -> Option<Self> {
        Some(Self { code: attributes.number(&[kind, 2, 1])?, chain: attributes.text(&[kind, 2, 2]) })
    }

    pub fn apply(&self, rule: &mut Rule) {
        match self.code {
            libc::NFT_CONTINUE | libc::NFT_BREAK => {}
            libc::NF_ACCEPT => rule.accepts = true,
            libc::NFT_RETURN => rule.returns = true,
            libc::NFT_JUMP | libc::NFT_GOTO => {
                rule.returns |= self.code == libc::NFT_GOTO;
                rule.jumps.extend(self.chain.clone());
            }
            libc::NF_DROP => rule.effects.push(Effect::Refuses),
            _ => rule.effects.push(Effect::Diverts),
        }
    }
}

/// A rule's lookup in a verdict map.
pub(super) struct MapLookup {
    pub map: String,
    /// The map's keys are conntrack's states.
    pub by_state: bool,
}

/// What a register holds, of the few things that can show a rule to be harmless.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Field {
    ConntrackState,
    ConntrackStatus,
    Family,
    Protocol,
    Ipv4Destination,
}

#[derive(Clone, Copy)]
struct Loaded<'a> {
    field: Field,
    register: i32,
    /// What it has since been masked with.
    mask: Option<&'a [u8]>,
}

struct Reader<'a> {
    rule: Rule,
    lookups: Vec<MapLookup>,
    /// Only IPv4 packets get this far.
    ipv4: bool,
    /// What the last expression left for this one. Nothing older is trusted.
    loaded: Option<Loaded<'a>>,
}

/// Reads a rule's expressions, up to one that no Service's connection gets past.
pub(super) fn read<'a>(family: u8, expressions: impl Iterator<Item = Attributes<'a>>) -> (Rule, Vec<MapLookup>) {
    let ipv4 = i32::from(family) == libc::NFPROTO_IPV4;
    let mut reader = Reader { rule: Rule::default(), lookups: Vec::new(), ipv4, loaded: None };
    for expression in expressions {
        let name = expression.bytes(&[1]).and_then(|name| name.strip_suffix(b"\0")).unwrap_or_default();
        if reader.step(name, Attributes(expression.bytes(&[2]).unwrap_or_default())).is_break() {
            break;
        }
    }
    (reader.rule, reader.lookups)
}

impl<'a> Reader<'a> {
    fn step(&mut self, name: &[u8], data: Attributes<'a>) -> ControlFlow<()> {
        let loaded = self.loaded.take();
        let from = |source: u16| loaded.filter(|loaded| data.number(&[source]) == Some(loaded.register));
        if loaded.is_some_and(|loaded| loaded.field == Field::ConntrackStatus && loaded.mask.is_none()) {
            let mask = data.bytes(&[4, 1]).filter(|_| name == b"bitwise").and_then(|mask| u32_at(mask, 0));
            self.rule.reads_dnat |= mask.is_none_or(|mask| mask & DST_NAT != 0);
        }
        // Those that can both load and store name a destination register first when they load.
        let loads = data.number(&[1]).is_some();
        match name {
            b"ct" if loads => self.load_conntrack(data),
            b"meta" if loads => match data.number(&[2]) {
                Some(libc::NFT_META_NFPROTO) => self.load(Field::Family, data),
                Some(libc::NFT_META_L4PROTO) => self.load(Field::Protocol, data),
                _ => {}
            },
            b"payload" if loads => self.load_payload(data),
            b"exthdr" if loads => {}
            b"bitwise" => self.loaded = from(1).and_then(|loaded| masked(loaded, data)),
            b"cmp" => return from(1).map_or(Continue(()), |loaded| self.compare(loaded, data)),
            b"immediate" => Verdict::parse(data, 2).iter().for_each(|verdict| verdict.apply(&mut self.rule)),
            b"lookup" if data.number(&[3]) == Some(VERDICT_REGISTER) => {
                let by_state = from(2).is_some_and(|key| key.field == Field::ConntrackState && key.mask.is_none());
                self.lookups.extend(data.text(&[1]).map(|map| MapLookup { map, by_state }));
            }
            b"match" => {
                let (name, revision) = (data.text(&[1]).unwrap_or_default(), data.number(&[2]).unwrap_or(0));
                return xtables::read_match(
                    &mut self.rule,
                    &name,
                    revision as u32,
                    data.bytes(&[3]).unwrap_or_default(),
                );
            }
            b"fib" => {
                const BY_DESTINATION: i32 = 1 << 1;
                self.rule.reads_destination |= data.number(&[3]).is_none_or(|flags| flags & BY_DESTINATION != 0);
            }
            b"hash" | b"inner" | b"rt" | b"socket" => self.rule.reads_destination = true,
            _ => self.rule.effects.extend(effect(name, data)),
        }
        Continue(())
    }

    fn load(&mut self, field: Field, data: Attributes<'_>) {
        self.loaded = data.number(&[1]).map(|register| Loaded { field, register, mask: None });
    }

    fn load_conntrack(&mut self, data: Attributes<'_>) {
        match data.number(&[2]) {
            Some(libc::NFT_CT_STATE) => self.load(Field::ConntrackState, data),
            Some(libc::NFT_CT_STATUS) => self.load(Field::ConntrackStatus, data),
            Some(libc::NFT_CT_DST | libc::NFT_CT_PROTO_DST | libc::NFT_CT_DST_IP | libc::NFT_CT_DST_IP6) => {
                self.rule.reads_dnat = true;
            }
            _ => {}
        }
    }

    fn load_payload(&mut self, data: Attributes<'_>) {
        const ETHERNET_HEADER: i32 = 14;
        let [base, start, length] = [2, 3, 4].map(|kind| data.number(&[kind]).unwrap_or(-1));
        let end = start.saturating_add(length);
        self.rule.reads_destination |= match base {
            libc::NFT_PAYLOAD_LL_HEADER => end > ETHERNET_HEADER,
            // IPv4's destination starts at 16, and IPv6's source runs from 8 to 24.
            libc::NFT_PAYLOAD_NETWORK_HEADER => end > if start == 8 && !self.ipv4 { 24 } else { 16 },
            libc::NFT_PAYLOAD_TRANSPORT_HEADER => start < 4 && end > 2,
            _ => true,
        };
        match (base, start, length) {
            (libc::NFT_PAYLOAD_NETWORK_HEADER, 9, 1) if self.ipv4 => self.load(Field::Protocol, data),
            (libc::NFT_PAYLOAD_NETWORK_HEADER, 16, _) if self.ipv4 => self.load(Field::Ipv4Destination, data),
            _ => {}
        }
    }

    fn compare(&mut self, loaded: Loaded<'_>, data: Attributes<'_>) -> ControlFlow<()> {
        let equal = match data.number(&[2]) {
            Some(libc::NFT_CMP_EQ) => true,
            Some(libc::NFT_CMP_NEQ) => false,
            _ => return Continue(()),
        };
        let value = data.bytes(&[3, 1]).unwrap_or_default();
        let mask = loaded.mask.and_then(|mask| u32_at(mask, 0)).unwrap_or(u32::MAX);
        let passes = |word: u32| u32_at(value, 0).is_none_or(|value| (word & mask == value) == equal);
        // The first byte, where the rule requires all of it to be so.
        let required =
            value.first().copied().filter(|_| equal && loaded.mask.is_none_or(|mask| mask.starts_with(&[0xff])));
        let harmless = match loaded.field {
            Field::ConntrackState => !LIVE_STATES.into_iter().any(passes),
            Field::Protocol => required.is_some_and(xtables::is_icmp),
            Field::Ipv4Destination => required == Some(127),
            Field::ConntrackStatus => {
                self.rule.requires_dnat |= passes(DST_NAT) && !passes(0);
                false
            }
            Field::Family => {
                self.ipv4 |= required == Some(libc::NFPROTO_IPV4 as u8);
                false
            }
        };
        if harmless { Break(()) } else { Continue(()) }
    }
}

/// What a `bitwise` expression leaves, if all that it does is to mask.
fn masked<'a>(loaded: Loaded<'a>, data: Attributes<'a>) -> Option<Loaded<'a>> {
    let (mask, xor) = (data.bytes(&[4, 1])?, data.bytes(&[5, 1])?);
    let register = data.number(&[2])?;
    (loaded.mask.is_none() && xor.iter().all(|&byte| byte == 0)).then_some(Loaded {
        register,
        mask: Some(mask),
        ..loaded
    })
}

/// The effect of an expression that is not a load, a test or a verdict. `None` for one that only computes or observes.
fn effect(name: &[u8], data: Attributes<'_>) -> Option<Effect> {
    const CT_ZONE: i32 = 17;
    Some(match name {
        b"byteorder" | b"connlimit" | b"counter" | b"flow_offload" | b"last" | b"limit" | b"log" | b"lookup"
        | b"numgen" | b"osf" | b"quota" | b"range" | b"tunnel" | b"xfrm" => return None,
        b"meta" if data.number(&[2]) == Some(libc::NFT_META_NFTRACE) => return None,
        b"reject" | b"synproxy" => Effect::Refuses,
        b"dup" | b"fwd" | b"queue" | b"tproxy" => Effect::Diverts,
        b"ct" if data.number(&[2]) == Some(CT_ZONE) => Effect::ChangesTracking,
        b"ct" | b"meta" => Effect::Marks,
        b"notrack" => Effect::Untracks,
        b"exthdr" | b"payload" => Effect::Rewrites,
        b"dynset" => Effect::Records,
        b"nat" if data.number(&[1]) == Some(libc::NFT_NAT_SNAT) => Effect::Masquerades,
        b"masq" => Effect::Masquerades,
        b"nat" | b"redir" => Effect::TranslatesDestination,
        b"objref" => return effect_of_object(data.number(&[1])),
        b"target" => return xtables::effect_of_target(&data.text(&[1])?, data.bytes(&[3]).unwrap_or_default()),
        _ => Effect::Unknown,
    })
}

/// By `NFT_OBJECT_*`. A rule that takes its object from a map does not give the type, and so may assign a helper.
fn effect_of_object(kind: Option<i32>) -> Option<Effect> {
    const COUNTER: i32 = 1;
    const QUOTA: i32 = 2;
    const HELPER: i32 = 3;
    const LIMIT: i32 = 4;
    const CONNECTION_LIMIT: i32 = 5;
    const TIMEOUT: i32 = 7;
    const EXPECTATION: i32 = 9;
    match kind {
        Some(COUNTER | QUOTA | LIMIT | CONNECTION_LIMIT) => None,
        Some(HELPER | EXPECTATION) | None => Some(Effect::AssignsHelper),
        Some(TIMEOUT) => Some(Effect::ChangesTracking),
        Some(_) => Some(Effect::Unknown),
    }
}
