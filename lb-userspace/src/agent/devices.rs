//! Keeps each device's hooks, and what the programs know of it, in line with its classification.

use std::{
    collections::{BTreeMap, VecDeque},
    io,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use tracing::{debug, info, warn};

use super::generation::Loaded;
use crate::{
    dataplane::{
        self, Datapath, DeviceFacts,
        attach::{Hooks, Programs},
        pins::PinDir,
    },
    host::{Device, Role, xdp},
    status::DeviceStatus,
};

const LOOPBACK: u32 = 1;
/// How long devices are dealt with before the loop looks round. The kernel waits out a grace period for most changes.
const SLICE: Duration = Duration::from_millis(10);
/// How long `status` tells of a program that put itself ahead of ours.
const OVERTAKING_SHOWN: Duration = Duration::from_mins(10);

type Wanted = BTreeMap<u32, Device>;

pub(super) struct Devices {
    hooks: Hooks,
    /// The programs that the hooks should run. `None` until some generation is serving.
    programs: Option<Programs>,
    attached: BTreeMap<u32, Attached>,
    /// The next [`Self::follow`] takes the hooks that it finds as they are.
    adopting: bool,
    /// The most urgent first.
    tasks: VecDeque<Task>,
    /// The latest repair of the order on a TC hook.
    overtaken: Option<(Instant, String)>,
}

enum Task {
    Attach(Device),
    Detach(u32),
}

struct Attached {
    device: Device,
    /// Why there is no native XDP.
    no_xdp: Option<String>,
    xdp_transmit: bool,
    /// Why the TC hooks are missing, or run older programs.
    problem: Option<String>,
    /// It is to be attached again although nothing in `device` has changed.
    again: bool,
}

impl Devices {
    pub fn new(pins: &PinDir) -> Result<Self> {
        let hooks = Hooks::open(pins).context("cannot inspect the TC hooks")?;
        let (programs, attached, adopting, tasks, overtaken) = Default::default();
        Ok(Self { hooks, programs, attached, adopting, tasks, overtaken })
    }

    /// Starts from what an earlier agent left: new devices get `serving`'s programs, and nothing else is touched.
    pub fn adopt(&mut self, serving: Option<&Path>) {
        let open = |path| Programs::open(path).inspect_err(|error| warn!("new pods must wait: {error:#}")).ok();
        self.programs = serving.and_then(open);
        self.attached.clear();
        self.tasks.clear();
        self.adopting = true;
    }

    /// Notes the devices that have come, gone or changed, for [`Self::work`].
    pub fn follow(&mut self, wanted: &Wanted) {
        if self.programs.is_none() {
            return;
        }
        if std::mem::take(&mut self.adopting) {
            for (&index, device) in wanted.iter().filter(|&(&index, _)| self.hooks.has_tc(index)) {
                let absent = || device.no_xdp.clone().unwrap_or_else(|| "the last agent did not attach it".into());
                let no_xdp = (!self.hooks.has_xdp(index)).then(absent);
                let xdp_transmit = self.transmits(device);
                self.attached.insert(
                    index,
                    Attached { device: device.clone(), no_xdp, xdp_transmit, problem: None, again: false },
                );
            }
        }
        let known = |device: &Device| self.attached.get(&device.link.index);
        let (mut new, rest): (Vec<_>, Vec<_>) = wanted.values().partition(|device| known(device).is_none());
        let (changed, same): (Vec<_>, Vec<_>) =
            rest.into_iter().partition(|&device| known(device).is_some_and(|known| known.device != *device));
        let again = same.into_iter().filter(|device| known(device).is_some_and(|known| known.again));
        // An uplink comes before any pod.
        new.extend(changed.into_iter().chain(again));
        new.sort_by_key(|device| device.role);
        let gone = self.attached.keys().copied().filter(|index| !wanted.contains_key(index));
        self.tasks = new.into_iter().cloned().map(Task::Attach).chain(gone.map(Task::Detach)).collect();
    }

    pub fn has_work(&self) -> bool {
        !self.tasks.is_empty()
    }

    /// Does the most urgent task, and more while there is time.
    pub fn work(&mut self, datapath: &mut Datapath) {
        let started = Instant::now();
        while started.elapsed() < SLICE
            && let Some(task) = self.tasks.pop_front()
        {
            match task {
                Task::Attach(device) => self.attach(&device, datapath),
                Task::Detach(index) => self.detach(index, datapath),
            }
        }
    }

    /// Leaves the tasks to the next [`Self::follow`].
    pub fn postpone(&mut self) {
        self.tasks.clear();
    }

    /// Some for a while after another program has put itself ahead of ours.
    pub fn overtaken(&self) -> Option<String> {
        self.overtaken.as_ref().filter(|(at, _)| at.elapsed() < OVERTAKING_SHOWN).map(|(_, warning)| warning.clone())
    }

    /// Tells a generation that is about to be attached of every device.
    pub fn describe(&self, wanted: &Wanted, datapath: &mut Datapath) {
        for (&index, device) in wanted {
            datapath.set_device(index, Some(facts(device, self.transmits(device))));
        }
    }

    /// Swaps `generation`'s programs onto every device, and clears those no longer wanted.
    pub fn move_to(&mut self, generation: &Path, wanted: &Wanted, datapath: &mut Datapath) -> Result<()> {
        (self.programs, self.adopting) = (Some(Programs::open(generation)?), false);
        self.tasks.clear();
        // Devices that are no longer wanted go first: their programs know nothing of this generation's tables.
        let known = self.hooks.devices()?.into_iter().chain(datapath.devices()).chain(self.attached.keys().copied());
        for index in known.filter(|index| *index != LOOPBACK && !wanted.contains_key(index)).collect::<Vec<_>>() {
            self.detach(index, datapath);
        }
        self.hook_loopback();
        wanted.values().for_each(|device| self.attach(device, datapath));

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
        self.hook_loopback();
        self.attached.values_mut().for_each(|known| known.again = true);
    }

    /// Marks the devices that failed, those whose driver has changed its answer, and uplinks where ours is not the first program.
    pub fn recheck(&mut self) {
        for (&index, known) in &mut self.attached {
            known.again |= known.problem.is_some()
                || (known.no_xdp.is_none() && known.xdp_transmit != xdp::can_transmit(&known.device.link))
                || (known.device.role != Role::Pod && self.hooks.is_overtaken(index));
        }
    }

    pub fn hook_sockets(&mut self, loaded: &Loaded) -> Result<()> {
        match &loaded.cgroup {
            Some(cgroup) => self.hooks.attach_sockets(cgroup, loaded.generation.path()),
            None => self.hooks.detach_sockets().map(drop).context("cannot remove the socket hooks"),
        }
    }

    /// The host's packets to a frontend or a backend at one of its own addresses pass no other device.
    fn hook_loopback(&mut self) {
        if let Some(Err(error)) = self.programs.as_ref().map(|programs| self.hooks.attach_tc(LOOPBACK, programs)) {
            warn!(device = "lo", "cannot attach, so the host's packets reach no backend on the host: {error}");
        }
    }

    fn transmits(&self, device: &Device) -> bool {
        device.no_xdp.is_none() && self.hooks.has_xdp(device.link.index) && xdp::can_transmit(&device.link)
    }

    fn attach(&mut self, device: &Device, datapath: &mut Datapath) {
        let (index, name) = (device.link.index, device.link.name.as_str());
        let transmitted = self.transmits(device);
        let Some(programs) = &self.programs else { return };
        datapath.set_device(index, Some(facts(device, transmitted)));
        let problem = match self.hooks.attach_tc(index, programs) {
            // The news of its removal is on its way.
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => return self.detach(index, datapath),
            outcome => outcome.err().map(|error| error.to_string()),
        };
        if let Some(other) = self.hooks.take_overtaker() {
            let warning =
                format!("the TC program {other} had put itself ahead of Fairlead's on {name}, and now runs after it");
            self.overtaken = Some((Instant::now(), warning));
        }
        // XDP leaves whatever it cannot finish to TC, so it must not run alone.
        let mut no_xdp = device.no_xdp.clone().or(problem.as_ref().map(|_| "the TC hooks are missing".into()));
        if no_xdp.is_none() {
            no_xdp = self.hooks.attach_xdp(index, programs).err().map(|error| xdp_refusal(device, &error));
        }
        if no_xdp.is_some()
            && let Err(error) = self.hooks.detach_xdp(index)
        {
            warn!(device = name, "cannot remove the XDP program: {error}");
        }
        let xdp_transmit = no_xdp.is_none() && self.transmits(device);
        if xdp_transmit != transmitted {
            datapath.set_device(index, Some(facts(device, xdp_transmit)));
        }

        let now = Attached { device: device.clone(), no_xdp, xdp_transmit, problem, again: false };
        let summary = |known: &Attached| (known.device.role, known.xdp_reason(), known.problem.clone());
        if self.attached.get(&index).map(summary) != Some(summary(&now)) {
            let (role, xdp) = (device.role, if now.no_xdp.is_none() { "native" } else { "off" });
            match &now.problem {
                Some(problem) => warn!(device = name, %role, "cannot attach, and will keep trying: {problem}"),
                None if role == Role::Pod => debug!(device = name, %role, "attached"),
                None => info!(device = name, %role, xdp, why = now.xdp_reason(), "attached"),
            }
        }
        self.attached.insert(index, now);
    }

    fn detach(&mut self, index: u32, datapath: &mut Datapath) {
        if let Err(error) = self.hooks.detach(index) {
            warn!(index, "cannot remove a device's hooks: {error}");
        }
        datapath.set_device(index, None);
        if let Some(known) = self.attached.remove(&index).filter(|known| known.device.role != Role::Pod) {
            info!(device = known.device.link.name.as_str(), "detached");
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

impl Attached {
    fn xdp_reason(&self) -> String {
        if let Some(reason) = &self.no_xdp {
            return reason.clone();
        }
        let mut reason = String::from("the driver runs XDP");
        if self.device.link.mtu > xdp::SINGLE_BUFFER_MTU {
            reason += &format!(", multi-buffer at MTU {}", self.device.link.mtu);
        }
        if !self.xdp_transmit {
            reason += ", but cannot transmit from it, so TC sends what leaves by this device";
            if self.device.link.kind == "veth" {
                reason += " (turn GRO on at the veth's peer)";
            }
        }
        reason
    }
}

fn xdp_refusal(device: &Device, error: &io::Error) -> String {
    const STANDARD_MTU: u32 = 1500;
    let mtu = device.link.mtu;
    match error.raw_os_error() {
        Some(libc::EBUSY | libc::EEXIST) => {
            "another XDP program is attached, here or to a device above or below".into()
        }
        Some(libc::ERANGE) => format!("MTU {mtu} is too large for the driver's XDP"),
        Some(libc::EOPNOTSUPP | libc::EINVAL) if mtu > STANDARD_MTU => {
            format!("the driver has no native XDP, or none at MTU {mtu}")
        }
        Some(libc::EOPNOTSUPP) => "the driver has no native XDP".into(),
        _ => format!("the driver refused the program: {error}"),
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::Link;

    /// veth takes every MTU, so no lab can show these.
    #[test]
    fn a_drivers_refusal_of_a_large_mtu_is_put_in_words() {
        let why = |mtu, errno| {
            let link = Link { mtu, ..Link::default() };
            let device = Device { link, role: Role::Outside, no_xdp: None, address_v4: None, address_v6: None };
            xdp_refusal(&device, &io::Error::from_raw_os_error(errno))
        };
        assert_eq!(why(9000, libc::ERANGE), "MTU 9000 is too large for the driver's XDP");
        assert_eq!(why(9000, libc::EINVAL), "the driver has no native XDP, or none at MTU 9000");
        assert_eq!(why(1500, libc::EOPNOTSUPP), "the driver has no native XDP");
    }
}
