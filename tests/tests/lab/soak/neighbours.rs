//! A bystander beside neighbours that take all they can, all at once.

use lb_tests::{Family::*, *};

use super::{AtomicBool, AtomicU64, Duration, SeqCst, StopOnDrop, setting, thread};

const FLOWS: usize = 2048;

/// Lookups of two exchanges each, on new sockets. Only the bystanders are promised answers.
fn flood(from: &Host, dns: &Service) {
    from.run(|| {
        for burst in 0..FLOWS / 8 {
            let dial = from.dial(dns.vip(Family::BOTH[burst % 2])).timeout(Duration::from_millis(100));
            for client in [(); 8].map(|()| dial.open(Protocol::Udp)) {
                drop((client.try_ask(), client.try_ask()));
            }
            // Bounds the rate.
            thread::sleep(Duration::from_millis(2));
        }
    });
}

/// Opens connections until one is refused, and keeps them.
fn hog(lab: &Lab, from: &Host, web: &Service, held: &mut Vec<Client>) {
    let before = lab.node(1).counters();
    while lab.node(1).counters().since(&before).drops(Reason::FlowTableFull) == 0 {
        let dial = from.dial(web.vip(V4)).timeout(Duration::from_millis(500));
        from.run(|| held.extend(std::iter::from_fn(|| dial.try_tcp().ok()).take(2 * FLOWS)));
        assert!(held.len() < 2 * FLOWS, "the table has no limit");
    }
}

/// One that is past a limit, one that the node has no room for, and one that makes its tables grow.
fn oversized(lab: &Lab) {
    let square = |number, side| Bulk { number, ports: side, external_ips: side, ..Bulk::SMALL };
    let objects = [square(1, 300), square(2, 200), square(3, 80)].map(|bulk| bulk.objects("n2")).concat();
    objects.iter().for_each(|object| lab.put(object));
    lab.sync();
    wait_until("one to wait for room", || lab.node(1).status()["refused"] == 1);
    objects.iter().rev().for_each(|object| lab.remove(object));
    lab.sync();
}

fn rolling(number: u32, replaced: u32) -> Bulk {
    Bulk { number: 100 + number, external_ips: 1, endpoints: 15, forwarding: "dsr", replaced, ..Bulk::SMALL }
}

/// Replaces a pod in each of many DSR Services, and flaps one whose new connections must each be answered at once.
fn rollout(lab: &Lab, round: u32, direct: &Service, pods: &[Pod]) {
    for number in 0..40 {
        lab.put(&rolling(number, round).slices("n2")[0]);
        direct.submit(|spec| spec.backends([&pods[number as usize % pods.len()]]));
        for family in Family::BOTH.repeat(3) {
            let client = lab.client().tcp(direct.vip(family));
            assert_eq!(retransmissions(&client), 0, "a DSR handshake lost a packet");
            client.finish();
        }
    }
}

fn pods_come_and_go(node: &Node, round: u32) {
    let far_end = node.plug_veths(&format!("crowd{round}-"), 100);
    node.wait_attached(&format!("crowd{round}-99"));
    drop(far_end);
    wait_until("the pods' hooks to go", || !node.status()["devices"].to_string().contains("crowd"));
}

#[test]
fn a_bystander_loses_nothing_beside_hostile_neighbours() {
    let options = Lab::builder().nodes(2).api_server().hook(Hook::Xdp).agent_flag("--max-flows", FLOWS);
    let lab = &options.agent_flag("--max-services", 1024).build();
    let (n1, rounds) = (lab.node(1), setting("ROUNDS", 1));
    let pods = &[lab.node(2).pod("a"), lab.node(2).pod("b")];
    let [flooder, greedy] = &["flooder", "greedy"].map(|name| lab.router().outsider(name));
    let [dns, web, quiet] =
        &["dns", "web", "quiet"].map(|name| lab.service(name).tcp(80).udp(80).backends(pods).submit());
    let direct = &lab.service("direct").tcp(80).annotation("fairlead.dev/forwarding", "dsr").backends(pods).submit();
    (0..40).flat_map(|number| rolling(number, 0).objects("n2")).for_each(|object| lab.put(&object));
    let mut bystander = Bystander::new(lab);
    let load = Load::ending_with(Ending::Reset, Family::BOTH.map(|family| (lab.client(), quiet.vip(family))));

    let mut held = Vec::new();
    let neighbours: [Box<dyn FnMut(u32) + Send>; 5] = [
        Box::new(|_| flood(flooder, dns)),
        Box::new(|_| hog(lab, greedy, web, &mut held)),
        Box::new(|_| oversized(lab)),
        Box::new(|round| rollout(lab, round, direct, pods)),
        Box::new(|round| pods_come_and_go(n1, round)),
    ];
    // Each goes on until the slowest has had its rounds.
    let (stop, unfinished) = (&AtomicBool::new(false), &AtomicU64::new(neighbours.len() as u64));
    let waits = bystander.waits_during(|| {
        thread::scope(|scope| {
            for mut neighbour in neighbours {
                scope.spawn(move || {
                    let _stop = StopOnDrop(stop);
                    for round in (1..).take_while(|_| !stop.load(SeqCst) && unfinished.load(SeqCst) > 0) {
                        neighbour(round);
                        unfinished.fetch_sub((u64::from(round) == rounds).into(), SeqCst);
                    }
                });
            }
        });
    });
    show(&format!("soak, hostile neighbours: {rounds} rounds, {} connections held by one; {waits:.0?}", held.len()));
    show(&format!("soak, hostile neighbours: refused {:?}", n1.counters().all_drops()));
    load.finish();
    // The suite shares its machine with other tests, so only the long form is timed.
    let longest = Duration::from_millis(setting("LONGEST_WAIT_MS", PATIENCE.as_millis() as u64));
    assert!(waits.change < longest, "the bystander waited longer than {longest:?}");
}
