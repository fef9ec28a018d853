//! The pin directory: everything of the datapath that outlives an agent.
//!
//! | Entry | Holds |
//! |---|---|
//! | `state/` | Maps that all generations share. |
//! | `generations/N/` | One load of the programs, with its plan tables. |
//! | `current` | A symlink to the generation that the hooks run. |
//! | `links/` | The links that keep the programs attached. |
//! | `locks/` | Empty folders that agents lock. |
//! | `status` | The agent's last report, in a map, since bpffs holds no plain files. |
//! | `namespace`, `mounted` | Symlinks as notes: whose datapath this is, and that an agent mounted this bpffs. |

mod lock;
pub mod mounts;

use std::{
    fs, io,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail};

pub use self::lock::{Lock, Turn};
use crate::sys::bpf;

const FOLDERS: [&str; 5] = ["state", "generations", "links", "locks/serve", "locks/successor"];
/// In a generation: some hook may run its programs.
const USED: &str = "used";
/// How long a process that was just killed may take to let go of its locks.
const EXIT_GRACE: Duration = Duration::from_secs(2);

#[derive(Clone, Debug)]
pub struct PinDir {
    root: PathBuf,
}

/// A generation's folder. No agent removes it while this value lives.
#[derive(Debug)]
pub struct Generation {
    number: u64,
    path: PathBuf,
    _lock: Lock,
}

impl Generation {
    pub fn number(&self) -> u64 {
        self.number
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Called before the first link moves here. From then on only a finished move elsewhere frees the generation.
    pub fn mark_used(&self) -> io::Result<()> {
        write_note(&self.path.join(USED), "yes")
    }
}

impl PinDir {
    /// Finds a datapath to read.
    pub fn open(root: &Path) -> Result<Self> {
        match Self::find(root)? {
            Some(pins) => Ok(pins),
            None => bail!(
                "no Fairlead datapath is pinned in {}: start `fairlead run`, or pass the --pin-dir that the agent uses",
                root.display()
            ),
        }
    }

    /// `None` if no agent has left anything at `root`.
    pub fn find(root: &Path) -> Result<Option<Self>> {
        let unreadable = || format!("cannot read {}: run this as root, or in the agent's pod", root.display());
        let root = std::path::absolute(root).with_context(unreadable)?;
        let ours = root.join("locks").try_exists().with_context(unreadable)?;
        Ok((ours && mounts::is_bpffs(&root)).then_some(Self { root }))
    }

    /// Lays the directory out, mounting a bpffs if need be. [`Self::remove`] refuses while the lock is held.
    pub fn create(root: &Path) -> Result<(Self, Lock)> {
        let pins = Self { root: std::path::absolute(root)? };
        let mounted = mounts::ensure_bpffs(&pins.root)?;
        let cannot = || format!("cannot set up the pin directory {}; choose another with --pin-dir", root.display());
        fs::create_dir_all(&pins.root).with_context(cannot)?;
        let presence = Lock::shared(&pins.root).with_context(cannot)?;
        FOLDERS.iter().rev().try_for_each(|name| fs::create_dir_all(pins.root.join(name))).with_context(cannot)?;
        if mounted.as_ref() == Some(&pins.root) {
            write_note(&pins.root.join("mounted"), "yes").with_context(cannot)?;
        }
        Ok((pins, presence))
    }

    pub fn path(&self) -> &Path {
        &self.root
    }

    pub fn state(&self) -> PathBuf {
        self.root.join("state")
    }

    pub fn links(&self) -> PathBuf {
        self.root.join("links")
    }

    /// The generation that the hooks run.
    pub fn current(&self) -> Option<PathBuf> {
        Some(self.root.join(fs::read_link(self.root.join("current")).ok()?)).filter(|path| path.is_dir())
    }

    pub fn set_current(&self, generation: &Generation) -> io::Result<()> {
        write_note(&self.root.join("current"), &format!("generations/{}", generation.number))
    }

    /// Keeps other agents from loading, attaching or removing generations. Waits for them.
    pub fn lock_generations(&self) -> io::Result<Lock> {
        Lock::exclusive(&self.root.join("generations"))
    }

    /// As [`Self::lock_generations`], without waiting.
    pub fn try_lock_generations(&self) -> io::Result<Option<Lock>> {
        Lock::try_exclusive(&self.root.join("generations"))
    }

    /// Every generation's number and folder.
    pub fn generations(&self) -> io::Result<Vec<(u64, PathBuf)>> {
        let entries = fs::read_dir(self.root.join("generations"))?.flatten();
        Ok(entries.filter_map(|entry| Some((entry.file_name().to_str()?.parse().ok()?, entry.path()))).collect())
    }

    /// Makes an empty generation, having removed those that dead agents never finished filling.
    pub fn new_generation(&self, _generations: &Lock) -> io::Result<Generation> {
        let number = self.generations()?.iter().map(|(number, _)| number + 1).max().unwrap_or(1);
        self.remove_generations(|path| path.join(USED).symlink_metadata().is_err())?;
        let path = self.root.join(format!("generations/{number}"));
        fs::create_dir(&path)?;
        Ok(Generation { number, _lock: Lock::exclusive(&path)?, path })
    }

    /// Removes every generation that is neither current nor a live agent's. All links must be on the current one.
    pub fn prune_generations(&self, _generations: &Lock) -> io::Result<()> {
        self.remove_generations(|_| true)
    }

    fn remove_generations(&self, dead: impl Fn(&Path) -> bool) -> io::Result<()> {
        let current = self.current();
        for (_, path) in self.generations()? {
            if current.as_ref() != Some(&path) && dead(&path) && Lock::try_exclusive(&path)?.is_some() {
                fs::remove_dir_all(path)?;
            }
        }
        Ok(())
    }

    /// This agent's place in the line for the hooks.
    pub fn turn(&self) -> Turn {
        Turn::new(self.root.join("locks/serve"), self.root.join("locks/successor"))
    }

    /// Whether a live agent owns the hooks.
    pub fn has_agent(&self) -> bool {
        Lock::is_held(&self.root.join("locks/serve"))
    }

    /// The cookie of the network namespace that the datapath serves.
    pub fn namespace(&self) -> Option<u64> {
        fs::read_link(self.root.join("namespace")).ok()?.to_str()?.parse().ok()
    }

    pub fn set_namespace(&self, cookie: u64) -> io::Result<()> {
        write_note(&self.root.join("namespace"), &cookie.to_string())
    }

    /// Replaces the status document in one step.
    pub fn write_status(&self, document: &[u8]) -> io::Result<()> {
        let draft = self.root.join("status-new");
        absent_is_fine(fs::remove_file(&draft))?;
        bpf::pin_blob(document, &draft)?;
        fs::rename(draft, self.root.join("status"))
    }

    pub fn read_status(&self) -> io::Result<Option<Vec<u8>>> {
        bpf::read_blob(&self.root.join("status"))
    }

    /// Keeps agents out, for a cleanup. Fails while one runs.
    pub fn lock_out_agents(&self) -> Result<Lock> {
        Lock::exclusive_within(&self.root, EXIT_GRACE)?.with_context(|| {
            format!("an agent is running on {}: stop it first, or it would lose its datapath", self.root.display())
        })
    }

    /// Removes what Fairlead made, and nothing else: the directory may be shared, or be the bpffs itself.
    pub fn remove(self, agents: Lock) -> io::Result<()> {
        let mounted = self.root.join("mounted").symlink_metadata().is_ok();
        for name in ["current", "status", "namespace", "mounted"] {
            absent_is_fine(fs::remove_file(self.root.join(name)))?;
            absent_is_fine(fs::remove_file(self.root.join(format!("{name}-new"))))?;
        }
        // `locks` goes last: while it stands, an interrupted cleanup can be run again.
        for name in ["links", "generations", "state", "locks"] {
            absent_is_fine(fs::remove_dir_all(self.root.join(name)))?;
        }
        drop(agents);
        if mounted && fs::read_dir(&self.root)?.flatten().all(|entry| mounts::is_built_in(&entry.file_name())) {
            mounts::unmount(&self.root)?;
        }
        match fs::remove_dir(&self.root) {
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENOTEMPTY | libc::EBUSY)) => Ok(()),
            other => other,
        }
    }
}

/// Sets a symlink's target in one step.
pub(super) fn write_note(path: &Path, text: &str) -> io::Result<()> {
    let mut draft = path.as_os_str().to_owned();
    draft.push("-new");
    absent_is_fine(fs::remove_file(&draft))?;
    symlink(text, &draft)?;
    fs::rename(draft, path)
}

pub(super) fn absent_is_fine(result: io::Result<()>) -> io::Result<()> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        other => other,
    }
}
