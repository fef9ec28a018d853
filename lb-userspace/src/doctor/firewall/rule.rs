//! A netfilter rule, whichever back end it is in.

use crate::sys::netlink;

/// What the checks need to know of one rule.
pub struct Rule {
    /// Such as `nftables table inet filter`.
    pub table: String,
    pub chain: String,
    /// It accepts a packet because netfilter translated its destination.
    pub accepts_dnat: bool,
}

/// Whether the data of an iptables `conntrack` match says `--ctstate DNAT`.
pub fn matches_dnat_state(info: &[u8]) -> bool {
    const BY_STATE: u16 = 1;
    const DNAT: u16 = 1 << 7;
    // `match_flags`, `invert_flags` and `state_mask` of `struct xt_conntrack_mtinfo3`.
    let [matched, inverted, states] = [146, 148, 150].map(|offset| netlink::u16_at(info, offset).unwrap_or(0));
    matched & !inverted & BY_STATE != 0 && states & DNAT != 0
}
