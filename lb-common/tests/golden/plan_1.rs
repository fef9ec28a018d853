//! Plan layout 1: a generation's own tables, from which its successor takes the Services' numbers and DSR's history.

use lb_common::{
    host::{Live, Params, PortRange, address},
    observe::Trace,
    plan::{Cell, Frontend, HISTORY, List, REFUSED_ROW, Rows, Set},
};

#[test]
fn frontends() {
    assert_layout!(
        Frontend, 64, address: 0, kind: 16, port: 20, flags: 22, service: 24, idle: 28, affinity: 32,
        affinity_group: 36, internal: 40, external: 44, serving: 48, sources: 52, history: 56, note: 60,
    );
    assert_eq!([Frontend::DSR, Frontend::EJECTS, Frontend::REFUSES, Frontend::ENDS_HERE], [1, 2, 4, 8]);
    assert_eq!(Frontend::KIND_SHIFT, 12);
    let notes = [Frontend::NOTE_OWNER, Frontend::NOTE_PORT_NAME, Frontend::NOTE_INTERNAL, Frontend::NOTE_EXTERNAL];
    assert_eq!(notes, [0, 1, 2, 3]);
}

#[test]
fn the_arena() {
    assert_layout!(Cell, 24, endpoint: 0, weight_so_far: 20);
    assert_layout!(Set, 24, members: 0, weight: 4, refused: 8, rows: 12, silent: 16);
    assert_layout!(Rows, 24);
    assert_layout!(List, 24);
    assert_eq!((Cell::LOCAL, Cell::ADMITTED, REFUSED_ROW, HISTORY), (1, 1, 0xffff, 6));
}

#[test]
fn what_the_programs_know_of_their_node() {
    assert_layout!(
        Params, 56, seed: 0, secret: 8, hz: 16, flow_records: 20, flow_buckets: 24, old_records: 28, old_buckets: 32,
        express_lines: 36, frontend_buckets: 40, tunnel_port: 44, pod_sockets: 48, cpus: 52,
    );
    assert_layout!(
        Live, 16_464, plan_epoch: 0, route_epoch: 4, addresses: 8, tunnel_open: 12, namespace: 16, snat_ports: 24,
        node_ports: 40, bridges: 44, primary: 48, destinations: 80,
    );
    assert_eq!([address::LOCAL, address::NODE_PORT, address::POD, address::NODE], [1, 2, 4, 8]);
    assert_eq!(PortRange::new(0x1000, 0x10ff).0, 0x0100_1000);
}

#[test]
fn traces() {
    assert_layout!(Trace, 84, to: 0, backend: 40, frontend: 60, set: 64, path: 68, reason: 72, ifindex: 76, flags: 80);
    let flags = [Trace::KNOWN_FLOW, Trace::REPLY, Trace::INTERNAL, Trace::BY_AFFINITY, Trace::PASSED_OVER];
    assert_eq!(flags, [1, 2, 4, 8, 16]);
}
