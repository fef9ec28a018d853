//! The Service proxies of a node: Fairlead's agent, and kube-proxy.

use std::{
    net::SocketAddr,
    ops::Deref,
    os::unix::process::CommandExt,
    process::{Command, Output},
    sync::{Arc, Mutex},
};

use aya::programs::{SchedClassifier, TcAttachType};
use nix::{
    mount::{MsFlags, mount},
    sched::{CloneFlags, unshare},
};
use serde_json::Value;

use crate::{CLUSTER_CIDR, Hook, Host, Node, Process, Source, eventually, tool, wait_until};

/// Where an agent serves `/readyz`, `/healthz` and `/livez`, as seen from its node.
pub const HEALTH: SocketAddr = on_loopback(10256);
/// Where an agent serves `/metrics`, as seen from its node.
pub const METRICS: SocketAddr = on_loopback(10249);
/// kube-proxy's health port, which is moved so that it can run beside an agent.
pub const KUBE_PROXY_HEALTH: SocketAddr = on_loopback(10266);
pub const KUBE_PROXY_METRICS: SocketAddr = on_loopback(10269);

/// Zeroing tables of the default sizes is a third of an agent's start.
const SMALL_TABLES: [(&str, u32); 4] =
    [("--max-flows", 32_768), ("--max-services", 1024), ("--max-endpoints", 32_768), ("--max-affinities", 4096)];

const fn on_loopback(port: u16) -> SocketAddr {
    SocketAddr::new(std::net::IpAddr::V4(std::net::Ipv4Addr::LOCALHOST), port)
}

/// Every proxy started on a node, oldest first.
#[derive(Default)]
pub(crate) struct Proxies {
    agents: Mutex<Vec<Agent>>,
    kube_proxies: Mutex<Vec<Arc<Process>>>,
}

/// A `fairlead run` process. Unless stopped, it lives as long as its node.
#[derive(Clone)]
pub struct Agent {
    process: Arc<Process>,
    host: Host,
}

impl Deref for Agent {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl Agent {
    /// Whether the node's `/readyz` answers 200. While two agents overlap, either may answer.
    pub fn is_ready(&self) -> bool {
        self.host.try_get(HEALTH, "/readyz").is_ok_and(|response| response.status == 200)
    }

    #[track_caller]
    pub fn wait_ready(&self) {
        wait_until(&format!("the agent on {} to be ready", self.host.name()), || {
            self.assert_running();
            self.is_ready()
        });
    }

    /// The text of `/metrics`.
    pub fn metrics(&self) -> String {
        self.host.get(METRICS, "/metrics").body
    }
}

impl Host {
    /// The binary under test, to be run in this host with a `/sys` that shows the host's own devices.
    pub fn fairlead(&self) -> Command {
        let mut command = self.command(self.binary());
        command.env("NO_COLOR", "1");
        // SAFETY: the closure makes two system calls and does not allocate.
        unsafe {
            command.pre_exec(|| {
                unshare(CloneFlags::CLONE_NEWNS)?;
                Ok(mount(Some(c"sysfs"), c"/sys", Some(c"sysfs"), MsFlags::empty(), None::<&str>)?)
            })
        };
        command
    }
}

impl Node {
    /// `fairlead run` with `args`, and those flags that keep it inside the lab unless `args` name them.
    pub fn bare_agent_command(&self, args: &[&str]) -> Command {
        let mut args: Vec<String> = args.iter().map(|arg| arg.to_string()).collect();
        default_flag(&mut args, "--pin-dir", self.pin_dir().display());
        default_flag(&mut args, "--cgroup-root", self.cgroup_root().display());
        default_flag(&mut args, "--conntrack-max-per-core", 0);
        let mut command = self.fairlead();
        command.arg("run").args(args);
        command
    }

    /// `fairlead run` as the lab runs it. A flag in `args` replaces the lab's own of that name.
    pub fn agent_command(&self, args: &[&str]) -> Command {
        let mut args: Vec<String> = args.iter().map(|arg| arg.to_string()).collect();
        for (flag, value) in self.options.agent_flags.iter().rev() {
            default_flag(&mut args, flag, value);
        }
        // A flag would override whatever sizes a file names.
        if self.options.small_tables && !has_flag(&args, "--config") && !has_flag(&args, "--instance-config") {
            SMALL_TABLES.iter().for_each(|(flag, size)| default_flag(&mut args, flag, size));
        }
        default_flag(&mut args, "--node-name", self.name());
        default_flag(&mut args, "--cluster-cidr", CLUSTER_CIDR);
        default_flag(&mut args, "--xdp", if self.options.hook == Hook::Xdp { "native" } else { "off" });
        match &self.source {
            _ if has_flag(&args, "--manifests") || has_flag(&args, "--kubeconfig") => {}
            Source::Manifests(dir) => default_flag(&mut args, "--manifests", dir.display()),
            Source::Kubeconfig(file) => default_flag(&mut args, "--kubeconfig", file.display()),
        }
        self.bare_agent_command(&args.iter().map(String::as_str).collect::<Vec<_>>())
    }

    /// Starts an agent from one of the commands above, without waiting for it.
    pub fn spawn_agent(&self, command: Command) -> Agent {
        let agent = Agent { process: Arc::new(self.spawn("agent", command)), host: Host::clone(self) };
        let mut agents = self.proxies.agents.lock().unwrap();
        // Of those that have ended, only the latest is kept for its log.
        let latest = agents.pop();
        agents.retain(|agent| agent.is_running());
        agents.extend(latest.into_iter().chain([agent.clone()]));
        agent
    }

    /// Starts an agent, with flags as for [`Node::agent_command`], and waits until it is ready.
    #[track_caller]
    pub fn start_agent(&self, args: &[&str]) -> Agent {
        let agent = self.spawn_agent(self.agent_command(args));
        agent.wait_ready();
        agent
    }

    /// Kills the agent with SIGKILL, and starts another.
    #[track_caller]
    pub fn restart_agent(&self, args: &[&str]) -> Agent {
        self.agent().kill();
        self.start_agent(args)
    }

    /// The agent that was started last.
    #[track_caller]
    pub fn agent(&self) -> Agent {
        self.proxies.agents.lock().unwrap().last().cloned().expect("an agent on this node")
    }

    pub fn has_agent(&self) -> bool {
        self.proxies.agents.lock().unwrap().iter().any(|agent| agent.is_running())
    }

    pub(crate) fn has_proxy(&self) -> bool {
        self.has_agent() || self.proxies.kube_proxies.lock().unwrap().iter().any(|proxy| proxy.is_running())
    }

    /// Waits until a device has a TC program in each direction.
    #[track_caller]
    pub fn wait_attached(&self, device: &str) {
        for (hook, word) in [(TcAttachType::Ingress, "ingress"), (TcAttachType::Egress, "egress")] {
            wait_until(&format!("a program at TC {word} of {device} on {}", self.name()), || {
                match self.run(|| SchedClassifier::query_tcx(device, hook).map(|(_, programs)| programs.len())) {
                    Ok(programs) => programs > 0,
                    Err(_) => self.exec(&format!("tc filter show dev {device} {word}")).contains("bpf"),
                }
            });
        }
    }

    /// Runs a `fairlead` command that reads this node's datapath. `--pin-dir` is added.
    pub fn cli(&self, args: &[&str]) -> Output {
        self.fairlead().args(args).arg("--pin-dir").arg(self.pin_dir()).output().expect("run fairlead")
    }

    /// As [`Node::cli`], for a command that must succeed and takes `-o json`.
    #[track_caller]
    pub fn cli_json(&self, args: &[&str]) -> Value {
        let output = self.cli(&[args, &["-o", "json"]].concat());
        assert!(output.status.success(), "fairlead {args:?} failed: {}", String::from_utf8_lossy(&output.stderr));
        serde_json::from_slice(&output.stdout).expect("JSON from fairlead")
    }

    /// The real kube-proxy in `mode` (`nftables` or `iptables`).
    pub fn kube_proxy_command(&self, mode: &str, args: &[&str]) -> Command {
        let Source::Kubeconfig(kubeconfig) = &self.source else { panic!("kube-proxy needs a lab with an API server") };
        let mut command = self.command(tool("kube-proxy"));
        command.arg("--kubeconfig").arg(kubeconfig).args(["--proxy-mode", mode, "--hostname-override", self.name()]);
        command.args([
            &format!("--cluster-cidr={CLUSTER_CIDR}"),
            &format!("--healthz-bind-address={KUBE_PROXY_HEALTH}"),
            &format!("--metrics-bind-address={KUBE_PROXY_METRICS}"),
            // These keep it from changing the whole machine.
            "--conntrack-max-per-core=0",
            "--conntrack-tcp-timeout-established=0",
            "--conntrack-tcp-timeout-close-wait=0",
            "--oom-score-adj=0",
        ]);
        command.args(args);
        command
    }

    /// Starts kube-proxy without waiting for it.
    pub fn spawn_kube_proxy(&self, mode: &str, args: &[&str]) -> Arc<Process> {
        let process = Arc::new(self.spawn("kube-proxy", self.kube_proxy_command(mode, args)));
        self.proxies.kube_proxies.lock().unwrap().push(process.clone());
        process
    }

    /// Starts kube-proxy and waits until it runs. [`crate::Lab::sync`] waits for its rules.
    #[track_caller]
    pub fn start_kube_proxy(&self, mode: &str, args: &[&str]) -> Arc<Process> {
        let process = self.spawn_kube_proxy(mode, args);
        eventually("kube-proxy to start", || {
            process.assert_running();
            self.try_get(KUBE_PROXY_HEALTH, "/livez")
        });
        process
    }
}

fn has_flag(args: &[String], flag: &str) -> bool {
    args.iter().any(|arg| arg.split('=').next() == Some(flag))
}

fn default_flag(args: &mut Vec<String>, flag: &str, value: impl std::fmt::Display) {
    if !has_flag(args, flag) {
        args.push(format!("{flag}={value}"));
    }
}
