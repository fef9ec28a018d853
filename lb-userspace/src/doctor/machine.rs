//! The kernel, and what the agent needs of it before it can load anything.

use std::{fs, io};

use aya::{
    programs::ProgramType,
    sys::{BpfHelper, is_helper_supported},
};
use nix::sys::statfs::{SYSFS_MAGIC, statfs};

use super::{Finding, Node, fail, ok};
use crate::{
    config::SocketLb,
    dataplane::pins::mounts::{self, Cgroup},
};

/// The newest things that each kind of program needs. Vendors backport them, so the kernel's version says nothing.
const FEATURES: [(&str, ProgramType, BpfHelper); 3] = [
    ("bpf_redirect_neigh in TC", ProgramType::SchedClassifier, BpfHelper::BPF_FUNC_redirect_neigh),
    ("multi-buffer XDP", ProgramType::Xdp, BpfHelper::BPF_FUNC_xdp_get_buff_len),
    ("bpf_set_retval in socket hooks", ProgramType::CgroupSockAddr, BpfHelper::BPF_FUNC_set_retval),
];

pub fn kernel(_: &Node<'_>) -> io::Result<Finding> {
    let release = nix::sys::utsname::uname()?.release().to_string_lossy().into_owned();
    for (feature, program, helper) in FEATURES {
        if !is_helper_supported(program, helper).map_err(io::Error::other)? {
            return fail(format!("Linux {release} lacks {feature}"), "boot Linux 6.1 or newer");
        }
    }
    ok(format!("Linux {release}"))
}

pub fn privileges(_: &Node<'_>) -> io::Result<Finding> {
    let status = fs::read_to_string("/proc/self/status")?;
    let effective = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:")?.trim(), 16).ok());
    // CAP_SYS_ADMIN stands in for CAP_BPF and CAP_PERFMON, and mounting needs it anyway.
    let needed = [(12, "CAP_NET_ADMIN"), (13, "CAP_NET_RAW"), (21, "CAP_SYS_ADMIN")];
    let missing: Vec<_> =
        needed.iter().filter(|(bit, _)| effective.unwrap_or(0) & 1 << bit == 0).map(|n| n.1).collect();
    if !missing.is_empty() {
        return fail(format!("this process lacks {}", missing.join(", ")), "run as root, or in a privileged container");
    }
    ok("may load and attach BPF programs")
}

pub fn bpffs(node: &Node<'_>) -> io::Result<Finding> {
    let pin_dir = std::path::absolute(&node.settings.pin_dir)?;
    let (existing, shown) = (pin_dir.ancestors().find(|path| path.exists()).unwrap_or(&pin_dir), pin_dir.display());
    if mounts::is_bpffs(existing) {
        return ok(format!("{shown} is on a BPF file system"));
    }
    let point = if statfs(existing)?.filesystem_type() == SYSFS_MAGIC { existing } else { &pin_dir };
    if point.exists() && !fs::read_dir(point).is_ok_and(|mut entries| entries.next().is_none()) {
        return fail(
            format!("{shown} is not on a BPF file system, and {} is no empty folder to mount one on", point.display()),
            "run `mount -t bpf bpf /sys/fs/bpf`, and set pinDir to a folder under it",
        );
    }
    ok(format!("the agent will mount a BPF file system on {}", point.display()))
}

pub fn cgroup(node: &Node<'_>) -> io::Result<Finding> {
    if node.settings.socket_lb == SocketLb::Off {
        return ok("not needed: socketLB is off");
    }
    match node.settings.cgroup_root.as_deref() {
        Some(path) if Cgroup::open(Some(path)).is_ok() => ok(format!("{} is a cgroup v2 folder", path.display())),
        Some(path) => fail(
            format!("cgroupRoot, {}, is not a cgroup v2 folder", path.display()),
            "unset cgroupRoot, or set it to the folder that `findmnt -t cgroup2` shows",
        ),
        None if fs::read_to_string("/proc/filesystems")?.contains("cgroup2") => ok("the kernel has cgroup v2"),
        None => fail("the kernel has no cgroup v2", "boot a kernel with CONFIG_CGROUP_BPF, or set socketLB to off"),
    }
}
