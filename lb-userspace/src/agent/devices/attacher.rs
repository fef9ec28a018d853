//! The work on devices that takes the kernel's lock on all of them (RTNL), and so runs beside the agent's loop.
//!
//! Each TCX hook that goes holds that lock for an RCU grace period. A namespace that ends with a hundred veths
//! holds it for seconds.

use std::{
    io,
    sync::{Arc, Mutex, MutexGuard, mpsc},
};

use tokio::task::{self, JoinHandle};
use tracing::warn;

use crate::{
    dataplane::attach::{Hooks, Programs},
    host::{Device, Role, xdp},
};

pub(super) const LOOPBACK: u32 = 1;

#[derive(Clone)]
pub(super) enum Task {
    Attach(Device),
    Detach(u32),
    /// The host's packets to a frontend or a backend at one of its own addresses pass no other device.
    AttachLoopback,
    /// Looks for a driver that has changed its answer, and a program that has put itself ahead of ours.
    Recheck(Vec<Attached>),
    AwaitLock,
}

impl Task {
    pub fn device(&self) -> Option<u32> {
        match self {
            Self::Attach(device) => Some(device.link.index),
            Self::Detach(index) => Some(*index),
            Self::AttachLoopback | Self::Recheck(_) | Self::AwaitLock => None,
        }
    }
}

pub(super) enum Outcome {
    /// With the name of a program that ours had to get ahead of.
    Attached(Attached, Option<String>),
    Detached(u32),
    /// The devices that are to be attached again.
    Outdated(Vec<u32>),
    Nothing,
}

#[derive(Clone)]
pub(super) struct Attached {
    pub device: Device,
    /// Why there is no native XDP.
    pub no_xdp: Option<String>,
    pub xdp_transmit: bool,
    /// Why the TC hooks are missing, or run older programs.
    pub problem: Option<String>,
    /// It is to be attached again although nothing in `device` has changed.
    pub again: bool,
}

/// Does one task at a time.
#[derive(Clone)]
pub(super) struct Attacher(Arc<Mutex<Hooks>>);

/// A task that is under way on another thread.
pub(super) struct Running {
    pub task: Task,
    thread: JoinHandle<()>,
    outcome: mpsc::Receiver<Outcome>,
}

impl Attacher {
    pub fn new(hooks: Hooks) -> Self {
        Self(Arc::new(Mutex::new(hooks)))
    }

    pub fn start(&self, task: Task, programs: Arc<Programs>) -> Running {
        let ((sender, outcome), attacher, own) = (mpsc::channel(), self.clone(), task.clone());
        let thread = task::spawn_blocking(move || _ = sender.send(attacher.run(own, &programs)));
        Running { task, thread, outcome }
    }

    /// Does the task on the calling thread.
    pub fn run(&self, task: Task, programs: &Programs) -> Outcome {
        let hooks = &mut *self.hooks();
        match task {
            Task::Attach(device) => attach(hooks, device, programs),
            Task::Detach(index) => detach(hooks, index),
            Task::AttachLoopback => {
                if let Err(error) = hooks.attach_tc(LOOPBACK, programs) {
                    warn!(device = "lo", "cannot attach, so the host's packets reach no backend on the host: {error}");
                }
                Outcome::Nothing
            }
            Task::Recheck(all) => {
                let outdated = all.iter().filter(|known| is_outdated(hooks, known));
                Outcome::Outdated(outdated.map(|known| known.device.link.index).collect())
            }
            Task::AwaitLock => {
                hooks.await_lock();
                Outcome::Nothing
            }
        }
    }

    fn hooks(&self) -> MutexGuard<'_, Hooks> {
        self.0.lock().expect("no task panics")
    }
}

impl Running {
    /// Waits until [`Self::outcome`] would not. Cancel-safe, but it may complete only once.
    pub async fn ended(&mut self) {
        _ = (&mut self.thread).await;
    }

    pub fn outcome(self) -> Outcome {
        self.outcome.recv().expect("no task panics")
    }
}

fn attach(hooks: &mut Hooks, device: Device, programs: &Programs) -> Outcome {
    let index = device.link.index;
    let problem = match hooks.attach_tc(index, programs) {
        // The news of its removal is on its way.
        Err(error) if error.raw_os_error() == Some(libc::ENODEV) => return detach(hooks, index),
        outcome => outcome.err().map(|error| error.to_string()),
    };
    // XDP leaves whatever it cannot finish to TC, so it must not run alone.
    let mut no_xdp = device.no_xdp.clone().or(problem.as_ref().map(|_| "the TC hooks are missing".into()));
    if no_xdp.is_none() {
        no_xdp = hooks.attach_xdp(index, programs).err().map(|error| xdp_refusal(&device, &error));
    }
    if no_xdp.is_some()
        && let Err(error) = hooks.detach_xdp(index)
    {
        warn!(device = device.link.name.as_str(), "cannot remove the XDP program: {error}");
    }
    let xdp_transmit = no_xdp.is_none() && transmits(hooks, &device);
    Outcome::Attached(Attached { device, no_xdp, xdp_transmit, problem, again: false }, hooks.take_overtaker())
}

fn detach(hooks: &mut Hooks, index: u32) -> Outcome {
    if let Err(error) = hooks.detach(index) {
        warn!(index, "cannot remove a device's hooks: {error}");
    }
    Outcome::Detached(index)
}

fn is_outdated(hooks: &Hooks, known: &Attached) -> bool {
    (known.no_xdp.is_none() && known.xdp_transmit != xdp::can_transmit(&known.device.link))
        || (known.device.role != Role::Pod && hooks.is_overtaken(known.device.link.index))
}

pub(super) fn transmits(hooks: &Hooks, device: &Device) -> bool {
    device.no_xdp.is_none() && hooks.has_xdp(device.link.index) && xdp::can_transmit(&device.link)
}

impl Attached {
    pub fn xdp_reason(&self) -> String {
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
