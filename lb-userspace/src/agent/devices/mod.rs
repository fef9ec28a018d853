//! Keeps each device's hooks, and what the programs know of it, in line with its classification.

mod attacher;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use tracing::{debug, info, warn};

use self::attacher::{Attached, Attacher, LOOPBACK, Outcome, Running, Task, transmits};
use super::generation::Loaded;
use crate::{
    dataplane::{
        self, Datapath, DeviceFacts,
        attach::{Hooks, Programs},
        pins::PinDir,
    },
    host::{Device, Role},
    status::DeviceStatus,
};

/// How long `status` tells of a program that put itself ahead of ours.
const OVERTAKING_SHOWN: Duration = Duration::from_mins(10);

type Wanted = BTreeMap<u32, Device>;

pub(super) struct Devices {
    /// For the socket hooks, and the questions of a takeover. Only the attacher changes a device.
    hooks: Hooks,
    attacher: Attacher,
    /// The programs that the hooks should run. `None` until some generation is serving.
    programs: Option<Arc<Programs>>,
    attached: BTreeMap<u32, Attached>,
    /// The next [`Self::follow`] takes the hooks that it finds as they are.
    adopting: bool,
    /// What single devices need, the most urgent first.
    tasks: VecDeque<Task>,
    /// The checks, which go ahead of `tasks`.
    chores: Vec<Task>,
    work: Work,
    /// The latest repair of the order on a TC hook.
    overtaken: Option<(Instant, String)>,
}

#[derive(Default)]
enum Work {
    #[default]
    Idle,
    Running(Running),
    /// A task has ended in this turn of the loop, so the kernel's lock was free a moment ago.
    JustEnded,
}

/// Whether [`Devices::move_to`] itself deals with the pods that have come or gone, or leaves them to tasks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum PodChanges {
    Now,
    Later,
}

impl Devices {
    pub fn new(pins: &PinDir) -> Result<Self> {
        let open = || Hooks::open(pins).context("cannot inspect the TC hooks");
        let (hooks, attacher) = (open()?, Attacher::new(open()?));
        let (programs, attached, adopting, tasks, chores, work, overtaken) = Default::default();
        Ok(Self { hooks, attacher, programs, attached, adopting, tasks, chores, work, overtaken })
    }

    /// Starts from what an earlier agent left: new devices get `serving`'s programs, and nothing else is touched.
    pub fn adopt(&mut self, serving: Option<&Path>) {
        let open = |path| Programs::open(path).inspect_err(|error| warn!("new pods must wait: {error:#}")).ok();
        self.programs = serving.and_then(open).map(Arc::new);
        self.attached.clear();
        self.tasks.clear();
        self.adopting = true;
    }

    /// Notes the devices that have come, gone or changed, for [`Self::start_task`].
    pub fn follow(&mut self, wanted: &Wanted) {
        if self.programs.is_none() {
            return;
        }
        if std::mem::take(&mut self.adopting) {
            for (&index, device) in wanted.iter().filter(|&(&index, _)| self.hooks.has_tc(index)) {
                let absent = || device.no_xdp.clone().unwrap_or_else(|| "the last agent did not attach it".into());
                let no_xdp = (!self.hooks.has_xdp(index)).then(absent);
                let xdp_transmit = transmits(&self.hooks, device);
                self.attached.insert(
                    index,
                    Attached { device: device.clone(), no_xdp, xdp_transmit, problem: None, again: false },
                );
            }
        }
        // The devices as they will be once the running task has ended. None stands for one that needs attaching again.
        let mut known =
            BTreeMap::from_iter(self.attached.iter().map(|(&at, it)| (at, (!it.again).then_some(&it.device))));
        match &self.work {
            Work::Running(Running { task: Task::Attach(device), .. }) => {
                _ = known.insert(device.link.index, Some(device))
            }
            Work::Running(Running { task: Task::Detach(index), .. }) => _ = known.remove(index),
            _ => {}
        }
        let mut due =
            Vec::from_iter(wanted.values().filter(|&device| known.get(&device.link.index) != Some(&Some(device))));
        // An uplink comes before any pod, and a new pod before one that has hooks.
        due.sort_by_key(|device| (device.role, known.contains_key(&device.link.index)));
        let gone = known.keys().copied().filter(|index| !wanted.contains_key(index));
        self.tasks = due.into_iter().cloned().map(Task::Attach).chain(gone.map(Task::Detach)).collect();
    }

    /// Starts the most urgent task, unless one is running.
    pub fn start_task(&mut self, datapath: &mut Datapath) {
        if matches!(self.work, Work::Running(_)) {
            return;
        }
        self.work = Work::Idle;
        let Some(programs) = self.programs.clone() else { return };
        let Some(task) = self.chores.pop().or_else(|| self.tasks.pop_front()) else { return };
        // The programs must know a device before they meet its first packet.
        if let Task::Attach(device) = &task {
            let is_same = |known: &&Attached| known.device == *device;
            let transmits = self.attached.get(&device.link.index).filter(is_same).is_some_and(|it| it.xdp_transmit);
            datapath.set_device(device.link.index, Some(facts(device, transmits)));
        }
        self.work = Work::Running(self.attacher.start(task, programs));
    }

    /// Waits until the running task is ready for [`Self::finish_task`], which must follow. Cancel-safe.
    pub async fn task_ended(&mut self) {
        match &mut self.work {
            Work::Running(running) => running.ended().await,
            Work::Idle | Work::JustEnded => std::future::pending().await,
        }
    }

    /// Takes in what the running task has done, and blocks until it has.
    pub fn finish_task(&mut self, datapath: Option<&mut Datapath>) {
        if let Work::Running(running) = std::mem::take(&mut self.work) {
            self.record(running.outcome(), datapath);
            self.work = Work::JustEnded;
        }
    }

    /// Whether [`Self::move_to`] is unlikely to wait for the kernel's lock. If not, it will be after the next task.
    pub fn may_move(&mut self) -> bool {
        let may = self.programs.is_none() || matches!(self.work, Work::JustEnded);
        if !may && matches!(self.work, Work::Idle) {
            self.add_chore(Task::AwaitLock);
        }
        may
    }

    fn add_chore(&mut self, chore: Task) {
        self.chores.retain(|other| std::mem::discriminant(other) != std::mem::discriminant(&chore));
        self.chores.push(chore);
    }

    /// Some for a while after another program has put itself ahead of ours.
    pub fn overtaken(&self) -> Option<String> {
        self.overtaken.as_ref().filter(|(at, _)| at.elapsed() < OVERTAKING_SHOWN).map(|(_, warning)| warning.clone())
    }

    /// Tells a generation that is about to be attached of every device.
    pub fn describe(&self, wanted: &Wanted, datapath: &mut Datapath) {
        for (&index, device) in wanted {
            datapath.set_device(index, Some(facts(device, transmits(&self.hooks, device))));
        }
    }

    /// Swaps `generation`'s programs onto every device, and clears those no longer wanted. No task may be running.
    pub fn move_to(
        &mut self,
        generation: &Path,
        wanted: &Wanted,
        pods: PodChanges,
        datapath: &mut Datapath,
    ) -> Result<()> {
        let programs = Arc::new(Programs::open(generation)?);
        (self.programs, self.adopting) = (Some(programs.clone()), false);
        let hooked = self.hooks.devices()?;
        // Devices that are no longer wanted go first: their programs know nothing of this generation's tables.
        let known = hooked.iter().copied().chain(datapath.devices()).chain(self.attached.keys().copied());
        let was_pod = |index: &u32| self.attached.get(index).is_some_and(|known| known.device.role == Role::Pod);
        let gone = known.filter(|index| *index != LOOPBACK && !wanted.contains_key(index));
        let gone = BTreeSet::from_iter(gone.filter(|index| pods == PodChanges::Now || !was_pod(index)));
        let is_due = |it: &&Device| pods == PodChanges::Now || it.role != Role::Pod || hooked.contains(&it.link.index);
        let due = wanted.values().filter(is_due).cloned().map(Task::Attach);
        for task in Vec::from_iter(gone.into_iter().map(Task::Detach).chain([Task::AttachLoopback]).chain(due)) {
            self.record(self.attacher.run(task, &programs), Some(datapath));
        }
        self.follow(wanted);

        let outside: Vec<_> = self.attached.values().filter(|known| known.device.role == Role::Outside).collect();
        if outside.iter().all(|known| known.problem.is_some())
            && let Some(Attached { device, problem: Some(problem), .. }) = outside.first()
        {
            bail!("cannot attach to {}: {problem}", device.link.name);
        }
        Ok(())
    }

    /// Whether every device runs the programs that it should.
    pub fn all_attached(&self) -> bool {
        self.attached.values().all(|known| known.problem.is_none())
    }

    /// The name of a device that still runs the programs of a generation other than `current`.
    pub fn behind(&mut self, pins: &PinDir, current: &Path) -> Option<String> {
        let others = pins.generations().ok()?.into_iter().map(|(_, path)| path).filter(|path| path != current);
        let older: Vec<_> = others.filter_map(|path| Programs::open(&path).ok()).collect();
        let unsure =
            self.attached.values().filter(|known| known.problem.is_some() || known.device.role == Role::Outside);
        let mut links = unsure.map(|known| &known.device.link);
        links.find(|link| older.iter().any(|programs| self.hooks.runs(link, programs))).map(|link| link.name.clone())
    }

    /// Marks every device for the next [`Self::follow`], which puts back whatever hook or entry someone has removed.
    pub fn verify(&mut self) {
        self.add_chore(Task::AttachLoopback);
        self.attached.values_mut().for_each(|known| known.again = true);
    }

    /// Marks the devices that failed, and has those looked at that can change unannounced.
    pub fn recheck(&mut self) {
        self.attached.values_mut().for_each(|known| known.again |= known.problem.is_some());
        let unsure = self.attached.values().filter(|known| known.no_xdp.is_none() || known.device.role != Role::Pod);
        self.add_chore(Task::Recheck(unsure.cloned().collect()));
    }

    pub fn hook_sockets(&mut self, loaded: &Loaded) -> Result<()> {
        match &loaded.cgroup {
            Some(cgroup) => self.hooks.attach_sockets(cgroup, loaded.generation.path()),
            None => self.hooks.detach_sockets().map(drop).context("cannot remove the socket hooks"),
        }
    }

    fn record(&mut self, outcome: Outcome, datapath: Option<&mut Datapath>) {
        match outcome {
            Outcome::Attached(now, overtaker) => {
                let (index, name) = (now.device.link.index, &now.device.link.name);
                datapath.into_iter().for_each(|it| it.set_device(index, Some(facts(&now.device, now.xdp_transmit))));
                if let Some(other) = overtaker {
                    let warning = format!(
                        "the TC program {other} had put itself ahead of Fairlead's on {name}, and now runs after it"
                    );
                    self.overtaken = Some((Instant::now(), warning));
                }
                log_change(self.attached.get(&index), &now);
                self.attached.insert(index, now);
            }
            Outcome::Detached(index) => {
                datapath.into_iter().for_each(|datapath| datapath.set_device(index, None));
                if let Some(known) = self.attached.remove(&index).filter(|known| known.device.role != Role::Pod) {
                    info!(device = known.device.link.name.as_str(), "detached");
                }
            }
            Outcome::Outdated(indexes) => {
                for (_, known) in self.attached.iter_mut().filter(|(index, _)| indexes.contains(index)) {
                    known.again = true;
                    // A task that waits already has the newer facts.
                    let index = known.device.link.index;
                    if !self.tasks.iter().any(|task| task.device() == Some(index)) {
                        self.tasks.push_front(Task::Attach(known.device.clone()));
                    }
                }
            }
            Outcome::Nothing => {}
        }
    }

    pub fn tc_kind(&self) -> &'static str {
        self.hooks.tc_kind()
    }

    pub fn status(&self) -> Vec<DeviceStatus> {
        let status = |known: &Attached| DeviceStatus {
            name: known.device.link.name.clone(),
            index: known.device.link.index,
            role: known.device.role,
            mtu: known.device.link.mtu,
            tc: known.problem.is_none(),
            xdp: if known.no_xdp.is_none() { "native" } else { "off" }.into(),
            xdp_transmit: known.xdp_transmit,
            reason: known.xdp_reason(),
            problem: known.problem.clone(),
        };
        let mut all: Vec<_> = self.attached.values().map(status).collect();
        all.sort_by(|a, b| (a.role, &a.name).cmp(&(b.role, &b.name)));
        all
    }
}

fn log_change(before: Option<&Attached>, now: &Attached) {
    let summary = |known: &Attached| (known.device.role, known.xdp_reason(), known.problem.clone());
    if before.map(summary) == Some(summary(now)) {
        return;
    }
    let (device, role) = (now.device.link.name.as_str(), now.device.role);
    let xdp = if now.no_xdp.is_none() { "native" } else { "off" };
    match &now.problem {
        Some(problem) => warn!(device, %role, "cannot attach, and will keep trying: {problem}"),
        None if role == Role::Pod => debug!(device, %role, "attached"),
        None => info!(device, %role, xdp, why = now.xdp_reason(), "attached"),
    }
}

fn facts(device: &Device, xdp_transmit: bool) -> DeviceFacts {
    DeviceFacts {
        role: match device.role {
            Role::Outside => dataplane::Role::Outside,
            Role::Overlay => dataplane::Role::Overlay,
            Role::Pod => dataplane::Role::Pod,
        },
        ethernet: device.link.ethernet,
        bridge: device.link.kind == "bridge",
        needs_route: matches!(device.link.kind.as_str(), "ipip" | "sit" | "gre" | "ip6tnl"),
        mtu: device.link.mtu,
        mac: device.link.mac,
        xdp_transmit,
        address_v4: device.address_v4,
        address_v6: device.address_v6,
    }
}
