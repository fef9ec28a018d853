//! Which network namespaces are this node's pods, for `socketLB: all`.
//!
//! Several nodes may share a cgroup, so a namespace counts only once a connection from it has come in by a pod's
//! device. Until then its sockets are noted here, and balanced per packet.

use super::Call;
use crate::kernel::{Skb, maps};

/// Sets a socket's cookie apart from a namespace's in [`maps::POD_SOCKETS`].
const SOCKET: u64 = 1 << 63;

#[inline(always)]
pub(super) fn is_known_pod<const V6: bool>(call: &Call<V6>) -> bool {
    let namespace = call.namespace();
    let known = maps::POD_SOCKETS.get_ptr(namespace).is_some();
    if !known {
        let _ = maps::POD_SOCKETS.insert(SOCKET | call.cookie(), namespace, 0);
    }
    known
}

/// At a pod's device: the namespace that this packet's socket was noted in is a pod of this node.
#[inline(always)]
pub fn learn_pod(skb: Skb) {
    if param!(pod_sockets) != 0
        && let Some(&mut namespace) = maps::value(maps::POD_SOCKETS.get_ptr_mut(SOCKET | skb.socket_cookie()))
    {
        let _ = maps::POD_SOCKETS.insert(namespace, 0, 0);
    }
}
