//! The `bpf` calls that aya lacks.
//!
//! - Links. aya's hide their descriptor and their target, so none can be detached while pinned, checked against its
//!   device or, on a cgroup, given a new program. It names a TCX device where only the index is safe from a rename, and
//!   answers a driver's refusal of XDP with a second attempt that cannot be pinned.
//! - A program that comes from no object file.
//! - Map values whose size is known only at run time, and batched lookups.

use std::{
    ffi::CString,
    io,
    os::{
        fd::{AsFd, AsRawFd, FromRawFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
};

use aya::maps::{MapData, MapError, MapType};
use aya_obj::generated::{
    bpf_attach_type, bpf_cmd, bpf_cmd::*, bpf_link_info, bpf_link_type, bpf_map_type, bpf_prog_type,
};

/// The most programs that the kernel lets one hook hold.
const MAX_PROGRAMS: usize = 64;

/// `union bpf_attr`, as 32-bit words. Each call below spells out its own variant.
#[repr(C, align(8))]
struct Attr([u32; 16]);

impl Attr {
    fn new(words: &[u32]) -> Self {
        let mut attr = Self([0; 16]);
        attr.0[..words.len()].copy_from_slice(words);
        attr
    }

    fn pointer<T>(mut self, word: usize, pointer: *const T) -> Self {
        self.0[word..word + 2].copy_from_slice(&bytemuck::cast::<u64, [u32; 2]>(pointer.expose_provenance() as u64));
        self
    }

    /// # Safety
    /// Each pointer in `self` must be valid for what `command` reads and writes through it.
    unsafe fn call(&mut self, command: bpf_cmd) -> io::Result<i32> {
        // SAFETY: `self` is as large as the size given, and the caller vouches for its pointers.
        match unsafe { libc::syscall(libc::SYS_bpf, command as u32, &raw mut *self, size_of::<Self>()) } {
            ..0 => Err(io::Error::last_os_error()),
            result => Ok(result as i32),
        }
    }

    /// # Safety
    /// As for [`Self::call`], and `command` must return a new descriptor.
    unsafe fn open(mut self, command: bpf_cmd) -> io::Result<OwnedFd> {
        // SAFETY: the caller's promise; nothing else owns a new descriptor.
        unsafe { self.call(command).map(|fd| OwnedFd::from_raw_fd(fd)) }
    }
}

fn raw(fd: &impl AsFd) -> u32 {
    fd.as_fd().as_raw_fd() as u32
}

fn optional<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

pub fn open_pin(path: &Path) -> io::Result<Option<OwnedFd>> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: the path outlives the call.
    optional(unsafe { Attr::new(&[]).pointer(0, path.as_ptr()).open(BPF_OBJ_GET) })
}

pub fn pin(object: &OwnedFd, path: &Path) -> io::Result<()> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: the path outlives the call.
    unsafe { Attr::new(&[0, 0, raw(object)]).pointer(0, path.as_ptr()).call(BPF_OBJ_PIN) }.map(drop)
}

/// `target` is an interface index or a cgroup's descriptor.
pub fn link_create(program: &impl AsFd, target: u32, hook: bpf_attach_type, flags: u32) -> io::Result<OwnedFd> {
    // SAFETY: no pointers.
    unsafe { Attr::new(&[raw(program), target, hook as u32, flags]).open(BPF_LINK_CREATE) }
}

pub fn link_update(link: &OwnedFd, program: &impl AsFd) -> io::Result<()> {
    // SAFETY: no pointers.
    unsafe { Attr::new(&[raw(link), raw(program)]).call(BPF_LINK_UPDATE) }.map(drop)
}

/// Takes effect before it returns, whereas the kernel frees an unpinned link at leisure.
pub fn link_detach(link: &OwnedFd) -> io::Result<()> {
    // SAFETY: no pointers.
    unsafe { Attr::new(&[raw(link)]).call(BPF_LINK_DETACH) }.map(drop)
}

/// A new TC program that leaves every packet to the next.
pub fn idle_classifier() -> io::Result<OwnedFd> {
    // `r0 = TCX_NEXT`, and `exit`.
    let code: [u64; 2] = [0xffff_ffff_0000_00b7, 0x95];
    let attr = Attr::new(&[bpf_prog_type::BPF_PROG_TYPE_SCHED_CLS as u32, code.len() as u32]);
    // SAFETY: the code has as many instructions as the count given, and both pointers outlive the call.
    unsafe { attr.pointer(2, code.as_ptr()).pointer(4, c"MIT".as_ptr()).open(BPF_PROG_LOAD) }
}

/// Every link on the machine.
pub fn links() -> impl Iterator<Item = OwnedFd> {
    let next = |&id: &u32| {
        let mut attr = Attr::new(&[id]);
        // SAFETY: no pointers.
        unsafe { attr.call(BPF_LINK_GET_NEXT_ID) }.ok().map(|_| attr.0[1])
    };
    // SAFETY: no pointers.
    std::iter::successors(next(&0), next).filter_map(|id| unsafe { Attr::new(&[id]).open(BPF_LINK_GET_FD_BY_ID) }.ok())
}

pub struct LinkInfo {
    pub id: u32,
    pub program: u32,
    /// The interface index or the cgroup's id. Zero once the link is detached or its target is gone.
    pub target: u64,
}

pub fn link_info(link: &OwnedFd) -> io::Result<LinkInfo> {
    // SAFETY: the structure is plain data, for which zero is a valid value.
    let mut info: bpf_link_info = unsafe { std::mem::zeroed() };
    let mut attr = Attr::new(&[raw(link), size_of_val(&info) as u32]).pointer(2, (&raw mut info).cast_const());
    // SAFETY: `info` is writable for the length given, and its own pointers are null.
    unsafe { attr.call(BPF_OBJ_GET_INFO_BY_FD) }?;
    // SAFETY: every variant of the union is plain data. XDP's and TCX's both start with the interface index.
    let target = unsafe {
        match info.type_ == bpf_link_type::BPF_LINK_TYPE_CGROUP as u32 {
            true => info.__bindgen_anon_1.cgroup.cgroup_id,
            false => info.__bindgen_anon_1.xdp.ifindex.into(),
        }
    };
    Ok(LinkInfo { id: info.id, program: info.prog_id, target })
}

/// The programs on a TCX hook in the order they run, each with its link (zero for none).
pub fn tcx_query(index: u32, hook: bpf_attach_type) -> io::Result<Vec<(u32, u32)>> {
    let (mut programs, mut links) = ([0u32; MAX_PROGRAMS], [0u32; MAX_PROGRAMS]);
    let mut attr = Attr::new(&[index, hook as u32, 0, 0, 0, 0, MAX_PROGRAMS as u32])
        .pointer(4, programs.as_mut_ptr())
        .pointer(10, links.as_mut_ptr());
    // SAFETY: both arrays hold as many entries as the count given.
    unsafe { attr.call(BPF_PROG_QUERY) }?;
    Ok(programs.into_iter().zip(links).take(attr.0[6] as usize).collect())
}

/// A map's type, and the sizes of its keys and values.
fn shape(map: &MapData) -> io::Result<(MapType, usize, usize)> {
    let info = map.info().map_err(io::Error::other)?;
    Ok((info.map_type().map_err(io::Error::other)?, info.key_size() as usize, info.value_size() as usize))
}

/// Pins a new map whose only value is `bytes`.
pub fn pin_blob(bytes: &[u8], path: &Path) -> io::Result<()> {
    let size = bytes.len().try_into().map_err(io::Error::other)?;
    let array = aya_obj::Map::new_from_params(bpf_map_type::BPF_MAP_TYPE_ARRAY as u32, 4, size, 1, 0);
    let map = MapData::create(array, "fairlead_status", None).map_err(io::Error::other)?;
    // SAFETY: the key and the value are as large as the map's.
    unsafe { Attr::new(&[raw(map.fd())]).pointer(2, &0u32).pointer(4, bytes.as_ptr()).call(BPF_MAP_UPDATE_ELEM) }?;
    map.pin(path).map_err(io::Error::other)
}

/// `None` if nothing is pinned at `path`.
pub fn read_blob(path: &Path) -> io::Result<Option<Vec<u8>>> {
    let map = MapData::from_pin(path).map_err(|error| match error {
        MapError::SyscallError(error) => error.io_error,
        other => io::Error::other(other),
    });
    let Some(map) = optional(map)? else { return Ok(None) };
    let (MapType::Array, 4, size) = shape(&map)? else {
        return Err(io::Error::other("the pin is not a Fairlead status map"));
    };
    let mut bytes = vec![0; size];
    // SAFETY: the map is a plain array, and the key and the value are as large as its own.
    unsafe { Attr::new(&[raw(map.fd())]).pointer(2, &0u32).pointer(4, bytes.as_mut_ptr()).call(BPF_MAP_LOOKUP_ELEM) }?;
    Ok(Some(bytes))
}

/// Visits a hash map's entries bucket by bucket. A walk by keys would start again whenever its last key had gone.
pub fn each_entry<K: bytemuck::Pod, V: bytemuck::Pod>(map: &OwnedFd, mut visit: impl FnMut(&K, &V)) -> io::Result<()> {
    const BATCH: usize = 512;
    let (kind, key_size, value_size) = shape(&MapData::from_fd(map.try_clone()?).map_err(io::Error::other)?)?;
    let is_hash = matches!(kind, MapType::Hash | MapType::LruHash);
    if !is_hash || (key_size, value_size) != (size_of::<K>(), size_of::<V>()) {
        return Err(io::Error::other("it is not a hash map of the expected keys and values"));
    }
    let (mut keys, mut values, mut resume) = (vec![K::zeroed(); BATCH], vec![V::zeroed(); BATCH], 0u32);
    loop {
        let bucket = resume;
        let mut attr = Attr::new(&[0, 0, 0, 0, 0, 0, 0, 0, BATCH as u32, raw(map)])
            .pointer(0, &raw const bucket)
            .pointer(2, (&raw mut resume).cast_const())
            .pointer(4, keys.as_mut_ptr())
            .pointer(6, values.as_mut_ptr());
        // SAFETY: a hash map's position is a `u32`, and both arrays hold as many of the map's entries as the count given.
        let more = optional(unsafe { attr.call(BPF_MAP_LOOKUP_BATCH) })?.is_some();
        keys.iter().zip(&values).take(attr.0[8] as usize).for_each(|(key, value)| visit(key, value));
        if !more {
            return Ok(());
        }
    }
}
