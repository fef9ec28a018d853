//! What every layout and every node shares: addresses, tuples, drop codes and the DSR tunnel.

use std::net::SocketAddr;

use lb_common::{
    observe::{Hook, Reason},
    tunnel,
    tuple::{Endpoint, Kind, TCP, Tuple, UDP},
};

#[test]
fn tuples() {
    assert_layout!(Endpoint, 20, address: 0, port: 16, flags: 18);
    assert_layout!(Tuple, 40, src: 0, dst: 16, ports: 32, kind: 36);
    let [from, to] = ["192.0.2.1:258", "192.0.2.2:80"].map(|end| end.parse::<SocketAddr>().unwrap().into());
    let address = |last| [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 255, 255, 192, 0, 2, last];
    let bytes = [&address(1)[..], &address(2), &[1, 2, 0, 80], &[6, 0, 0, 0]].concat();
    assert_eq!(bytemuck::bytes_of(&Tuple::new(from, to, Kind::new(false, TCP))), bytes);
    assert_eq!(Kind::new(true, UDP).0, 0x111);
}

#[test]
fn hooks_and_drop_codes() {
    assert_eq!([Hook::Xdp, Hook::TcIngress, Hook::TcEgress, Hook::Socket].map(|hook| hook as u32), [0, 1, 2, 3]);
    let names = "no_backend no_local_backend refused_share source_not_allowed undefined_port flow_table_full \
                 ports_exhausted flow_race no_flow no_route no_source_address ttl_expired too_big fragment_unmatched \
                 tunnel_source tunnel_backend tunnel_malformed second_chance_miss rewrite_failed backend_unreachable";
    for (name, code) in names.split(' ').zip(1..) {
        assert_eq!(Reason::from_code(code).map(|reason| (reason.name(), reason as u32)), Some((name, code)));
    }
}

#[test]
fn the_dsr_tunnel() {
    let preamble = |v6| tunnel::preamble(v6).map(u32::to_ne_bytes);
    assert_eq!(preamble(false), [[3, 0x40, 0x08, 0x00], [0; 4], [0xff, 0xfa, 0x81, 2]]);
    assert_eq!(preamble(true), [[6, 0x40, 0x86, 0xdd], [0; 4], [0xff, 0xfa, 0x81, 5]]);
    assert_eq!((tunnel::overhead(false), tunnel::overhead(true), tunnel::ONLY_IF_KNOWN), (48, 80, 1));
}
