//! The programs on two CPUs at once, on the same flows, while the agent changes their tables.

use std::{
    net::SocketAddr,
    sync::{
        Arc, RwLock,
        atomic::{AtomicBool, AtomicU32, Ordering::SeqCst},
    },
    thread,
    time::Duration,
};

use lb_common::{
    flow::Path,
    index::{Bucket, Entry},
    table::{Place, Table},
};
use lb_tests::{Family, Protocol::*, testbed::*, wait_until};
use lb_userspace::plan::Frontend;
use nix::{
    sched::{CpuSet, sched_getaffinity, sched_setaffinity},
    unistd::Pid,
};
use rand::{RngExt, SeedableRng, rngs::StdRng};

/// Runs `work` on each of two CPUs, given its number, and `meanwhile` here. The flag goes up when any of them ends.
fn on_two_cpus(work: impl Fn(usize, &AtomicBool) + Sync, meanwhile: impl FnOnce(&AtomicBool)) {
    struct Raise<'a>(&'a AtomicBool);
    impl Drop for Raise<'_> {
        fn drop(&mut self) {
            self.0.store(true, SeqCst);
        }
    }
    let allowed = sched_getaffinity(Pid::from_raw(0)).unwrap();
    let cpus: Vec<_> = (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu).unwrap()).take(2).collect();
    assert_eq!(cpus.len(), 2, "this test needs two CPUs");
    let (work, over) = (&work, &AtomicBool::new(false));
    thread::scope(|scope| {
        for (number, cpu) in cpus.into_iter().enumerate() {
            scope.spawn(move || {
                let (_raise, mut only) = (Raise(over), CpuSet::new());
                only.set(cpu).unwrap();
                sched_setaffinity(Pid::from_raw(0), &only).unwrap();
                work(number, over);
            });
        }
        let _raise = Raise(over);
        meanwhile(over);
    });
}

const SERVICES: u16 = 4;

/// A client's number says which family and Service it uses, and each Service has a backend of its own.
fn ends_of(client: u16) -> [SocketAddr; 3] {
    let (family, service) = (Family::BOTH[usize::from(client & 1)], client / 2 % SERVICES);
    // Past the privileged ports, which SNAT keeps apart.
    [CLIENT.at(family, 1024 + client), VIP.at(family, 80 + service), REMOTE_POD.at(family, 8080 + service)]
}

fn frontends() -> impl Iterator<Item = Frontend> {
    (0..2 * SERVICES).map(ends_of).map(|[_, address, backend]| frontend(Tcp, address, &[remote(backend)]))
}

/// Through XDP on the first CPU, and TC on the second.
fn send(programs: &Programs, cpu: usize, frame: &[u8]) -> Outcome {
    match (cpu == 0).then(|| programs.run(Xdp, &ETH0, frame, Extras::default())) {
        Some(outcome) if outcome.verdict != Verdict::Pass => outcome,
        _ => programs.run(TcIngress, &ETH0, frame, Extras::default()),
    }
}

/// An established flow: a frame of each direction, and what it must become.
struct Held([(Vec<u8>, Outcome); 2]);

impl Held {
    fn establish(programs: &Programs, cpu: usize, client: u16) -> Self {
        let [client, frontend, backend] = ends_of(client);
        let frame = |from, to, flags| ETH0.arriving(&Packet::tcp(from, to, flags).bytes());
        let first = send(programs, cpu, &frame(client, frontend, SYN));
        assert_eq!(first.verdict, Verdict::Sent, "the SYN of {client}");
        let source = ends(&first.frame).0;
        assert_eq!(send(programs, cpu, &frame(backend, source, SYN | ACK)).verdict, Verdict::Sent, "to {client}");
        let directions = [((client, frontend), (source, backend)), ((backend, source), (frontend, client))];
        let held = Self(directions.map(|((from, to), after)| {
            let output = ETH0.leaving(&Packet::tcp(after.0, after.1, ACK).hopped().bytes());
            (frame(from, to, ACK), Outcome { verdict: Verdict::Sent, frame: output })
        }));
        held.check(programs, cpu);
        held
    }

    fn check(&self, programs: &Programs, cpu: usize) {
        self.0.iter().for_each(|(input, output)| assert_eq!(send(programs, cpu, input), *output, "{:?}", ends(input)));
    }
}

/// Each tuple leads to its own flow, so none is held twice, and the index holds nothing else.
fn audit(bed: &Testbed) -> usize {
    let (table, mut sides) = (bed.table(), 0);
    for flow in table.flows(0) {
        assert_ne!(flow.traits.path(), Path::DSR);
        for (side, tuple) in (0..).zip([flow.request, flow.reply]) {
            assert_eq!(table.find(&tuple, 0).map(|found| found.place), Some(Place::new(flow.id, side)), "{flow:?}");
            sides += 1;
        }
    }
    let index = bed.reader.maps().whole::<Bucket>("FLOW_INDEX").unwrap();
    let entries = index.values().iter().flat_map(|bucket| &bucket.0).filter(|slot| !Entry(slot.get()).is_free());
    assert_eq!(entries.count(), sides, "the index has entries that belong to no flow");
    sides / 2
}

/// Newcomers fight over the last few records, and over the last few ports.
#[test]
fn racing_newcomers_harm_no_established_flow_and_leak_nothing() {
    let mut bed = Testbed::with(|settings| settings.tables.flows = 64);
    bed.apply("web", frontends());
    let mut held = Vec::new();
    for (established, ports, newcomers) in [(32, 6, 32), (48, 1000, 64), (56, 1000, 4), (62, 1000, 16)] {
        bed.edit_host(|host| host.snat_ports = vec![2000..=2000 + ports - 1]);
        while held.len() < established {
            // The search for a record is short and random, so the last few take some finding.
            let number = held.len() as u16 + 1;
            let [client, frontend, _] = ends_of(number);
            let syn = ETH0.arriving(&Packet::tcp(client, frontend, SYN).bytes());
            wait_until("room for a flow", || send(&bed.programs, 0, &syn).verdict == Verdict::Sent);
            held.push(Held::establish(&bed.programs, 0, number));
        }
        let frames: Vec<_> = (1000..1000 + newcomers)
            .flat_map(|client| [(SYN, 1), (SYN, 2), (SYN, 3), (RST, 2)].map(|packet| (ends_of(client), packet)))
            .map(|([client, frontend, backend], (flags, sequence))| {
                (ETH0.arriving(&Packet::tcp(client, frontend, flags).numbered(sequence).bytes()), backend)
            })
            .collect();
        let programs = &*bed.programs;
        let fight = |cpu, over: &AtomicBool| {
            let mut random = StdRng::seed_from_u64(cpu as u64);
            for round in (0..4000).take_while(|_| !over.load(SeqCst)) {
                // In a burst, so that both CPUs spend most of their time in the programs.
                let burst: Vec<_> = (0..16).map(|_| &frames[random.random_range(0..frames.len())]).collect();
                let outcomes: Vec<_> = burst.iter().map(|(frame, _)| send(programs, cpu, frame)).collect();
                for ((_, backend), outcome) in
                    burst.into_iter().zip(outcomes).filter(|it| it.1.verdict == Verdict::Sent)
                {
                    let (source, destination) = ends(&outcome.frame);
                    assert_eq!(destination, *backend);
                    assert!((2000..2000 + ports).contains(&source.port()), "sent from {source}");
                }
                held[round % held.len()].check(programs, cpu);
            }
        };
        on_two_cpus(fight, |over| {
            while !over.load(SeqCst) {
                thread::sleep(Duration::from_millis(10));
            }
        });
        held.iter().for_each(|flow| flow.check(programs, 0));
        assert!(audit(&bed) >= established);
    }
    let totals = bed.totals();
    let [exhausted, races] = [Reason::PortsExhausted, Reason::FlowRace].map(|reason| totals.drops[reason as usize]);
    println!(
        "{} opened, {} evicted, {exhausted} without a port, {races} lost races",
        totals.flows_opened, totals.flows_evicted
    );
    assert!(totals.flows_evicted > 0 && exhausted > 0);
}

#[test]
fn flows_open_and_carry_on_while_the_table_changes_size() {
    let mut bed = Testbed::with(|settings| settings.tables.flows = 2048);
    bed.apply("web", frontends());
    let held = [(); 2].map(|()| RwLock::new(Vec::<Held>::new()));
    for (step, flows) in [(1, 16_384), (2, 8192)] {
        let attached = [(); 2].map(|()| RwLock::new(Arc::clone(&bed.programs)));
        bed.reload(|settings| settings.tables.flows = flows);
        bed.apply("web", frontends());
        let rounds = [(); 2].map(|()| AtomicU32::new(0));
        let traffic = |cpu: usize, over: &AtomicBool| {
            let mut random = StdRng::seed_from_u64(cpu as u64);
            while !over.load(SeqCst) {
                let (programs, count) = (attached[cpu].read().unwrap(), held[cpu].read().unwrap().len() as u16);
                if count < step * 700 {
                    let flow = Held::establish(&programs, cpu, 1 + cpu as u16 * 10_000 + count);
                    held[cpu].write().unwrap().push(flow);
                }
                // The other CPU's flows too, which another generation may have opened.
                for flows in held.iter().cycle().take(16).map(|flows| flows.read().unwrap()).filter(|it| !it.is_empty())
                {
                    flows[random.random_range(0..flows.len())].check(&programs, cpu);
                }
                rounds[cpu].fetch_add(1, SeqCst);
            }
        };
        on_two_cpus(traffic, |over| {
            let advance = || {
                for (count, start) in rounds.iter().map(|count| (count, count.load(SeqCst))) {
                    wait_until("more traffic", || count.load(SeqCst) > start + 20 || over.load(SeqCst));
                }
            };
            advance();
            bed.datapath.before_attach();
            for hook in &attached {
                *hook.write().unwrap() = Arc::clone(&bed.programs);
                advance();
            }
            bed.datapath.after_attach();
            advance();
        });
        let held = held.each_ref().map(|flows| flows.read().unwrap());
        held.iter().flat_map(|flows| flows.iter()).for_each(|flow| flow.check(&bed.programs, 0));
        assert_eq!(audit(&bed), held[0].len() + held[1].len());
        assert_eq!(bed.reader.params().flow_records, lb_common::table::records_for(flows));
    }
}

/// Version N has port N, and addresses that no neighbouring version has. Old versions' memory is reused meanwhile.
#[test]
fn no_packet_sees_half_an_update_of_its_backends() {
    let version = |number: u32| {
        let hosts = (0..1 + number % 7).map(move |member| (number % 31 * 8 + member) as u8);
        hosts.map(move |host| remote(dual(10, 244, 2, host).at(Family::V4, number as u16))).collect::<Vec<_>>()
    };
    let mut bed = Testbed::with(|settings| settings.tables.services = 4096);
    let (address, programs, published) = (VIP.at(Family::V4, 80), Arc::clone(&bed.programs), AtomicU32::new(0));
    let mut publish = |number| {
        bed.apply("web", [Tcp, Udp].map(|protocol| frontend(protocol, address, &version(number))));
        published.store(number, SeqCst);
        bed.datapath.tick();
    };
    publish(1);
    let traffic = |cpu: usize, over: &AtomicBool| {
        for count in (0_u32..).take_while(|_| !over.load(SeqCst)) {
            // A SYN with a new sequence number picks again, and so must a datagram whose backend has gone.
            let client = CLIENT.at(Family::V4, 1000 * (cpu as u16 + 1) + (count / 2 % 8) as u16);
            let packet = Packet::opening([Tcp, Udp][count as usize % 2], client, address).numbered(count);
            let (frame, oldest) = (ETH0.arriving(&packet.bytes()), published.load(SeqCst));
            let outcome = send(&programs, cpu, &frame);
            assert_eq!(outcome.verdict, Verdict::Sent);
            let (backend, newest) = (ends(&outcome.frame).1, published.load(SeqCst) + 1);
            assert!(
                (oldest..=newest).contains(&backend.port().into()),
                "{backend} under versions {oldest} to {newest}"
            );
            assert!(version(backend.port().into()).contains(&remote(backend)), "{backend} is in no version");
        }
    };
    on_two_cpus(traffic, |over| {
        for number in (2..2000).take_while(|_| !over.load(SeqCst)) {
            publish(number);
            // Paced to outlast the grace period.
            thread::sleep(Duration::from_micros(700));
        }
    });
    assert_eq!(published.into_inner(), 1999);
    assert!(bed.totals().flows_opened > 2000);
}
