//! The hashes that place stored entries, and those that two nodes must agree on.

use std::net::SocketAddr;

use lb_common::{
    hash::{CLUSTER_SEED, Hash},
    index::Entry,
    tuple::{Kind, TCP, Tuple, UDP},
};

const SEED: u64 = 0x0123_4567_89ab_cdef;

/// TCP and UDP in IPv4, then in IPv6.
fn tuples() -> [Tuple; 4] {
    let v4 = ["198.18.1.2:40000", "203.0.113.1:80"];
    let v6 = ["[2001:db8:c:1:2:3:4:5]:40000", "[2001:db8:f:6:7:8:9:a]:80"];
    [(v4, TCP), (v4, UDP), (v6, TCP), (v6, UDP)].map(|(ends, protocol)| {
        let [from, to] = ends.map(|end| end.parse::<SocketAddr>().unwrap());
        Tuple::new(from.into(), to.into(), Kind::new(to.is_ipv6(), protocol))
    })
}

#[test]
fn the_tuple_hash() {
    let hashes = tuples().map(|tuple| Hash::tuple(SEED, &tuple).0);
    assert_eq!(hashes, [0x848c_413c_9b42_2152, 0xe662_f01a_15eb_229c, 0x134e_92ec_037d_b093, 0x16b8_19ce_3333_3304]);
    assert_eq!(Entry::new(Hash(hashes[0]), 0x12_3456).0, 0xc912_3456);
}

#[test]
fn the_frontend_hash() {
    let hashes = tuples().map(|tuple| Hash::frontend(SEED, &tuple.dst, tuple.ports.dst(), tuple.kind).0);
    assert_eq!(hashes, [0xea95_fd95_7a50_2895, 0xf5ef_b95d_e140_4d1a, 0x4b53_09fe_a18c_2bbb, 0xe709_758f_eba4_0847]);
}

#[test]
fn the_rows_of_the_consistent_hash() {
    assert_eq!(CLUSTER_SEED.to_be_bytes(), *b"fairlead");
    let rows = tuples().map(|tuple| [509, 65_521].map(|rows| Hash::tuple(CLUSTER_SEED, &tuple).below(rows)));
    assert_eq!(rows, [[112, 14472], [314, 40498], [467, 60215], [499, 64275]]);
}
