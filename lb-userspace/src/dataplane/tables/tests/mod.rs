//! The plan's tables in real maps, read back as an operator's command would.

mod room;

use std::{
    collections::BTreeMap,
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
    thread,
    time::Duration,
};

use lb_common::{
    index::{Bucket, Entry},
    plan::{Blob, Cell, Frontend as Record},
};
use nix::{
    mount::{MsFlags, mount},
    sched::{CloneFlags, unshare},
};
use rand::{RngExt, SeedableRng, rngs::StdRng};

use crate::{
    config::{self, Settings},
    dataplane::{Datapath, Dirs, Reader, Refusal, Usage, kernel::faults::WRITES_LEFT},
    plan::{Action, Backend, Choice, Frontend, FrontendKind, FrontendOptions, Owner, OwnerKind, Protocol, ServicePlan},
};

/// Each frontend's backends, by its address.
type Contents = BTreeMap<SocketAddr, Vec<SocketAddr>>;

struct Node {
    datapath: Datapath,
    reader: Reader,
    settings: Settings,
    root: std::path::PathBuf,
    generation: u32,
}

/// Runs a test with a bpffs that only its thread sees. Nothing is attached.
fn with_node(services: u32, endpoints: u32, test: impl FnOnce(&mut Node) + Send) {
    let folder = tempfile::tempdir().unwrap();
    let run = || {
        unshare(CloneFlags::CLONE_NEWNS).expect("this test needs root: run it through `cargo xtask test`");
        mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE, None::<&str>).unwrap();
        mount(Some("bpf"), folder.path(), Some("bpf"), MsFlags::empty(), None::<&str>).unwrap();
        let settings = Settings {
            tables: config::Tables { services, endpoints, flows: 64, affinities: 256 },
            ..Settings::default()
        };
        test(&mut Node::load(settings, folder.path().into(), 1));
    };
    thread::scope(|scope| scope.spawn(run).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic));
}

impl Node {
    fn load(settings: Settings, root: std::path::PathBuf, generation: u32) -> Self {
        let [folder, before] = [generation, generation - 1].map(|number| root.join(number.to_string()));
        let dirs =
            Dirs { state: &root.join("state"), generation: &folder, serving: (generation > 1).then_some(&before) };
        let datapath = Datapath::load(&settings, dirs).unwrap();
        Self { datapath, reader: Reader::open(&folder).unwrap(), settings, root, generation }
    }

    fn restart(&mut self) {
        *self = Self::load(self.settings.clone(), self.root.clone(), self.generation + 1);
    }

    fn apply(&mut self, service: u8, frontends: Vec<Frontend>) -> Result<(), Refusal> {
        let owner = Owner { kind: OwnerKind::Service, namespace: "shop".into(), name: service.to_string().into() };
        self.datapath.apply(&owner, Some(Arc::new(ServicePlan { frontends, ..ServicePlan::default() })))
    }

    fn records(&self) -> Vec<Record> {
        self.reader.plan().unwrap().frontends().into_iter().filter(|record| record.service != 0).collect()
    }

    fn members(&self, set: Blob) -> Vec<SocketAddr> {
        self.reader.plan().unwrap().members(set).iter().map(|cell| cell.endpoint.into()).collect()
    }

    fn contents(&self) -> Contents {
        let address = |record: &Record| SocketAddr::new(record.address.into(), record.port.number());
        let mut plan = self.reader.plan().unwrap();
        let mut members = |set| plan.members(set).iter().map(|cell| cell.endpoint.into()).collect();
        self.records().iter().map(|record| (address(record), members(record.external))).collect()
    }

    /// Ticks until what was waiting for room has been tried again.
    fn settle(&mut self, expected: &Contents) {
        for _ in 0..500 {
            self.datapath.tick();
            if self.contents() == *expected {
                return;
            }
            thread::sleep(Duration::from_millis(20));
        }
        assert_eq!(self.contents(), *expected);
    }
}

fn frontend(service: u8, port: u16, backends: impl IntoIterator<Item = u8>) -> Frontend {
    let serving: Arc<[SocketAddr]> =
        backends.into_iter().map(|host| (Ipv4Addr::new(10, 244, 0, host), port).into()).collect();
    let backends =
        serving.iter().map(|&address| Backend { address, local: false, weight: 1, node_address: None }).collect();
    let choice =
        Arc::new(Choice { action: Action::Forward, backends, refused_weight: 0, reason: "all are ready".into() });
    Frontend {
        kind: FrontendKind::ClusterIP,
        address: Ipv4Addr::new(10, 96, 0, service).into(),
        port,
        protocol: Protocol::Udp,
        port_name: port.to_string().into(),
        internal: choice.clone(),
        external: choice,
        serving,
        source_ranges: None,
        options: FrontendOptions::default(),
        servers: Box::default(),
    }
}

fn contents<'a>(frontends: impl IntoIterator<Item = &'a Frontend>) -> Contents {
    frontends.into_iter().map(|it| (SocketAddr::new(it.address, it.port), it.serving.to_vec())).collect()
}

#[test]
fn a_failed_write_changes_nothing_and_the_next_pass_heals_it() {
    with_node(16, 1000, |node| {
        let old = vec![frontend(1, 80, 1..4), frontend(1, 81, 1..4)];
        let new = vec![
            frontend(1, 80, 2..6),
            frontend(1, 82, 2..6),
            Frontend { port_name: "80".into(), ..frontend(2, 80, 2..6) },
        ];
        node.apply(1, old.clone()).unwrap();
        let before = node.datapath.usage();
        let mut failures = 0;
        while {
            WRITES_LEFT.set(Some(failures));
            node.apply(1, new.clone()).is_err()
        } {
            // The agent may have dropped what has gone, but no frontend has a mixture, or nothing.
            let shrunk = contents(&[frontend(1, 80, 2..5)]);
            assert!(
                [contents(&old), shrunk].contains(&node.contents()),
                "after {failures} writes: {:?}",
                node.contents()
            );
            WRITES_LEFT.set(None);
            node.apply(1, old.clone()).unwrap();
            assert_eq!(node.datapath.usage(), before, "something leaked after {failures} writes");
            failures += 1;
        }
        assert!(failures >= 7, "only {failures} writes were made to fail");
        assert_eq!(node.contents(), contents(&new));

        WRITES_LEFT.set(Some(1));
        assert!(matches!(node.apply(1, old.clone()), Err(Refusal::Write(_))));
        WRITES_LEFT.set(None);
        node.datapath.commit();
        node.settle(&contents(&old));
    });
}

#[test]
fn random_changes_leave_exactly_the_plan_and_in_the_end_nothing() {
    with_node(16, 1000, |node| {
        let (mut random, mut wanted) = (StdRng::seed_from_u64(7), BTreeMap::new());
        node.datapath.commit();
        for _ in 0..300 {
            let service = random.random_range(1..8);
            let mut made = |port| {
                let options = FrontendOptions { dsr: random.random_bool(0.2), ..FrontendOptions::default() };
                Frontend { options, ..frontend(service, port, random.random_range(0..4)..random.random_range(3..9)) }
            };
            let mut frontends = vec![made(80), made(81), made(82)];
            frontends.retain(|_| random.random_bool(0.6));
            node.apply(service, frontends.clone()).unwrap();
            wanted.insert(service, frontends);
            assert_eq!(node.contents(), contents(wanted.values().flatten()));
        }
        assert_eq!(node.datapath.audit(), 0);
        (1..8).for_each(|service| node.apply(service, Vec::new()).unwrap());
        // What is left is the set of the node's addresses: one cell, and two for each family's NodePort stand-in.
        assert_eq!(node.datapath.usage(), Usage { arena_cells: 5, ..Usage::default() });
        assert!(node.reader.plan().unwrap().frontends().is_empty());
    });
}

#[test]
fn the_audit_repairs_whatever_drifted() {
    with_node(16, 1000, |node| {
        let frontends = [frontend(1, 80, 1..4), frontend(2, 80, 4..9)];
        (1..).zip(&frontends).for_each(|(service, frontend)| node.apply(service, vec![frontend.clone()]).unwrap());
        node.datapath.commit();
        let maps = node.reader.maps().clone();
        let index = maps.whole::<Bucket>("FRONTEND_INDEX").unwrap();
        let slots = || index.values().iter().flat_map(|bucket| &bucket.0);
        let damages: [&dyn Fn(&Node); 4] = [
            &|node| maps.whole("ARENA").unwrap().write(node.records()[0].external.0 + 1, &[Cell::default()]).unwrap(),
            &|_| maps.whole("FRONTENDS").unwrap().write(1, &[Record::default(); 8]).unwrap(),
            &|_| slots().for_each(|slot| slot.set(Entry::UNUSED.0)),
            &|_| slots().last().unwrap().set(slots().map(|slot| slot.get()).max().unwrap() ^ 1 << 30),
        ];
        for (number, damage) in damages.into_iter().enumerate() {
            damage(node);
            assert!(node.datapath.audit() > 0, "damage {number} went unseen");
            assert_eq!((node.datapath.audit(), node.contents()), (0, contents(&frontends)), "after damage {number}");
        }
    });
}

#[test]
fn dsr_remembers_six_sets_across_a_restart() {
    with_node(16, 1000, |node| {
        let dsr = |last| Frontend {
            options: FrontendOptions { dsr: true, ..FrontendOptions::default() },
            ..frontend(1, 80, 1..=last)
        };
        (1..=8).for_each(|last| node.apply(1, vec![dsr(last)]).unwrap());
        let service = node.records()[0].service;
        node.restart();
        node.apply(1, vec![dsr(9)]).unwrap();
        let record = node.records()[0];
        let sizes = node.reader.plan().unwrap().list(record.history).map(|set| node.members(set).len());
        assert_eq!((sizes, record.service), ([8, 7, 6, 5, 4, 3], service));
    });
}

#[test]
fn services_keep_the_numbers_that_the_serving_generation_gave_them_until_the_hooks_move() {
    with_node(16, 1000, |old| {
        let numbers = |node: &Node| BTreeMap::from_iter(node.records().iter().map(|it| (it.address.low(), it.service)));
        let apply = |node: &mut Node, services: &[u8]| {
            services.iter().for_each(|&service| node.apply(service, vec![frontend(service, 80, 1..3)]).unwrap());
            node.datapath.commit();
        };
        apply(old, &[1]);
        let mut new = Node::load(old.settings.clone(), old.root.clone(), old.generation + 1);
        apply(old, &[2]);
        apply(&mut new, &[1, 2]);
        // Both agents hear of these, in different orders. Only the new one has heard of the last.
        apply(old, &[3, 4]);
        apply(&mut new, &[5, 4, 3]);
        new.datapath.before_attach();

        let (theirs, mut ours) = (numbers(old), numbers(&new));
        let newest = ours.pop_last().unwrap().1;
        assert_eq!(ours, theirs);
        assert!(!theirs.values().any(|&number| number == newest));
    });
}

#[test]
fn commands_cannot_write_the_tables() {
    with_node(16, 1000, |node| {
        let reader = Reader::inspect(node.reader.generation()).unwrap();
        let mut arena = reader.maps().whole::<Cell>("ARENA").unwrap();
        assert_eq!(arena.write(1, &[Cell::default()]).unwrap_err().kind(), std::io::ErrorKind::PermissionDenied);
        let start = format!("{:x}-", arena.values().as_ptr().addr());
        let mappings = std::fs::read_to_string("/proc/self/maps").unwrap();
        assert!(mappings.lines().any(|line| line.starts_with(&start) && line.contains(" r--s ")), "{mappings}");
    });
}
