//! Kubernetes and its companions: those on the search path, else conda-forge's, else their makers' releases.

use std::{
    env,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

use super::{cache, conda, download::Release};
use crate::shell;

const FOLDER: &str = "kubernetes-1.34";
const VERSION: &str = "1.34.3";
/// The oldest Kubernetes that the chart installs on.
const OLDEST_FOLDER: &str = "kubernetes-1.30";
const OLDEST_VERSION: &str = "1.30.14";
const CONDA_PACKAGES: &[&str] = &["kubernetes-server=1.34", "kubernetes-client=1.34", "etcd", "kubernetes-helm"];
const PROGRAMS: &[&str] = &[
    "etcd",
    "etcdctl",
    "kube-apiserver",
    "kube-controller-manager",
    "kube-scheduler",
    "kube-proxy",
    "kubelet",
    "kubectl",
    "helm",
];

/// The cache's folder of these programs.
pub fn program_dir() -> Result<PathBuf> {
    Ok(cache()?.join(FOLDER).join("bin"))
}

pub fn install(cache: &Path) -> Result<()> {
    let missing = || Vec::from_iter(PROGRAMS.iter().copied().filter(|name| shell::find(name).is_none()));
    if missing().is_empty() {
        return Ok(());
    }
    shell::step(&format!("Fetching {}", missing().join(", ")));
    if let Err(error) = conda::create(&cache.join(FOLDER), CONDA_PACKAGES) {
        shell::step(&format!("{error:#}, so taking the upstream releases"));
    }
    for program in missing() {
        release(program, VERSION).install(&program_dir()?.join(program)).with_context(|| {
            format!("cannot get {program}: put it on PATH or in KUBEBUILDER_ASSETS, or install micromamba")
        })?;
    }
    Ok(())
}

pub fn install_oldest_api_server(cache: &Path) -> Result<()> {
    let (prefix, program) = (cache.join(OLDEST_FOLDER), "kube-apiserver");
    let path = prefix.join("bin").join(program);
    if path.is_file() {
        return Ok(());
    }
    shell::step(&format!("Fetching {program} 1.30"));
    conda::create(&prefix, &["kubernetes-server=1.30"]).or_else(|error| {
        shell::step(&format!("{error:#}, so taking the upstream release"));
        let installed = release(program, OLDEST_VERSION).install(&path);
        installed.with_context(|| format!("cannot get {program} 1.30: put it at {}", path.display()))
    })
}

fn release(program: &str, kubernetes: &str) -> Release {
    let arch = if env::consts::ARCH == "aarch64" { "arm64" } else { "amd64" };
    match program {
        "etcd" | "etcdctl" => {
            let site = "https://github.com/etcd-io/etcd/releases/download/v3.5.21";
            let name = format!("etcd-v3.5.21-linux-{arch}");
            let member = Some(format!("{name}/{program}"));
            Release { url: format!("{site}/{name}.tar.gz"), checksums: format!("{site}/SHA256SUMS"), member }
        }
        "helm" => {
            let url = format!("https://get.helm.sh/helm-v4.2.0-linux-{arch}.tar.gz");
            Release { checksums: format!("{url}.sha256sum"), url, member: Some(format!("linux-{arch}/helm")) }
        }
        _ => {
            let url = format!("https://dl.k8s.io/release/v{kubernetes}/bin/linux/{arch}/{program}");
            Release { checksums: format!("{url}.sha256"), url, member: None }
        }
    }
}
