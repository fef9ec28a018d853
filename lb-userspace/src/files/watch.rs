//! Noticing that files may have changed, however they were replaced.

use std::{
    fs, io,
    os::{
        fd::{AsFd, AsRawFd, RawFd},
        unix::fs::MetadataExt,
    },
    path::{Path, PathBuf},
    time::Duration,
};

use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, InotifyEvent, WatchDescriptor};
use rustc_hash::{FxHashMap, FxHashSet};
use tokio::{io::unix::AsyncFd, time};
use tracing::warn;

/// Changes that inotify cannot see (a network file system, a folder that was replaced) are found this often.
const POLL: Duration = Duration::from_secs(1);
/// A file that is kept open after a write counts as finished once it has been left alone this long. An empty one
/// never does: `command > file` empties it long before a slow command writes.
const WRITER_PATIENCE: Duration = Duration::from_secs(2);

/// Differs whenever a file was written or replaced.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Stamp {
    inode: (u64, u64),
    size: u64,
    changed: (i64, i64),
}

impl Stamp {
    pub fn of(file: &fs::Metadata) -> Self {
        Self { inode: (file.dev(), file.ino()), size: file.len(), changed: (file.ctime(), file.ctime_nsec()) }
    }
}

/// Wakes its caller when files or folders may have changed. The caller compares for itself.
///
/// It watches the folders around the files, so renames and a ConfigMap's symlink swap are seen.
pub struct FileWatch {
    paths: Vec<PathBuf>,
    inotify: Option<AsyncFd<Descriptor>>,
    folders: FxHashMap<WatchDescriptor, PathBuf>,
    /// Files that were written to and are not closed yet, with the time of the last write.
    open: FxHashMap<PathBuf, time::Instant>,
    next_poll: time::Instant,
}

struct Descriptor(Inotify);

impl AsRawFd for Descriptor {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_fd().as_raw_fd()
    }
}

impl FileWatch {
    /// Call inside a tokio runtime, and before first reading the files.
    pub fn new(paths: impl IntoIterator<Item = PathBuf>) -> Self {
        let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC)
            .map_err(io::Error::from)
            // SAFETY: the descriptor is owned by the value registered, which never closes or replaces it.
            .and_then(|inotify| Ok(unsafe { AsyncFd::register(Descriptor(inotify)) }?))
            .inspect_err(|error| warn!("cannot use inotify ({error}); looking for changed files every {POLL:?}"))
            .ok();
        let (paths, next_poll) = (paths.into_iter().collect(), time::Instant::now() + POLL);
        let mut watch = Self { paths, inotify, folders: FxHashMap::default(), open: FxHashMap::default(), next_poll };
        watch.watch_folders();
        watch
    }

    /// Returns when a file was closed after writing, renamed, linked or removed, and once a second besides.
    /// Cancel-safe.
    pub async fn changed(&mut self) {
        loop {
            let poll = time::sleep_until(self.next_poll);
            let Some(inotify) = &self.inotify else { break poll.await };
            tokio::select! {
                () = poll => break,
                Ok(mut ready) = inotify.readable() => ready.clear_ready(),
            }
            if self.take_events() {
                break;
            }
        }
        self.next_poll = time::Instant::now() + POLL;
        self.watch_folders();
    }

    /// Whether someone is midway through writing `path`. Ask after reading it: if so, what was read may be a part.
    pub fn is_being_written(&mut self, path: &Path) -> bool {
        if self.take_events() {
            self.next_poll = time::Instant::now();
        }
        !self.open.is_empty() && fs::canonicalize(path).is_ok_and(|path| self.open.contains_key(&path))
    }

    /// Returns whether a change was finished.
    fn take_events(&mut self) -> bool {
        let mut finished = false;
        while let Some(events) = self.inotify.as_ref().and_then(|inotify| inotify.get_ref().0.read_events().ok()) {
            for InotifyEvent { wd, mask, name, .. } in events {
                let path = self.folders.get(&wd).zip(name).map(|(folder, name)| folder.join(name));
                if mask.contains(AddWatchFlags::IN_IGNORED) {
                    self.folders.remove(&wd);
                }
                match (path, mask.contains(AddWatchFlags::IN_MODIFY)) {
                    (Some(path), true) => self.open.insert(path, time::Instant::now()),
                    (Some(path), false) => self.open.remove(&path),
                    (None, _) => None,
                };
                finished |= !mask.contains(AddWatchFlags::IN_MODIFY);
            }
        }
        let is_empty = |path: &Path| fs::metadata(path).is_ok_and(|file| file.len() == 0);
        self.open.retain(|path, written| written.elapsed() < WRITER_PATIENCE || is_empty(path));
        finished
    }

    fn watch_folders(&mut self) {
        let Some(inotify) = &self.inotify else { return };
        let events = AddWatchFlags::IN_CLOSE_WRITE
            | AddWatchFlags::IN_MODIFY
            | AddWatchFlags::IN_MOVE
            | AddWatchFlags::IN_CREATE
            | AddWatchFlags::IN_DELETE;
        let folder_of = |path: PathBuf| if path.is_dir() { Some(path) } else { path.parent().map(Path::to_owned) };
        // A symlink can change at either end.
        let ends = self.paths.iter().flat_map(|path| [std::path::absolute(path), fs::canonicalize(path)]).flatten();
        let folders: FxHashSet<_> = ends.filter_map(folder_of).flat_map(fs::canonicalize).collect();
        for folder in folders {
            // A folder that cannot be watched now is still polled, and tried again.
            if let Ok(descriptor) = inotify.get_ref().0.add_watch(&folder, events) {
                self.folders.insert(descriptor, folder);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[tokio::test]
    async fn a_writer_is_waited_for_as_long_as_its_file_is_empty() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("services.yaml");
        fs::write(&path, "old").unwrap();
        let mut watch = FileWatch::new([path.clone()]);
        let mut still_waits = || {
            assert!(watch.is_being_written(&path));
            watch.open.values_mut().for_each(|written| *written -= WRITER_PATIENCE);
            watch.is_being_written(&path)
        };
        let mut file = fs::File::create(&path).unwrap();
        assert!(still_waits());
        file.write_all(b"new").unwrap();
        assert!(!still_waits());
    }
}
