//! What the kernel itself says is attached, and programs that are not Fairlead's.

use std::{
    collections::BTreeMap,
    ffi::CString,
    fs::{self, File},
    io,
    os::{
        fd::{AsRawFd, FromRawFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::{Path, PathBuf},
};

use aya::programs::{ProgramInfo, SchedClassifier, TcAttachType};
use serde_json::Value;

use crate::{Host, Node};

const SCHED_CLS: u64 = 3;

/// The ids of the programs on a device's hooks, in the order they run.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Attached {
    pub xdp: Option<u32>,
    pub ingress: Vec<u32>,
    pub egress: Vec<u32>,
}

impl Host {
    pub fn programs_on(&self, device: &str) -> Attached {
        let id = |value: &Value| value["id"].as_u64().map(|id| id as u32);
        let tc = |hook, word| {
            let tcx = self.run(|| SchedClassifier::query_tcx(device, hook).map(|(_, all)| all).unwrap_or_default());
            let filters = self.exec(&format!("tc -json filter show dev {device} {word}"));
            let filters: Vec<Value> = serde_json::from_str(&filters).expect("JSON from tc");
            let filters = filters.iter().filter_map(|filter| id(&filter["options"]["prog"]));
            tcx.iter().map(ProgramInfo::id).chain(filters).collect()
        };
        Attached {
            xdp: id(&self.link(device)["xdp"]["prog"]),
            ingress: tc(TcAttachType::Ingress, "ingress"),
            egress: tc(TcAttachType::Egress, "egress"),
        }
    }

    /// The ids of the programs on the `connect4` hook of the host's cgroup.
    pub fn connect_programs(&self) -> Vec<u32> {
        const PROG_QUERY: u32 = 16;
        const INET4_CONNECT: u64 = 10;
        let cgroup = File::open(self.cgroup().path()).expect("open the cgroup");
        let mut ids = [0u32; 64];
        let mut attr = [cgroup.as_raw_fd() as u64 | INET4_CONNECT << 32, 0, ids.as_mut_ptr() as u64, 64, 0, 0, 0, 0];
        // SAFETY: the only pointer is to as many ids as the count beside it.
        unsafe { bpf(PROG_QUERY, &mut attr) };
        ids[..attr[3] as u32 as usize].to_vec()
    }

    /// Pins a TC program that drops frames of exactly `length` bytes, and leaves the rest to the next program.
    pub fn pin_tc_dropper(&self, length: u32) -> PathBuf {
        let code = [
            0x1261,                             // r2 = skb->len
            0xffff_ffff_0000_00b7,              // r0 = TC_ACT_UNSPEC
            0x1_0255 | u64::from(length) << 32, // if r2 != length, skip one
            0x2_0000_00b7,                      // r0 = TC_ACT_SHOT
            0x95,                               // exit
        ];
        self.pin_program(SCHED_CLS, &code, &format!("dropper-{length}"))
    }

    /// Pins a TC program that accepts everything, so that none after it runs.
    pub fn pin_tc_accepter(&self) -> PathBuf {
        self.pin_program(SCHED_CLS, &[0xb7, 0x95], "accepter")
    }

    /// Pins an XDP program that passes everything.
    pub fn pin_xdp_passer(&self) -> PathBuf {
        const XDP: u64 = 6;
        self.pin_program(XDP, &[0x2_0000_00b7, 0x95], "passer")
    }

    fn pin_program(&self, kind: u64, code: &[u64], name: &str) -> PathBuf {
        const PROG_LOAD: u32 = 5;
        const OBJ_PIN: u32 = 6;
        let path = self.sandbox().bpffs().join(format!("{name}-{}", self.name()));
        let c_path = CString::new(path.as_os_str().as_bytes()).expect("a path");
        let mut load = [kind | (code.len() as u64) << 32, code.as_ptr() as u64, c"MIT".as_ptr() as u64];
        // SAFETY: the code, the licence and the path outlive the calls, and the first call returns a new descriptor.
        unsafe {
            let program = OwnedFd::from_raw_fd(bpf(PROG_LOAD, &mut load));
            bpf(OBJ_PIN, &mut [c_path.as_ptr() as u64, program.as_raw_fd() as u64]);
        }
        path
    }
}

/// # Safety
/// The pointers in `attr` must be valid for `command`.
unsafe fn bpf(command: u32, attr: &mut [u64]) -> i32 {
    // SAFETY: the caller's promise.
    let result = unsafe { libc::syscall(libc::SYS_bpf, command, attr.as_mut_ptr(), size_of_val(attr)) };
    assert!(result >= 0, "bpf command {command}: {}", io::Error::last_os_error());
    result as i32
}

/// The names in a folder, sorted.
pub fn names_in(dir: &Path) -> Vec<String> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
    names.sort();
    names
}

impl Node {
    /// The folder of the generation that is serving.
    pub fn generation(&self) -> Option<PathBuf> {
        fs::read_link(self.pin_dir().join("current")).ok().map(|target| self.pin_dir().join(target))
    }

    /// The serving generation's programs, by name.
    pub fn programs(&self) -> BTreeMap<String, ProgramInfo> {
        let dir = self.generation().expect("a serving generation").join("programs");
        let info = |name: &str| ProgramInfo::from_pin(dir.join(name)).expect("a pinned program");
        names_in(&dir).into_iter().map(|name| (name.clone(), info(&name))).collect()
    }

    /// Asserts that each hook of these devices, and the cgroup's, runs the serving generation's program and no other.
    #[track_caller]
    pub fn assert_one_program_per_hook(&self, devices: &[&str]) {
        let programs = self.programs();
        let id = |name: &str| programs[name].id();
        for device in devices {
            let attached = self.programs_on(device);
            let (ingress, egress) = (vec![id("tc_ingress")], vec![id("tc_egress")]);
            assert_eq!(attached, Attached { xdp: attached.xdp.map(|_| id("xdp")), ingress, egress }, "on {device}");
        }
        assert_eq!(self.connect_programs(), [id("connect4")]);
    }

    /// What `fairlead status -o json` prints, with the agent up or down.
    #[track_caller]
    pub fn status(&self) -> Value {
        let output = self.cli(&["status", "-o", "json"]);
        let stderr = String::from_utf8_lossy(&output.stderr);
        serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("fairlead status failed: {stderr}"))
    }

    /// One device's entry in [`Node::status`], or null.
    pub fn device_status(&self, name: &str) -> Value {
        let status = self.status();
        status["devices"].as_array().into_iter().flatten().find(|device| device["name"] == name).cloned().into()
    }
}
