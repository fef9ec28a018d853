//! Manifest files, followed as they change.

use std::{collections::BTreeMap, fs, io::Write, os::unix::fs::symlink, path::PathBuf, sync::Arc, time::Duration};

use tempfile::tempdir;
use tokio::time::timeout;

use super::*;

const PATIENCE: Duration = Duration::from_secs(60);

fn service(name: &str, port: impl std::fmt::Display) -> String {
    let address = name.as_bytes()[0];
    format!(
        "kind: Service\nmetadata: {{name: {name}}}\nspec: {{clusterIP: 10.96.0.{address}, ports: [{{port: {port}}}]}}\n---\n"
    )
}

/// A feed from files, and the port of each Service that it has planned.
struct Follower {
    feed: Feed,
    ports: BTreeMap<String, u16>,
}

impl Follower {
    fn try_start(path: impl Into<PathBuf>) -> anyhow::Result<Self> {
        let feed = Feed::start(Arc::new(Settings { manifests: vec![path.into()], ..Settings::default() }))?;
        Ok(Self { feed, ports: BTreeMap::new() })
    }

    /// The state after the very next batch, so that a passing gap fails the test.
    async fn next(&mut self) -> String {
        let batch = timeout(PATIENCE, self.feed.next()).await.expect("a batch");
        assert!(batch.complete);
        for (owner, plan) in batch.changes {
            match plan {
                Some(plan) => self.ports.insert(owner.name.to_string(), plan.frontends[0].port),
                None => self.ports.remove(&*owner.name),
            };
        }
        Vec::from_iter(self.ports.iter().map(|(name, port)| format!("{name}:{port}"))).join(" ")
    }

    async fn problem(&self) -> String {
        let problem = async {
            loop {
                match self.feed.health().problem() {
                    Some(problem) => break problem,
                    None => tokio::time::sleep(Duration::from_millis(5)).await,
                }
            }
        };
        timeout(PATIENCE, problem).await.expect("a problem")
    }
}

#[tokio::test]
async fn a_folder_is_followed_and_bad_edits_lose_nothing() {
    let folder = tempdir().unwrap();
    let write = |name: &str, text: &str| fs::write(folder.path().join(name), text).unwrap();
    write("one.yaml", &(service("a", 1) + &service("b", 1)));
    write("one.yaml~", &service("x", 1));
    write(".hidden.yaml", &service("y", 1));
    let mut follower = Follower::try_start(folder.path()).unwrap();
    assert_eq!(follower.next().await, "a:1 b:1");

    write("one.yaml", &(service("a", "http") + &service("b", 2)));
    assert_eq!(follower.next().await, "a:1 b:2", "a bad object keeps its last good version");
    assert_eq!(follower.feed.health().counts().invalid_objects, 1);

    write("one.yaml", "kind: [");
    assert!(follower.problem().await.contains("one.yaml: line 1, column "));
    assert!(follower.feed.health().staleness() > Duration::ZERO);
    write(
        "two.JSON",
        r#"{"kind":"Service","metadata":{"name":"c"},"spec":{"clusterIP":"10.96.1.1","ports":[{"port":3}]}}"#,
    );
    assert_eq!(follower.next().await, "a:1 b:2 c:3", "a bad file keeps its objects and blocks no other");

    write("one.yaml", &service("a", 4));
    assert_eq!(follower.next().await, "a:4 c:3");
    assert_eq!(follower.feed.health().problem(), None);

    write("zero.yaml", &service("a", 5));
    assert_eq!(follower.next().await, "a:5 c:3", "the last definition counts");
    fs::remove_file(folder.path().join("zero.yaml")).unwrap();
    assert_eq!(follower.next().await, "a:4 c:3");
    write("one.yaml", "");
    assert_eq!(follower.next().await, "c:3");
}

#[tokio::test]
async fn half_a_file_is_not_applied() {
    let folder = tempdir().unwrap();
    fs::write(folder.path().join("one.yaml"), service("a", 1) + &service("b", 1)).unwrap();
    let mut follower = Follower::try_start(folder.path()).unwrap();
    assert_eq!(follower.next().await, "a:1 b:1");

    let mut file = fs::File::create(folder.path().join("one.yaml")).unwrap();
    file.write_all(service("a", 2).as_bytes()).unwrap();
    fs::write(folder.path().join("two.yaml"), service("c", 1)).unwrap();
    assert_eq!(follower.next().await, "a:1 b:1 c:1");
    file.write_all(service("b", 2).as_bytes()).unwrap();
    drop(file);
    assert_eq!(follower.next().await, "a:2 b:2 c:1");
}

#[tokio::test]
async fn a_config_maps_symlink_swap_is_followed() {
    for target in ["", "services.yaml"] {
        let volume = tempdir().unwrap();
        let at = |name: &str| volume.path().join(name);
        let publish = |version: &str, text: String| {
            fs::create_dir(at(version)).unwrap();
            fs::write(at(version).join("services.yaml"), text).unwrap();
            symlink(version, at("..data_tmp")).unwrap();
            fs::rename(at("..data_tmp"), at("..data")).unwrap();
        };
        publish("..1", service("a", 1));
        symlink("..data/services.yaml", at("services.yaml")).unwrap();
        let mut follower = Follower::try_start(at(target)).unwrap();
        assert_eq!(follower.next().await, "a:1");
        for version in 2..4 {
            publish(&format!("..{version}"), service("a", version));
            fs::remove_dir_all(at(&format!("..{}", version - 1))).unwrap();
            assert_eq!(follower.next().await, format!("a:{version}"));
        }
    }
}

#[tokio::test]
async fn a_start_is_refused_only_when_a_path_gives_nothing_readable() {
    let folder = tempdir().unwrap();
    let refusal = |path: PathBuf| format!("{:#}", Follower::try_start(path).err().expect("a refusal"));
    assert!(refusal(folder.path().join("absent")).starts_with("check --manifests: cannot read "));
    assert_eq!(Follower::try_start(folder.path()).unwrap().next().await, "");

    fs::write(folder.path().join("bad.yaml"), "a: b: c").unwrap();
    assert!(refusal(folder.path().into()).contains("bad.yaml: line 1, column "));
    fs::write(folder.path().join("good.yaml"), service("a", 1)).unwrap();
    assert_eq!(Follower::try_start(folder.path()).unwrap().next().await, "a:1");
}
