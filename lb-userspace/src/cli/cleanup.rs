//! `fairlead cleanup`.

use std::{path::PathBuf, process::ExitCode};

use anyhow::{Context, Result, ensure};

use crate::{
    announce,
    config::DEFAULT_PIN_DIR,
    dataplane::{attach::Hooks, pins::PinDir, preflight},
    host::Watcher,
    netfilter,
};

#[derive(clap::Args)]
pub struct Args {
    /// Where the agent pinned its datapath.
    #[arg(long, env = "FAIRLEAD_PIN_DIR", value_name = "DIR", default_value = DEFAULT_PIN_DIR)]
    pin_dir: PathBuf,
    /// Also take off this network namespace's devices any Fairlead program that the pin directory does not hold.
    #[arg(long)]
    orphans: bool,
}

impl Args {
    pub fn run(self) -> Result<ExitCode> {
        preflight::privileges("remove the datapath")?;
        let path = self.pin_dir.display();
        let pins = PinDir::find(&self.pin_dir)?;
        let is_ours = pins.as_ref().map_or(Ok(true), |pins| preflight::is_foreign(pins).map(|foreign| !foreign))?;
        match pins {
            Some(pins) => println!("Removed {} hooks, and the datapath in {path}.", remove(pins)?),
            None => println!("No datapath is pinned in {path}."),
        }

        if self.orphans {
            announce::cleanup()?;
        }
        let mut hooks = preflight::hooks(Hooks::at(self.pin_dir.join("links")))?;
        let strangers = hooks.strangers(Watcher::start()?.view(), &[]).context("cannot inspect the devices' hooks")?;
        for stranger in &strangers {
            let place = format!("the {} hook of {}", stranger.hook, stranger.device);
            if self.orphans {
                hooks.evict(stranger).with_context(|| format!("cannot remove the program on {place}"))?;
                println!("Removed the program on {place}.");
            } else {
                eprintln!("warning: {place} has a Fairlead program from another --pin-dir; --orphans removes it");
            }
        }
        // The table goes last, and stays for as long as any program may tag packets for it.
        if (self.orphans || (is_ours && strangers.is_empty())) && netfilter::cleanup()? {
            println!("Removed the nftables table `inet fairlead`.");
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// Returns the number of hooks.
fn remove(pins: PinDir) -> Result<usize> {
    let agents = pins.lock_out_agents()?;
    let mut hooks = preflight::hooks(Hooks::open(&pins))?;
    let foreign = preflight::is_foreign(&pins)?;
    ensure!(
        !(foreign && hooks.has_filters()?),
        "{} holds the datapath of another network namespace, whose TC filters only a cleanup run there can remove; if \
         that namespace is gone, delete the directory",
        pins.path().display()
    );
    // Routes go first, so that routers stop sending here. Those in sight from another namespace are not this node's.
    if foreign {
        eprintln!("warning: the datapath is another network namespace's, so any routes announced there stay");
    } else {
        announce::cleanup()?;
    }
    let mut removed = hooks.detach_sockets().context("cannot remove the socket hooks")?;
    for index in hooks.devices()? {
        removed += hooks.detach(index).with_context(|| format!("cannot remove the hooks of device {index}"))?;
    }
    let path = pins.path().to_owned();
    pins.remove(agents).with_context(|| format!("cannot remove {}", path.display()))?;
    Ok(removed)
}
