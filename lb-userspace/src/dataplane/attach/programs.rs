//! A generation's programs, opened from their pins.

use std::path::Path;

use anyhow::{Context, Result};
use aya::programs::{ProgramFd, ProgramInfo};
use aya_obj::generated::bpf_attach_type::{self, *};

/// Each program's name in the kernel starts so.
pub(super) const NAME_PREFIX: &str = "fairlead";

/// The hooks that show a socket its frontend come first, so that none is balanced before it can be answered.
pub(super) const SOCKET_HOOKS: [(&str, bpf_attach_type); 8] = [
    ("recvmsg4", BPF_CGROUP_UDP4_RECVMSG),
    ("recvmsg6", BPF_CGROUP_UDP6_RECVMSG),
    ("getpeername4", BPF_CGROUP_INET4_GETPEERNAME),
    ("getpeername6", BPF_CGROUP_INET6_GETPEERNAME),
    ("sendmsg4", BPF_CGROUP_UDP4_SENDMSG),
    ("sendmsg6", BPF_CGROUP_UDP6_SENDMSG),
    ("connect4", BPF_CGROUP_INET4_CONNECT),
    ("connect6", BPF_CGROUP_INET6_CONNECT),
];

#[derive(Debug)]
pub(super) struct Program {
    pub fd: ProgramFd,
    pub id: u32,
}

impl Program {
    pub fn open(generation: &Path, name: &str) -> Result<Self> {
        let path = generation.join("programs").join(name);
        let cannot = || format!("cannot open the pinned program {}", path.display());
        let info = ProgramInfo::from_pin(&path).with_context(cannot)?;
        Ok(Self { id: info.id(), fd: info.fd().with_context(cannot)? })
    }
}

/// The programs that go on devices.
#[derive(Debug)]
pub struct Programs {
    pub(super) xdp: Program,
    pub(super) ingress: Program,
    pub(super) egress: Program,
}

impl Programs {
    pub fn open(generation: &Path) -> Result<Self> {
        let open = |name| Program::open(generation, name);
        Ok(Self { xdp: open("xdp")?, ingress: open("tc_ingress")?, egress: open("tc_egress")? })
    }

    pub(super) fn ids(&self) -> [u32; 3] {
        [self.xdp.id, self.ingress.id, self.egress.id]
    }
}
