//! State layout 1: the maps that outlive an agent.

use lb_common::{
    express::{Line, lines_for},
    flow::{Path, Record, Side, State, Traits, Upper, Word},
    host::{Device, resize},
    index::{Bucket, Entry},
    memory::{Affinity, AffinityKey, FirstFragment, FragmentKey, Health, HealthKey, SocketKey, SocketRoute},
    observe::{DropEvent, Totals},
    table::{Place, buckets_for, records_for},
    traffic::{Count, Row, counts_for, position},
    tuple::{Kind, UDP},
};

#[test]
fn flow_records() {
    assert_layout!(Record, 64, word: 0, sides: 8, traits: 32, service: 36, idle: 40, mark: 44, hops: 48, touched: 56, opened: 60);
    assert_layout!(Side, 12, src: 0, dst: 4, ports: 8);
    assert_layout!(Upper, 48);

    assert_eq!([Path::DNAT, Path::SNAT, Path::HAIRPIN, Path::DSR, Path::FOREIGN].map(|path| path.0), [1, 2, 3, 4, 5]);
    assert_eq!(Traits::new(Kind::new(true, UDP), Path::DSR, 0).0, 0x0004_0111);
    assert_eq!([Traits::WATCHED, Traits::CLAMPED], [0x0100_0000, 0x0200_0000]);
}

#[test]
fn flow_states() {
    assert_eq!([State::LIVE, State::BUSY, State::REPLIED, State::ESTABLISHED], [1, 2, 4, 8]);
    assert_eq!([State::FINISHED, State::RESET, State::DOUBTED], [0x10, 0x40, 0x100]);
    assert_eq!([State::OPEN.0, State::WRITING.0], [0xd, 0x202]);

    let word = Word(0x1234_5678_9abc_d00d);
    assert_eq!((word.deadline(), word.state()), (0x12_3456_789a, State::OPEN));
    assert_eq!(word.seized().0, 0xbce002);
}

#[test]
fn the_flow_index_and_cache() {
    assert_layout!(Bucket, 64);
    assert_layout!(Line, 64);
    assert_eq!((Entry::UNUSED.0, Entry::REMOVED.0, Place::new(5, 1).0), (0, 1, 11));
    assert_eq!([records_for(1001), buckets_for(1001), lines_for(1001)], [1126, 501, 251]);
    assert_eq!([resize::ATTACHING, resize::COPYING, resize::DONE], [0, 1, 2]);
}

#[test]
fn affinities_sockets_fragments_and_health() {
    assert_layout!(AffinityKey, 20, client: 0, group: 16);
    assert_layout!(Affinity, 24, backend: 0, used: 20);
    assert_layout!(SocketRoute, 48, frontend: 0, backend: 20, written: 40, writer: 44);
    assert_layout!(SocketKey, 32, cookie: 0, end: 8, role: 28);
    assert_eq!([SocketKey::FRONTEND, SocketKey::BACKEND, SocketKey::CONNECTED], [0, 1, 2]);
    assert_layout!(FragmentKey, 40, src: 0, dst: 16, id: 32, protocol: 36);
    assert_layout!(FirstFragment, 8, ports: 0, seen: 4);
    assert_layout!(HealthKey, 24, backend: 0, service: 20);
    assert_layout!(Health, 16, trial_at: 0, backoff: 8, failures: 12);
}

#[test]
fn devices() {
    assert_layout!(Device, 44, addresses: 0, mtu: 32, mac: 36, flags: 42);
    assert_eq!([Device::OUTSIDE, Device::OVERLAY, Device::POD, Device::ETHERNET], [1, 2, 4, 8]);
    assert_eq!([Device::XDP_TRANSMIT, Device::BRIDGE, Device::NEEDS_ROUTE], [0x10, 0x20, 0x40]);
}

#[test]
fn counters() {
    assert_layout!(Totals, 320, packets: 0, flows_opened: 32, flows_evicted: 40, retries: 48, second_chances: 56, drops: 64);
    assert_layout!(DropEvent, 56, tuple: 0, reason: 40, hook: 44, ifindex: 48);
    assert_layout!(Count, 16, events: 0, bytes: 8);
    assert_eq!([Row::REQUESTS, Row::REPLIES, Row::FLOWS].map(|row| position(300, row, 1, 4)), [3884, 4140, 4396]);
    assert_eq!(counts_for(300, 4), 6144);
}
