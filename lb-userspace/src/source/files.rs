//! Manifest files as the source, read again whenever they change.

use std::{
    collections::BTreeMap,
    fs,
    hash::{DefaultHasher, Hasher},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use rustc_hash::{FxHashMap, FxHashSet};
use tokio::time::{self, Instant};
use tracing::{debug, warn};

use super::{MAX_MANIFEST_BYTES, Manifest, Sink, decode::Id, defined_again, manifest_files};
use crate::{
    files::{FileWatch, Stamp, documents},
    kube::{Health, Tracker},
    plan::Object,
};

/// Editors remove or empty a file on the way to saving it, so that counts only once it has lasted this long.
const VANISH_GRACE: Duration = Duration::from_millis(100);
/// Two writes this close together may leave the same timestamps.
const CLOCK_GRAIN: Duration = Duration::from_secs(2);

/// A file: the position of the path that led to it, and its own path. Of two definitions, the later place's counts.
type Place = (usize, Arc<Path>);

#[derive(Default)]
struct File {
    /// `None`: look at the content next time, whatever the metadata says.
    stamp: Option<Stamp>,
    content_hash: Option<u64>,
    ids: Vec<Id>,
    error: Option<String>,
    /// Since when it has been missing or empty.
    vanished: Option<Instant>,
}

pub(super) struct Files {
    paths: Vec<PathBuf>,
    watch: FileWatch,
    tracker: Tracker,
    files: BTreeMap<Place, File>,
    /// Each object's definitions, sorted by place.
    definitions: FxHashMap<Id, Vec<(Place, Object)>>,
    problems: Vec<String>,
    recheck: Option<Instant>,
    /// The first listing still waits for every file to parse.
    withheld: bool,
}

impl Files {
    /// Fails if a path cannot be read, or holds files and none that parses.
    pub fn start(paths: Vec<PathBuf>, withheld: bool, health: &Health, sink: &mut impl Sink) -> Result<Self> {
        let watch = FileWatch::new(paths.iter().cloned());
        paths.iter().try_for_each(|path| manifest_files(path).map(drop)).context("check --manifests")?;
        let (files, definitions, problems, recheck) = Default::default();
        let mut this = Self {
            paths,
            watch,
            tracker: health.track(Duration::MAX),
            files,
            definitions,
            problems,
            recheck,
            withheld,
        };
        let problems = this.scan(sink);
        for index in 0..this.paths.len() {
            let files = this.files.iter().filter(|(place, _)| place.0 == index);
            let errors: Option<Vec<_>> = files.map(|(_, file)| file.error.as_deref()).collect();
            if let Some(errors) = errors.filter(|errors| !errors.is_empty()) {
                bail!("{}", errors.join("\n"));
            }
        }
        this.report(problems);
        Ok(this)
    }

    pub fn is_listed(&self) -> bool {
        !self.withheld
    }

    /// Waits for a change and takes it in. Cancel-safe.
    pub async fn advance(&mut self, sink: &mut impl Sink) {
        match self.recheck {
            Some(deadline) => drop(time::timeout_at(deadline, self.watch.changed()).await),
            None => self.watch.changed().await,
        }
        let problems = self.scan(sink);
        self.report(problems);
    }

    fn report(&mut self, problems: Vec<String>) {
        self.withheld &= !problems.is_empty();
        let outcome = match self.withheld {
            true => "The datapath keeps its earlier plan until this file is mended or removed",
            false => "Its last good objects stay",
        };
        for problem in problems.iter().filter(|problem| !self.problems.contains(problem)) {
            warn!("{problem}. {outcome}");
        }
        match problems.first() {
            None => drop(self.tracker.heard()),
            Some(first) if problems != self.problems => drop(self.tracker.failed(first)),
            Some(_) => {}
        }
        self.problems = problems;
    }

    /// Takes in all files at once, so that an object can move between two without a gap. Returns what is wrong.
    fn scan(&mut self, sink: &mut impl Sink) -> Vec<String> {
        let (mut problems, mut touched) = (Vec::new(), FxHashSet::default());
        let mut before = std::mem::take(&mut self.files);
        self.recheck = None;
        for (index, path) in self.paths.clone().iter().enumerate() {
            let listed = manifest_files(path).unwrap_or_else(|error| {
                problems.push(format!("{error:#}"));
                self.files.extend(before.extract_if(.., |place, _| place.0 == index));
                Vec::new()
            });
            for path in listed {
                let place = (index, Arc::from(path));
                let mut file = before.remove(&place).unwrap_or_default();
                match self.refresh(&place, &mut file, &mut touched) {
                    Ok(()) => {}
                    // It left its folder just after the listing.
                    Err(_) if *place.1 != *self.paths[index] && !place.1.exists() => {
                        before.insert(place, file);
                        continue;
                    }
                    Err(error) => file.error = Some(format!("{error:#}")),
                }
                problems.extend(file.error.clone());
                self.files.insert(place, file);
            }
        }
        for (place, mut file) in before {
            file.stamp = None;
            if self.has_stayed_away(&mut file) {
                self.define(&place, &mut file, Manifest::default(), &mut touched);
            } else {
                self.files.insert(place, file);
            }
        }
        for id in touched {
            match self.definitions.get(&id).and_then(|definitions| definitions.last()) {
                Some((_, object)) => sink.put(&id.1, object.clone()),
                None => sink.remove(id.0, &id.1),
            }
        }
        problems
    }

    fn has_stayed_away(&mut self, file: &mut File) -> bool {
        let deadline = *file.vanished.get_or_insert_with(Instant::now) + VANISH_GRACE;
        let lasted = file.ids.is_empty() || deadline <= Instant::now();
        if !lasted {
            self.recheck = Some(self.recheck.map_or(deadline, |other| other.min(deadline)));
        }
        lasted
    }

    fn refresh(&mut self, place: &Place, file: &mut File, touched: &mut FxHashSet<Id>) -> Result<()> {
        let path = &*place.1;
        let metadata = fs::metadata(path).with_context(|| format!("cannot read {}", path.display()))?;
        let stamp = Stamp::of(&metadata);
        // A pipe can be read only once.
        if file.stamp == Some(stamp) || !metadata.is_file() && file.content_hash.is_some() {
            return Ok(());
        }
        let recent = metadata.modified().is_ok_and(|time| time.elapsed().is_ok_and(|age| age < CLOCK_GRAIN));
        let last_hash = file.content_hash.take();
        file.stamp = None;
        let bytes = documents::read_bytes(path, MAX_MANIFEST_BYTES)?;
        file.content_hash = last_hash;
        let unfinished = last_hash.is_some() && self.watch.is_being_written(path);
        if unfinished || bytes.is_empty() && !self.has_stayed_away(file) {
            return Ok(());
        }
        file.vanished = None;
        file.stamp = Some(stamp).filter(|_| !recent);
        let mut hasher = DefaultHasher::new();
        hasher.write(&bytes);
        if file.content_hash.replace(hasher.finish()) != Some(hasher.finish()) {
            let manifest = Manifest::parse(path, &bytes)?;
            debug!("read {} objects from {}", manifest.objects.len(), path.display());
            manifest.errors.iter().chain(&manifest.warnings).for_each(|problem| warn!("{problem}"));
            self.tracker.count(|counts| {
                counts.listings += 1;
                counts.invalid_objects += manifest.errors.len() as u64;
            });
            file.error = None;
            self.define(place, file, manifest, touched);
        }
        Ok(())
    }

    /// Replaces a file's definitions. An object that has gone bad keeps its last good one.
    fn define(&mut self, place: &Place, file: &mut File, manifest: Manifest, touched: &mut FxHashSet<Id>) {
        let skipped: FxHashSet<_> = manifest.skipped.into_iter().collect();
        for id in file.ids.extract_if(.., |id| !skipped.contains(id)) {
            let definitions = self.definitions.entry(id.clone()).or_default();
            definitions.retain(|(other, _)| other != place);
            if definitions.is_empty() {
                self.definitions.remove(&id);
            }
            touched.insert(id);
        }
        for (id, object) in manifest.objects {
            let definitions = self.definitions.entry(id.clone()).or_insert_with(|| Vec::with_capacity(1));
            match definitions.binary_search_by(|(other, _)| other.cmp(place)) {
                Ok(at) => definitions[at].1 = object,
                Err(at) => {
                    if let Some(((_, other), _)) = definitions.first() {
                        warn!("{} and {}: {}", other.display(), place.1.display(), defined_again(&id));
                    }
                    definitions.insert(at, (place.clone(), object));
                    file.ids.push(id.clone());
                }
            }
            touched.insert(id);
        }
    }
}
