//! When a flow keeps its backend and its port, and when it gives them up.

use std::{collections::BTreeSet, net::SocketAddr};

use lb_common::{
    flow::{State, Word},
    table::{Table, records_for},
};
use lb_tests::{Family::V4, Protocol::Tcp, testbed::*};

use super::{answers::*, paths::*, scene::*};

#[test]
fn a_flow_stands_as_long_as_it_should() {
    tell![
        tcp_goes_through_its_states,
        only_a_later_packet_disowns_a_reset,
        established_tcp_never_moves_and_udp_does,
        a_udp_flow_stays_with_a_backend_that_only_drains,
        a_syn_on_a_closed_flow_picks_again,
        a_port_in_time_wait_is_kept_for_its_own_client,
        a_repeated_syn_keeps_its_backend,
        an_unanswered_syn_keeps_its_backend_and_tries_another_port,
        a_syn_on_an_established_flow_moves_it_only_if_the_backend_is_silent,
        a_new_syn_never_reaches_a_backend_that_has_left,
        tcp_with_no_flow_opens_none,
        idle_flows_expire,
        only_the_newcomer_is_refused_a_port,
        a_closed_flow_gives_up_its_port,
        a_port_that_has_only_just_closed_is_taken_last,
        no_snat_port_is_zero_or_the_tunnels,
        a_cached_flow_still_sees_its_end,
        a_bare_ack_for_a_syn_leaves_the_tuple_to_the_older_connection,
    ];
}

#[test]
fn no_handshake_is_evicted_from_a_half_empty_table() {
    let mut bed = Testbed::new();
    bed.apply("web", [frontend(Tcp, VIP.at(V4, 80), &[remote(REMOTE_POD.at(V4, 80))])]);
    let (table, now) = (bed.table(), bed.now());
    // Stretches of young, half-open flows between stretches of free records.
    for record in (0..records_for(bed.settings.tables.flows)).filter(|id| id & 8 == 0).flat_map(|id| table.record(id)) {
        assert!(record.seize(Word(record.word.get())));
        record.touched.set(now as u32);
        record.release(State(State::LIVE), now + 1_000_000);
    }
    for port in 1..=200 {
        let syn = Packet::tcp(CLIENT.at(V4, port), VIP.at(V4, 80), SYN);
        assert_eq!(bed.run(TcIngress, &ETH0, &ETH0.arriving(&syn.bytes())).verdict, Verdict::Sent);
    }
    assert_eq!((bed.totals().flows_opened, bed.totals().flows_evicted), (200, 0));
}

/// The story's frontend, with one backend at this port of the remote pod.
fn serve(scene: &mut Scene, port: u16) -> Path {
    let address = scene.serve(&[remote(scene.at(REMOTE_POD, port))], |_| {});
    Path { frontend: (dual(203, 0, 113, 2), address.port()), backend: (REMOTE_POD, port), ..NAT }
}

fn play(scene: &Scene, legs: &[Leg], packets: &[(usize, u8)]) {
    packets.iter().for_each(|&(side, flags)| legs[side].check(scene, &legs[side].packet(scene).flagged(flags)));
}

#[track_caller]
fn destination(scene: &Scene, leg: &Leg, packet: &Packet) -> SocketAddr {
    ends(&leg.send(scene, &packet.bytes()).frame).1
}

const CLOSINGS: [&[(usize, u8)]; 4] =
    [&[(0, FIN | ACK), (1, FIN | ACK), (0, ACK)], &[(1, FIN | ACK), (0, FIN | ACK)], &[(0, RST)], &[(1, RST | ACK)]];

/// After so many of [`CLOSINGS`]. The first two leave a backend in TIME_WAIT, whose port stays taken.
#[track_caller]
fn assert_one_flow_after(scene: &Scene, closings: usize) {
    let (mut states, lingering) = (scene.states(), if scene.tcp() { closings.min(2) } else { 0 });
    states.sort_unstable();
    assert_eq!(states, [vec!["closed"; lingering], vec!["established"]].concat());
}

fn tcp_goes_through_its_states(scene: &mut Scene) {
    if !scene.tcp() {
        return;
    }
    for path in [&POD_TO_REMOTE, &DNAT, &NAT, &DSR_OUT, &FOREIGN] {
        scene.forget();
        let legs = path.start(scene);
        for (side, flags, state) in [
            (0, ACK, "new"),
            (1, SYN | ACK, "replied"),
            (0, ACK, "established"),
            (1, FIN | ACK, "closing"),
            (0, ACK, "closing"),
            (0, FIN | ACK, "closed"),
            (1, ACK, "closed"),
        ] {
            play(scene, &legs, &[(side, flags)]);
            assert_eq!(scene.states(), [state], "{}: after {flags:#x} from side {side}", path.name);
        }
    }
}

fn only_a_later_packet_disowns_a_reset(scene: &mut Scene) {
    if !scene.tcp() {
        return;
    }
    for (path, side) in [&POD_TO_REMOTE, &DNAT, &NAT, &FOREIGN].into_iter().flat_map(|path| [(path, 0), (path, 1)]) {
        scene.forget();
        let legs = path.establish(scene);
        play(scene, &legs, &[(side, RST)]);
        scene.stop_the_clock_for(30);
        play(scene, &legs, &[(side, ACK)]);
        assert_eq!(scene.states(), ["closed"], "{}: after a packet that side {side}'s reset overtook", path.name);
        // Anyone could have forged it, and this shows that someone did.
        scene.age(31);
        play(scene, &legs, &[(side, ACK)]);
        assert_eq!(scene.states(), ["established"], "{}: after side {side} has gone on", path.name);
    }
}

fn established_tcp_never_moves_and_udp_does(scene: &mut Scene) {
    let legs = serve(scene, 1).establish(scene);
    let moved = serve(scene, 2);
    if scene.tcp() {
        play(scene, &legs, &[(0, ACK), (1, ACK)]);
        scene.bed.apply("story", []);
        return play(scene, &legs, &[(0, ACK), (1, ACK)]);
    }
    moved.establish(scene);
    let late = legs[1].packet(scene);
    assert_eq!(scene.arrive(&ETH0, &late), passed(ETH0.arriving(&late.bytes())), "the old backend is still heard");
    let packet = legs[0].packet(scene);
    scene.serve(&[], |_| {});
    assert_eq!(scene.arrive(&ETH0, &packet), answered(Reason::NoBackend, &ETH0, &refusal(&packet)));
    serve(scene, 3).establish(scene);
    scene.bed.apply("story", []);
    assert_eq!(scene.arrive(&ETH0, &packet), passed(ETH0.arriving(&packet.bytes())));
    assert_eq!(scene.states(), [""; 0]);
}

fn a_udp_flow_stays_with_a_backend_that_only_drains(scene: &mut Scene) {
    let legs = serve(scene, 1).establish(scene);
    let both = [1, 2].map(|port| scene.at(REMOTE_POD, port));
    scene.serve(&[remote(both[1])], |frontend| frontend.serving = both.into());
    play(scene, &legs, &[(0, ACK), (1, ACK)]);
}

fn a_syn_on_a_closed_flow_picks_again(scene: &mut Scene) {
    let mut legs = serve(scene, 100).establish(scene);
    for (port, closing) in (1..).zip(CLOSINGS) {
        play(scene, &legs, closing);
        legs = serve(scene, port).establish(scene);
        assert_one_flow_after(scene, port.into());
    }
}

/// Another client's timestamps could look old to the backend, which would then turn its first SYN away.
fn a_port_in_time_wait_is_kept_for_its_own_client(scene: &mut Scene) {
    if !scene.tcp() {
        return;
    }
    scene.bed.edit_host(|host| host.snat_ports = vec![2000..=2001]);
    let evicted = scene.bed.totals().flows_evicted;
    for newcomer in 10..18 {
        scene.forget();
        let first = serve(scene, 1).establish(scene);
        play(scene, &first, CLOSINGS[1]);
        let elsewhere = serve(scene, 2).establish(scene);
        play(scene, &elsewhere, CLOSINGS[1]);
        let path = serve(scene, 1);
        let other = Path { client: (CLIENT, FIRST_PORT + newcomer), ..path }.establish(scene);
        assert_ne!(other[0].after.0, first[0].after.0);
        assert_eq!(path.establish(scene)[0].after.0, first[0].after.0);
    }
    assert_eq!(scene.bed.totals().flows_evicted, evicted);
}

fn a_repeated_syn_keeps_its_backend(scene: &mut Scene) {
    if !scene.tcp() {
        return;
    }
    let legs = serve(scene, 1).start(scene);
    serve(scene, 2);
    play(scene, &legs, &[(0, SYN), (1, SYN | ACK)]);
    scene.age(3);
    play(scene, &legs, &[(0, SYN)]);
    let another = legs[0].packet(scene).flagged(SYN).numbered(7);
    assert_eq!(destination(scene, &legs[0], &another).port(), 2);
}

fn an_unanswered_syn_keeps_its_backend_and_tries_another_port(scene: &mut Scene) {
    if !scene.tcp() {
        return;
    }
    let legs = serve(scene, 1).start(scene);
    serve(scene, 2);
    let syn = legs[0].packet(scene).flagged(SYN).bytes();
    scene.age(3);
    let (source, backend) = ends(&legs[0].send(scene, &syn).frame);
    assert!(backend == legs[0].backend && source != legs[0].after.0, "{source} to {backend}");

    // The first port stays taken, but leads to the client no more.
    scene.age(110);
    assert_eq!(scene.states().len(), 2);
    let late = legs[1].packet(scene).flagged(SYN | ACK);
    assert_eq!(scene.arrive(&ETH0, &late), passed(ETH0.arriving(&late.bytes())));
}

fn a_syn_on_an_established_flow_moves_it_only_if_the_backend_is_silent(scene: &mut Scene) {
    if !scene.tcp() {
        return;
    }
    let legs = serve(scene, 1).establish(scene);
    // The first backend stays in the Service, though this client would now get the second.
    let [first, second] = [1, 2].map(|port| [remote(scene.at(REMOTE_POD, port))]);
    scene.serve(&second, |frontend| frontend.internal = choice(&first).into());
    let syn = legs[0].packet(scene).flagged(SYN).numbered(7);
    for _ in 0..2 {
        legs[0].check(scene, &syn);
        play(scene, &legs, &[(1, ACK)]);
        scene.age(1);
    }
    legs[0].check(scene, &syn);
    scene.age(1);
    assert_eq!(destination(scene, &legs[0], &syn).port(), 2);
}

fn a_new_syn_never_reaches_a_backend_that_has_left(scene: &mut Scene) {
    if !scene.tcp() {
        return;
    }
    let legs = serve(scene, 1).establish(scene);
    serve(scene, 2);
    play(scene, &legs, &[(0, SYN)]);
    assert_eq!(destination(scene, &legs[0], &legs[0].packet(scene).flagged(SYN).numbered(7)).port(), 2);
}

/// It goes on to the stack, where conntrack may know it from before Fairlead came.
fn tcp_with_no_flow_opens_none(scene: &mut Scene) {
    for flags in [ACK, SYN | ACK, SYN | RST, FIN | ACK, RST, 0] {
        for path in [&POD_TO_REMOTE, &DNAT, &NAT] {
            let [from, to] = [path.client, path.frontend].map(|(address, port)| scene.at(address, port));
            let device = path.request.0.device();
            scene.assert_untouched(path.name, device, &device.arriving(&Packet::tcp(from, to, flags).bytes()));
        }
    }
    assert_eq!(scene.states(), [""; 0]);
}

fn idle_flows_expire(scene: &mut Scene) {
    let handshake = [(1, SYN | ACK), (0, ACK)];
    let cases = match scene.tcp() {
        true => vec![
            (vec![], 120),
            (handshake[..1].into(), 60),
            ([&handshake, CLOSINGS[0]].concat(), 60),
            ([&handshake, CLOSINGS[2]].concat(), 60),
        ],
        false => vec![(vec![], 120), (handshake.into(), 120)],
    };
    for (packets, seconds) in cases {
        let legs = NAT.start(scene);
        play(scene, &legs, &packets);
        scene.age(seconds - 10);
        assert_eq!(scene.states().len(), 1, "{packets:?}");
        scene.age(10 + seconds / 16 + 1);
        let late = legs[1].packet(scene);
        assert_eq!(scene.arrive(&ETH0, &late), passed(ETH0.arriving(&late.bytes())), "{packets:?}");
    }
    // Traffic in either direction keeps both alive.
    let address = scene.serve(&[remote(scene.at(REMOTE_POD, 1))], |frontend| {
        frontend.options.idle_timeout = Some(std::time::Duration::from_secs(200));
    });
    let legs =
        Path { frontend: (dual(203, 0, 113, 2), address.port()), backend: (REMOTE_POD, 1), ..NAT }.establish(scene);
    for side in [0, 0, 1, 1, 0, 1] {
        scene.age(150);
        play(scene, &legs, &[(side, ACK)]);
    }
    scene.age(214);
    assert_eq!(scene.states(), [""; 0]);
}

/// Past the privileged ports, which SNAT keeps apart.
const FIRST_PORT: u16 = 10_000;

fn from_port(number: u16) -> Path {
    Path { client: (CLIENT, FIRST_PORT + number), ..NAT }
}

fn only_the_newcomer_is_refused_a_port(scene: &mut Scene) {
    scene.bed.edit_host(|host| host.snat_ports = vec![2000..=2031, 3000..=3015, 4000..=4014, 5000..=5000]);
    // A lookup would give its port up.
    let flows: Vec<_> =
        (1..=64).map(|port| from_port(port).establish(scene)).inspect(|_| scene.make_streams()).collect();
    let ports: BTreeSet<_> = flows.iter().map(|legs| legs[0].after.0.port()).collect();
    assert!(ports.into_iter().eq(scene.bed.facts.snat_ports.iter().cloned().flatten()));
    scene.age(30);
    let newcomer = scene.opening(scene.at(CLIENT, FIRST_PORT + 65), scene.at(NODE, 30_080));
    assert_eq!(scene.arrive(&ETH0, &newcomer), dropped(Reason::PortsExhausted));
    flows.iter().for_each(|legs| play(scene, legs, &[(1, ACK), (0, ACK)]));
    // Ports are counted for each backend.
    serve(scene, 1).establish(scene);
}

fn a_closed_flow_gives_up_its_port(scene: &mut Scene) {
    scene.bed.edit_host(|host| host.snat_ports = vec![2000..=2001]);
    let held = from_port(100).establish(scene);
    for (port, closing) in (1..).zip(CLOSINGS) {
        let legs = from_port(port).establish(scene);
        play(scene, &legs, closing);
        if !scene.tcp() {
            for _ in 0..2 {
                scene.age(65);
                play(scene, &held, &[(0, ACK)]);
            }
        }
    }
    // So does one that has been half open for a while.
    from_port(50).start(scene);
    scene.age(3);
    from_port(51).establish(scene);
    play(scene, &held, &[(1, ACK), (0, ACK)]);
}

/// Its last ACK may still be on the way.
fn a_port_that_has_only_just_closed_is_taken_last(scene: &mut Scene) {
    if !scene.tcp() {
        return;
    }
    scene.bed.edit_host(|host| host.snat_ports = vec![2000..=2001]);
    for newcomer in 10..18 {
        scene.forget();
        let [early, late] = [1, 2].map(|port| from_port(port).establish(scene));
        play(scene, &early, CLOSINGS[0]);
        scene.age(2);
        play(scene, &late, &CLOSINGS[0][..2]);
        assert_eq!(from_port(newcomer).start(scene)[0].after.0, early[0].after.0);
    }
}

fn no_snat_port_is_zero_or_the_tunnels(scene: &mut Scene) {
    for ports in [vec![], vec![TUNNEL_PORT..=TUNNEL_PORT]] {
        scene.bed.edit_host(|host| host.snat_ports = ports);
        let packet = scene.opening(scene.at(CLIENT, 40_000), scene.at(NODE, 30_080));
        assert_eq!(scene.arrive(&ETH0, &packet), dropped(Reason::PortsExhausted));
    }
}

/// XDP keeps busy flows in a cache of its own.
fn a_cached_flow_still_sees_its_end(scene: &mut Scene) {
    let busy = [(0, ACK), (1, ACK)].repeat(4);
    let mut legs = serve(scene, 100).establish(scene);
    for (port, closing) in (1..).zip(CLOSINGS) {
        play(scene, &legs, &busy);
        play(scene, &legs, closing);
        let late = legs[1].packet(scene);
        legs = serve(scene, port).establish(scene);
        assert_eq!(scene.arrive(&ETH0, &late), passed(ETH0.arriving(&late.bytes())));
    }
    play(scene, &legs, &busy);
    play(scene, &legs, &[(0, RST)]);
    scene.age(1);
    play(scene, &legs, &[(0, ACK)]);
    assert_one_flow_after(scene, CLOSINGS.len());
}

fn a_bare_ack_for_a_syn_leaves_the_tuple_to_the_older_connection(scene: &mut Scene) {
    if !scene.tcp() {
        return;
    }
    let legs = POD_TO_REMOTE.start(scene);
    play(scene, &legs, &[(1, ACK)]);
    assert_eq!(legs[0].send(scene, &legs[0].packet(scene).flagged(RST).bytes()), dropped(Reason::PortClash));
    let challenge = VETH_A.leaving(&legs[1].packet(scene).bytes());
    let repeat = legs[0].send(scene, &legs[0].packet(scene).flagged(SYN).bytes());
    assert_ne!(ends(&repeat.frame).0, legs[0].after.0);
    assert_eq!(scene.egress(&VETH_A, &challenge), passed(challenge.clone()));
}
