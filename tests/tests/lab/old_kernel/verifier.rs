//! What the verifier of Linux 6.1 makes of a BPF object: each program's deepest chain of calls.
//!
//! The verifier's figures are in its log, which aya keeps only when a load fails. So the programs are loaded here.

use std::{
    collections::{HashMap, HashSet},
    fmt, fs, io,
    os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd},
    path::Path,
};

use aya::{EbpfLoader, maps::MapData};
use aya_obj::{
    Function, Object, ProgramSection,
    generated::{
        BPF_F_XDP_HAS_FRAGS, BPF_PSEUDO_CALL, BPF_PSEUDO_FUNC, bpf_attach_type, bpf_attr, bpf_cmd, bpf_func_info,
        bpf_prog_info, bpf_prog_type,
    },
};
use lb_tests::{Node, names_in};

/// The `log_level` at which the verifier prints only its totals.
const LOG_STATS: u32 = 4;
/// Linux 6.1 rounds each frame up to this, and counts an empty frame as one too.
const FRAME_UNIT: u32 = 32;
const CALL: u8 = 0x85;
const LOAD_IMMEDIATE: u8 = 0x18;

/// Functions that call one another, outermost first, with the bytes of stack that each uses.
#[derive(Default)]
pub struct Chain(Vec<(String, u32)>);

impl Chain {
    pub fn bytes(&self) -> u32 {
        self.0.iter().map(|(_, depth)| depth.max(&1).next_multiple_of(FRAME_UNIT)).sum()
    }
}

impl fmt::Display for Chain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&Vec::from_iter(self.0.iter().map(|(name, depth)| format!("{name} {depth}"))).join(" > "))
    }
}

pub struct Verified {
    pub instructions: u32,
    pub deepest: Chain,
}

/// An object whose programs are ready to load.
pub struct Linked {
    object: Object,
    btf: OwnedFd,
    _maps: Vec<MapData>,
}

impl Linked {
    /// Links `elf` to the maps and parameters of the generation that serves `node`.
    pub fn beside(node: &Node, elf: &[u8]) -> Self {
        let pinned = node.generation().expect("a serving generation").join("maps");
        let (params, names) = (only_value(&pinned.join("PARAMS")), names_in(&pinned));
        let mut loader = EbpfLoader::new();
        loader.btf(None).override_global("PARAMS", params.as_slice(), true);
        for name in &names {
            loader.map_pin_path(name, pinned.join(name));
        }
        let loaded = loader.load(elf).expect("the object's maps");

        // A pin is aya's only way to the descriptor of a map of any type.
        let pin = node.sandbox().bpffs().join("passing");
        let reopen = |name: &str| {
            loaded.map(name).expect("a map").pin(&pin).unwrap();
            let map = MapData::from_pin(&pin).unwrap();
            fs::remove_file(&pin).unwrap();
            map
        };
        let mut object = Object::parse(elf).expect("a BPF object");
        let shapes = Vec::from_iter(object.maps.clone());
        let maps = Vec::from_iter(shapes.iter().map(|(name, _)| reopen(name)));

        let btf = object.fixup_and_sanitize_btf(aya::features().btf().expect("BTF support")).unwrap();
        let btf = load_btf(&btf.expect("BTF in the object").to_bytes());
        let sections = HashSet::from_iter(object.functions.keys().map(|(section, _)| *section));
        let descriptors =
            shapes.iter().zip(&maps).map(|((name, shape), map)| (name.as_str(), map.fd().as_fd().as_raw_fd(), shape));
        object.relocate_maps(descriptors, &sections).unwrap();
        object.relocate_calls(&sections).unwrap();
        Self { object, btf, _maps: maps }
    }

    pub fn verify(&self, name: &str) -> Verified {
        let program = &self.object.programs[name];
        let code = &self.object.functions[&program.function_key()];
        let (loaded, log) = self.load(program, code);
        let loaded = loaded.unwrap_or_else(|error| panic!("the verifier refused {name} ({error}):\n{log}"));
        let after = |words: &str| {
            let line = log.lines().find_map(|line| line.strip_prefix(words));
            line.and_then(|rest| rest.split(' ').next()).unwrap_or_else(|| panic!("no {words:?} in:\n{log}"))
        };

        // The log leaves out the functions that no path reaches, though their empty frames count towards the limit.
        let depths = Vec::from_iter(after("stack depth ").split('+').map(|depth| depth.parse::<u32>().unwrap()));
        let reached = function_types(&loaded, depths.len());
        let depths = HashMap::from_iter(reached.into_iter().zip(depths));
        Verified { instructions: after("processed ").parse().unwrap(), deepest: self.deepest(code, &depths, 0) }
    }

    /// The deepest chain from the function at instruction `start`. `depths` goes by the functions' BTF types.
    fn deepest(&self, code: &Function, depths: &HashMap<u32, u32>, start: usize) -> Chain {
        let functions = &code.func_info.func_info;
        let place = functions.iter().position(|function| function.insn_off as usize == start).expect("a function");
        let end = functions.get(place + 1).map_or(code.instructions.len(), |next| next.insn_off as usize);
        let callees = (start..end).filter_map(|at| {
            let instruction = code.instructions[at];
            let kind = (instruction.code, u32::from(instruction.src_reg()));
            matches!(kind, (CALL, BPF_PSEUDO_CALL) | (LOAD_IMMEDIATE, BPF_PSEUDO_FUNC))
                .then(|| (at + 1).wrapping_add_signed(instruction.imm as isize))
        });
        let chains = HashSet::<usize>::from_iter(callees).into_iter().map(|callee| self.deepest(code, depths, callee));
        let mut chain = chains.max_by_key(Chain::bytes).unwrap_or_default();
        let type_id = functions[place].type_id;
        chain.0.insert(0, (self.name_of(type_id), depths.get(&type_id).copied().unwrap_or(0)));
        chain
    }

    /// The last part of a function's path, without the hash that Rust's mangling adds.
    fn name_of(&self, type_id: u32) -> String {
        let is_it = |function: &&Function| function.func_info.func_info.first().is_some_and(|f| f.type_id == type_id);
        let symbol = &self.object.functions.values().find(is_it).expect("a function of that type").name;
        let Some((path, _)) = symbol.rsplit_once("17h") else { return symbol.clone() };
        let is_counted =
            |at: &usize| path.get(..*at).is_some_and(|head| head.ends_with(&(path.len() - at).to_string()));
        path[(0..path.len()).rfind(is_counted).unwrap_or(0)..].into()
    }

    fn load(&self, program: &aya_obj::Program, code: &Function) -> (io::Result<OwnedFd>, String) {
        let (kind, hook, flags) = match program.section {
            ProgramSection::Xdp { frags, attach_type } => (
                bpf_prog_type::BPF_PROG_TYPE_XDP,
                Some(attach_type.into()),
                if frags { BPF_F_XDP_HAS_FRAGS } else { 0 },
            ),
            ProgramSection::SchedClassifier => (bpf_prog_type::BPF_PROG_TYPE_SCHED_CLS, None, 0),
            ProgramSection::CgroupSockAddr { attach_type } => {
                (bpf_prog_type::BPF_PROG_TYPE_CGROUP_SOCK_ADDR, Some(attach_type.into()), 0)
            }
            ref other => panic!("this test cannot load a program of the kind {other:?}"),
        };
        let (functions, mut log) = (&code.func_info.func_info, vec![0_u8; 1 << 16]);
        let loaded = open(bpf_cmd::BPF_PROG_LOAD, |attr| {
            // SAFETY: the union is all zero, which is valid for each of its members.
            let request = unsafe { &mut attr.__bindgen_anon_3 };
            (request.prog_type, request.prog_flags) = (kind as u32, flags);
            request.expected_attach_type = hook.map_or(0, |hook: bpf_attach_type| hook as u32);
            (request.insns, request.insn_cnt) = (code.instructions.as_ptr() as u64, code.instructions.len() as u32);
            request.license = program.license.as_ptr() as u64;
            (request.log_level, request.log_buf, request.log_size) =
                (LOG_STATS, log.as_mut_ptr() as u64, log.len() as u32);
            request.prog_btf_fd = self.btf.as_raw_fd() as u32;
            (request.func_info, request.func_info_cnt) = (functions.as_ptr() as u64, functions.len() as u32);
            request.func_info_rec_size = size_of::<bpf_func_info>() as u32;
        });
        (loaded, String::from_utf8_lossy(&log).trim_end_matches('\0').into())
    }
}

/// The bytes of a pinned array's first value.
fn only_value(path: &Path) -> Vec<u8> {
    let map = MapData::from_pin(path).expect("a pinned map");
    let (key, mut value) = (0_u32, vec![0; map.info().unwrap().value_size() as usize]);
    let read = bpf(bpf_cmd::BPF_MAP_LOOKUP_ELEM, |attr| {
        attr.__bindgen_anon_2.map_fd = map.fd().as_fd().as_raw_fd() as u32;
        attr.__bindgen_anon_2.key = &raw const key as u64;
        attr.__bindgen_anon_2.__bindgen_anon_1.value = value.as_mut_ptr() as u64;
    });
    read.expect("read the map");
    value
}

fn load_btf(btf: &[u8]) -> OwnedFd {
    let loaded = open(bpf_cmd::BPF_BTF_LOAD, |attr| {
        attr.__bindgen_anon_7.btf = btf.as_ptr() as u64;
        attr.__bindgen_anon_7.btf_size = btf.len() as u32;
    });
    loaded.expect("load the object's BTF")
}

/// The BTF types of the `count` functions that a loaded program has kept, in order.
fn function_types(program: &OwnedFd, count: usize) -> Vec<u32> {
    let mut functions = vec![bpf_func_info { insn_off: 0, type_id: 0 }; count];
    // SAFETY: it is plain data, for which zero is a valid value.
    let mut info: bpf_prog_info = unsafe { std::mem::zeroed() };
    (info.func_info, info.nr_func_info) = (functions.as_mut_ptr() as u64, count as u32);
    info.func_info_rec_size = size_of::<bpf_func_info>() as u32;
    let read = bpf(bpf_cmd::BPF_OBJ_GET_INFO_BY_FD, |attr| {
        attr.info.bpf_fd = program.as_raw_fd() as u32;
        attr.info.info = &raw mut info as u64;
        attr.info.info_len = size_of::<bpf_prog_info>() as u32;
    });
    read.expect("read the program's functions");
    assert_eq!(info.nr_func_info as usize, count, "the verifier's log does not list every function");
    functions.iter().map(|function| function.type_id).collect()
}

/// As [`bpf`], for a command that returns a new descriptor.
fn open(command: bpf_cmd, fill: impl FnOnce(&mut bpf_attr)) -> io::Result<OwnedFd> {
    // SAFETY: nothing else owns the descriptor.
    bpf(command, fill).map(|descriptor| unsafe { OwnedFd::from_raw_fd(descriptor) })
}

fn bpf(command: bpf_cmd, fill: impl FnOnce(&mut bpf_attr)) -> io::Result<i32> {
    // SAFETY: it is plain data, for which zero is a valid value.
    let mut attr: bpf_attr = unsafe { std::mem::zeroed() };
    fill(&mut attr);
    // SAFETY: each caller in this file passes pointers that are valid for the sizes beside them.
    let result = unsafe { libc::syscall(libc::SYS_bpf, command as u32, &raw mut attr, size_of::<bpf_attr>()) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result as i32) }
}
