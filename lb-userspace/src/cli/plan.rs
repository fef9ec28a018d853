//! `fairlead plan`: what a node would program from some files, and why. It needs no cluster and no privileges.

use std::{
    collections::BTreeMap,
    io::{self, Read, Write},
    path::{Path, PathBuf},
    process::ExitCode,
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use rustc_hash::FxHashMap;
use serde::Serialize;

use super::{
    Output,
    frontends::{self, Row},
    print::{print, printable},
};
use crate::{
    config::RunArgs,
    files::documents,
    plan::{Owner, Planner, ServicePlan},
    source::{MAX_MANIFEST_BYTES, Manifest, defined_again, manifest_files},
};

#[derive(clap::Args)]
pub struct Args {
    /// Files or folders with Services, EndpointSlices and Nodes, as YAML or JSON. `-` is standard input.
    #[arg(short, long = "filename", value_name = "PATH", num_args = 1.., required_unless_present = "manifests")]
    files: Vec<PathBuf>,
    /// How to print.
    #[arg(short, long, value_enum, default_value_t)]
    output: Output,
    /// Exit with status 1 if there is any warning.
    #[arg(long)]
    strict: bool,
    #[command(flatten)]
    settings: RunArgs,
}

impl Args {
    pub fn run(self) -> Result<ExitCode> {
        let loaded = self.settings.load()?;
        let settings = Arc::new(loaded.settings);
        let mut warnings = loaded.warnings;
        let mut planner = Planner::new(settings.clone());
        read(if self.files.is_empty() { &settings.manifests } else { &self.files }, &mut planner, &mut warnings)?;
        if planner.own_node().is_none() && planner.other_nodes().next().is_some() {
            warnings
                .push(format!("the files have Nodes, but none is called {:?}; check --node-name", settings.node_name));
        }

        let plans: BTreeMap<_, _> =
            planner.plan().into_iter().filter_map(|(owner, plan)| Some((owner, plan?))).collect();
        for (owner, plan) in &plans {
            warnings.extend(plan.notices.iter().map(|notice| format!("{owner}: {}", notice.message)));
        }
        warnings.iter().for_each(|warning| eprintln!("warning: {}", printable(warning)));
        let report = Report::new(&planner, &plans, &warnings);
        print(self.output, &report, |out| report.table(out))?;
        Ok(if self.strict && !warnings.is_empty() { ExitCode::FAILURE } else { ExitCode::SUCCESS })
    }
}

fn read(paths: &[PathBuf], planner: &mut Planner, warnings: &mut Vec<String>) -> Result<()> {
    let mut manifests = Vec::new();
    for path in paths {
        if path == Path::new("-") {
            let (name, mut bytes) = ("standard input", Vec::new());
            io::stdin().take(MAX_MANIFEST_BYTES + 1).read_to_end(&mut bytes).context("cannot read standard input")?;
            let limit = MAX_MANIFEST_BYTES >> 20;
            ensure!(bytes.len() as u64 <= MAX_MANIFEST_BYTES, "{name} is larger than the limit of {limit} MiB");
            manifests.push((name.into(), Manifest::parse(Path::new(name), &bytes)?));
            continue;
        }
        let files = manifest_files(path)?;
        warnings.extend(files.is_empty().then(|| format!("{} has no .yaml, .yml or .json file", path.display())));
        for file in files {
            let manifest = Manifest::parse(&file, &documents::read_bytes(&file, MAX_MANIFEST_BYTES)?)?;
            manifests.push((file, manifest));
        }
    }
    let mut places = FxHashMap::default();
    for (file, manifest) in &manifests {
        warnings.extend(manifest.errors.iter().chain(&manifest.warnings).cloned());
        for (id, object) in &manifest.objects {
            if let Some(other) = places.insert(id, file).filter(|other| *other != file) {
                warnings.push(format!("{} and {}: {}", other.display(), file.display(), defined_again(id)));
            }
            planner.put(&id.1, object.clone());
        }
    }
    Ok(())
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Report<'a> {
    node: &'a str,
    frontends: Vec<Row<'a>>,
    health_checks: Vec<Health>,
    ignored: Vec<Ignored>,
    warnings: &'a [String],
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Health {
    service: String,
    port: u16,
    family: &'static str,
    local_endpoints: u32,
}

#[derive(Serialize, PartialEq, Eq, PartialOrd, Ord)]
struct Ignored {
    service: String,
    reason: &'static str,
}

impl<'a> Report<'a> {
    fn new(planner: &'a Planner, plans: &'a BTreeMap<Owner, Arc<ServicePlan>>, warnings: &'a [String]) -> Self {
        let (mut frontends, mut health_checks) = (Vec::new(), Vec::new());
        for (owner, plan) in plans {
            frontends.extend(plan.frontends.iter().map(|frontend| Row::new(owner.to_string(), frontend, &[])));
            let Some(check) = plan.health_check else { continue };
            for (family, count) in [("IPv4", check.local_v4), ("IPv6", check.local_v6)] {
                let health =
                    |local_endpoints| Health { service: owner.to_string(), port: check.port, family, local_endpoints };
                health_checks.extend(count.map(health));
            }
        }
        let mut ignored: Vec<_> =
            planner.ignored().map(|(key, reason)| Ignored { service: key.to_string(), reason }).collect();
        let gateways = planner.ignored_gateways();
        ignored.extend(gateways.map(|(key, reason)| Ignored { service: format!("gateway/{key}"), reason }));
        ignored.sort();
        Self { node: &planner.settings().node_name, frontends, health_checks, ignored, warnings }
    }

    fn table(&self, out: &mut impl Write) -> io::Result<()> {
        if self.frontends.is_empty() {
            writeln!(out, "No frontends on {}.", self.node)?;
        } else {
            frontends::table(out, &self.frontends)?;
        }
        if !self.health_checks.is_empty() || !self.ignored.is_empty() {
            writeln!(out)?;
        }
        for Health { service, port, family, local_endpoints } in &self.health_checks {
            writeln!(out, "{service}: health check port {port} counts {local_endpoints} local {family} endpoint(s)")?;
        }
        self.ignored.iter().try_for_each(|Ignored { service, reason }| writeln!(out, "{service} is ignored: {reason}"))
    }
}
