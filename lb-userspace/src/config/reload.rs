//! Follows the configuration files while the agent runs.

use std::{
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use tokio::{runtime, sync::watch, time};
use tracing::{error, info, warn};

use super::{Loaded, RunArgs, Settings, args::environment, fields::FIELDS};
use crate::{
    files::{FileWatch, Stamp},
    logging,
};

/// Half of a file can be valid too, so a file counts only once it has stood still this long.
const SETTLE: Duration = Duration::from_millis(200);

/// The settings that changed files lead to. An invalid file is logged and yields nothing.
pub struct Reloads {
    settings: watch::Receiver<Arc<Settings>>,
    valid: Arc<AtomicBool>,
}

impl Reloads {
    pub(super) fn start(args: RunArgs) -> Result<(Arc<Settings>, Self)> {
        // A pipe can be read only once.
        let files = args.files(&environment).into_iter().map(|(path, _)| path).collect::<Vec<_>>();
        let can_reread = !files.is_empty() && files.iter().all(|path| path.is_file());
        let loaded_from = versions(&files);
        let Loaded { settings, warnings, empty_files, .. } = args.load()?;
        logging::configure(settings.log_level, settings.log_format);
        for warning in &warnings {
            warn!("{warning}");
        }
        let settings = Arc::new(settings);
        let (sender, receiver) = watch::channel(settings.clone());
        let valid = Arc::new(AtomicBool::new(true));
        if can_reread {
            let watcher = Watcher { args, files, sender, valid: valid.clone(), warnings, empty_files };
            let thread = thread::Builder::new().name("fairlead-config".into());
            let cannot = "cannot watch the configuration";
            // Its own runtime, so that a caller needs none.
            let runtime = runtime::Builder::new_current_thread().enable_all().build().context(cannot)?;
            thread.spawn(move || runtime.block_on(watcher.run(loaded_from))).context(cannot)?;
        }
        Ok((settings, Self { settings: receiver, valid }))
    }

    /// Waits for settings that differ from the last. Cancel-safe.
    pub async fn next(&mut self) -> Arc<Settings> {
        if self.settings.changed().await.is_err() {
            std::future::pending::<()>().await;
        }
        self.settings.borrow_and_update().clone()
    }

    /// Tells whether the files, as they now are, were accepted.
    pub fn validity(&self) -> impl Fn() -> bool + Send + Sync + 'static + use<> {
        let valid = self.valid.clone();
        move || valid.load(Ordering::Relaxed)
    }
}

/// `None` for a file that is missing.
type Versions = Vec<Option<Stamp>>;

fn versions(files: &[PathBuf]) -> Versions {
    files.iter().map(|path| path.metadata().ok().as_ref().map(Stamp::of)).collect()
}

struct Watcher {
    args: RunArgs,
    files: Vec<PathBuf>,
    sender: watch::Sender<Arc<Settings>>,
    valid: Arc<AtomicBool>,
    warnings: Vec<String>,
    empty_files: Vec<String>,
}

impl Watcher {
    async fn run(mut self, mut loaded_from: Versions) {
        let mut watch = FileWatch::new(self.files.clone());
        while !self.sender.is_closed() {
            let seen = versions(&self.files);
            if seen == loaded_from {
                watch.changed().await;
                continue;
            }
            time::sleep(SETTLE).await;
            let loaded = self.load();
            if versions(&self.files) == seen && !self.files.iter().any(|file| watch.is_being_written(file)) {
                loaded_from = seen;
                self.valid.store(loaded.is_ok(), Ordering::Relaxed);
                match loaded {
                    Ok(loaded) => self.publish(loaded),
                    Err(error) => error!("the configuration is invalid, and the last good one stays: {error:#}"),
                }
            }
        }
    }

    /// A failed export or a full disk leaves an empty file, which must not put a running agent back to its defaults.
    fn load(&self) -> Result<Loaded> {
        let loaded = self.args.load()?;
        if let Some(file) = loaded.empty_files.iter().find(|file| !self.empty_files.contains(file)) {
            bail!("{file} has become empty; to unset every field, keep its apiVersion and kind");
        }
        Ok(loaded)
    }

    fn publish(&mut self, Loaded { mut settings, warnings, empty_files, .. }: Loaded) {
        for warning in warnings.iter().filter(|warning| !self.warnings.contains(warning)) {
            warn!("{warning}");
        }
        (self.warnings, self.empty_files) = (warnings, empty_files);
        let current = self.sender.borrow().clone();
        let mut changed = Vec::new();
        for field in FIELDS.iter() {
            let (old, new) = ((field.get)(&current), (field.get)(&settings));
            if old != new && field.fixed {
                warn!("{} is now {new}, but stays {old} until the agent is restarted", field.name);
                let old = if old.is_null() { "".into() } else { old };
                if let Err(reason) = (field.set)(&mut settings, &old) {
                    return error!("the configuration is not reloaded: cannot keep {} {old}: {reason}", field.name);
                }
            } else if old != new {
                changed.push(format!("{} = {new}", field.name));
            }
        }
        if !changed.is_empty() {
            logging::configure(settings.log_level, settings.log_format);
            info!("configuration reloaded: {}", changed.join(", "));
            self.sender.send_replace(Arc::new(settings));
        }
    }
}
