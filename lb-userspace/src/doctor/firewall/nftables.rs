//! nftables' rules, which include those of `iptables-nft`.

use std::io;

use netlink_packet_core::NlasIterator;

use super::rule::{Rule, matches_dnat_state};
use crate::sys::netlink::{self, NETFILTER_HEADER};

const GET_RULE: u16 = (libc::NFNL_SUBSYS_NFTABLES << 8 | libc::NFT_MSG_GETRULE) as u16;
/// Conntrack's status bit for a translated destination.
const IPS_DST_NAT: u32 = 1 << 5;

// Attributes, from `linux/netfilter/nf_tables.h`.
const RULE_TABLE: u16 = 1;
const RULE_CHAIN: u16 = 2;
const RULE_EXPRESSIONS: u16 = 4;
const EXPR_NAME: u16 = 1;
const EXPR_DATA: u16 = 2;
const CT_KEY: &[u16] = &[2];
const BITWISE_MASK: &[u16] = &[4, 1];
const CMP_OP: &[u16] = &[2];
const CMP_DATA: &[u16] = &[3, 1];
const IMMEDIATE_VERDICT: &[u16] = &[2, 2, 1];
const MATCH_NAME: &[u16] = &[1];
const MATCH_INFO: &[u16] = &[3];

pub fn rules() -> io::Result<Vec<Rule>> {
    netlink::list_netfilter(GET_RULE, parse)
}

pub(super) fn parse(message: &[u8]) -> Option<Rule> {
    let get = |kind| netlink::attribute(message, NETFILTER_HEADER, kind);
    let family = match i32::from(*message.first()?) {
        libc::NFPROTO_IPV4 => "ip",
        libc::NFPROTO_IPV6 => "ip6",
        libc::NFPROTO_INET => "inet",
        _ => return None,
    };
    let elements: Vec<_> = NlasIterator::new(get(RULE_EXPRESSIONS).unwrap_or_default()).flatten().collect();
    let expressions: Vec<_> = elements.iter().filter_map(|element| Expression::parse(element.value())).collect();
    let accepts = expressions.iter().any(|e| e.number("immediate", IMMEDIATE_VERDICT) == Some(libc::NF_ACCEPT));
    let by_match = expressions.iter().any(|e| {
        e.bytes("match", MATCH_NAME) == Some(b"conntrack\0")
            && e.bytes("match", MATCH_INFO).is_some_and(matches_dnat_state)
    });
    Some(Rule {
        table: format!("nftables table {family} {}", netlink::text(get(RULE_TABLE)?)),
        chain: netlink::text(get(RULE_CHAIN)?),
        accepts_dnat: accepts && (by_match || expressions.array_windows().any(requires_dnat_status)),
    })
}

/// `ct status dnat` is a load, a mask and a comparison.
fn requires_dnat_status([load, mask, compare]: &[Expression<'_>; 3]) -> bool {
    let has_bit =
        |bytes: Option<&[u8]>| bytes.and_then(|b| netlink::u32_at(b, 0)).is_some_and(|n| n & IPS_DST_NAT != 0);
    let equals = compare.number("cmp", CMP_OP) == Some(libc::NFT_CMP_EQ);
    load.number("ct", CT_KEY) == Some(libc::NFT_CT_STATUS)
        && has_bit(mask.bytes("bitwise", BITWISE_MASK))
        && equals == has_bit(compare.bytes("cmp", CMP_DATA))
}

struct Expression<'a> {
    name: String,
    data: &'a [u8],
}

impl<'a> Expression<'a> {
    fn parse(element: &'a [u8]) -> Option<Self> {
        let name = netlink::text(netlink::attribute(element, 0, EXPR_NAME)?);
        Some(Self { name, data: netlink::attribute(element, 0, EXPR_DATA)? })
    }

    /// The value at a path of nested attributes, if this expression is a `name`.
    fn bytes(&self, name: &str, path: &[u16]) -> Option<&'a [u8]> {
        netlink::nested((self.name == name).then_some(self.data)?, path)
    }

    fn number(&self, name: &str, path: &[u16]) -> Option<i32> {
        netlink::bytes_at(self.bytes(name, path)?, 0).map(i32::from_be_bytes)
    }
}
