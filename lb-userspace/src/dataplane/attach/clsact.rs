//! TC hooks before Linux 6.6: filters on a `clsact` qdisc, which belong to the device and need no pin.

use std::{io, os::fd::AsRawFd};

use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE};

use super::{
    Direction,
    programs::{NAME_PREFIX, Program},
};
use crate::sys::netlink::{Netlink, attribute, encode, text, u32_at};

const HEADER: usize = 20;
const QDISC_HANDLE: u32 = 0xffff_0000;
const QDISC_PARENT: u32 = 0xffff_fff1;
/// With the name, this marks a filter as ours.
const HANDLE: u32 = 0xfa1;
/// A priority holds filters of one kind and protocol. Ours takes the first of these that will have it.
const PRIORITIES: [u32; 4] = [1, 2, 3, 4];

const TCA_BPF_FD: u16 = 6;
const TCA_BPF_NAME: u16 = 7;
const TCA_BPF_FLAGS: u16 = 8;
const TCA_BPF_ID: u16 = 11;
const DIRECT_ACTION: u32 = 1;

pub(super) struct Filter {
    priority: u32,
    pub program: u32,
    ours: bool,
}

/// `struct tcmsg`.
fn header(index: u32, handle: u32, parent: u32, info: u32) -> Vec<u8> {
    [0, index, handle, parent, info].map(u32::to_ne_bytes).concat()
}

fn filter_header(index: u32, direction: Direction, handle: u32, priority: u32) -> Vec<u8> {
    let parent = match direction {
        Direction::Ingress => 0xffff_fff2,
        Direction::Egress => 0xffff_fff3,
    };
    let protocol = if priority == 0 { 0 } else { (libc::ETH_P_ALL as u16).to_be() };
    header(index, handle, parent, priority << 16 | u32::from(protocol))
}

fn qdisc(index: u32) -> Vec<u8> {
    [header(index, QDISC_HANDLE, QDISC_PARENT, 0), encode(libc::TCA_KIND, b"clsact\0")].concat()
}

/// Returns whether the qdisc had to be added.
pub(super) fn ensure_qdisc(netlink: &mut Netlink, index: u32) -> io::Result<bool> {
    match netlink.request(libc::RTM_NEWQDISC, NLM_F_CREATE | NLM_F_EXCL, &qdisc(index)) {
        Ok(_) => return Ok(true),
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            return Err(io::Error::other("the kernel has no clsact qdisc: load the module sch_ingress"));
        }
        Err(error) => return Err(error),
    }
    // A plain `ingress` qdisc sits in the same place, and would run an egress filter on ingress.
    let is_clsact = |found: &mut bool, qdisc: &[u8]| {
        *found |= u32_at(qdisc, 4) == Some(index)
            && attribute(qdisc, HEADER, libc::TCA_KIND).is_some_and(|kind| text(kind) == "clsact");
    };
    match netlink.dump(libc::RTM_GETQDISC, &header(index, 0, 0, 0), is_clsact)? {
        true => Ok(false),
        false => Err(io::Error::other(
            "it has an `ingress` qdisc, which has no egress hook: replace that with `clsact`, or use Linux 6.6 or later",
        )),
    }
}

fn filters(netlink: &mut Netlink, index: u32, direction: Direction) -> io::Result<Vec<Filter>> {
    let parse = |message: &[u8]| {
        let option = |kind| attribute(attribute(message, HEADER, libc::TCA_OPTIONS)?, 0, kind);
        // Each priority is also listed once with no handle.
        let handle = u32_at(message, 8).filter(|&handle| handle != 0)?;
        Some(Filter {
            priority: u32_at(message, 16)? >> 16,
            program: option(TCA_BPF_ID).and_then(|id| u32_at(id, 0)).unwrap_or(0),
            ours: handle == HANDLE && option(TCA_BPF_NAME).is_some_and(|name| text(name) == NAME_PREFIX),
        })
    };
    let collect = |all: &mut Vec<_>, message: &[u8]| all.extend(parse(message));
    netlink.dump(libc::RTM_GETTFILTER, &filter_header(index, direction, 0, 0), collect)
}

pub(super) fn find(netlink: &mut Netlink, index: u32, direction: Direction) -> io::Result<Option<Filter>> {
    Ok(filters(netlink, index, direction)?.into_iter().find(|filter| filter.ours))
}

/// Adds our filter, or replaces its program in one step.
pub(super) fn set(netlink: &mut Netlink, index: u32, direction: Direction, program: &Program) -> io::Result<()> {
    let options = [
        encode(TCA_BPF_FD, &program.fd.as_raw_fd().to_ne_bytes()),
        encode(TCA_BPF_NAME, format!("{NAME_PREFIX}\0").as_bytes()),
        encode(TCA_BPF_FLAGS, &DIRECT_ACTION.to_ne_bytes()),
    ];
    let attributes = [encode(libc::TCA_KIND, b"bpf\0"), encode(libc::TCA_OPTIONS, &options.concat())].concat();
    let existing = find(netlink, index, direction)?;
    let mut put = |priority, flags| {
        let request = [filter_header(index, direction, HANDLE, priority), attributes.clone()].concat();
        netlink.request(libc::RTM_NEWTFILTER, NLM_F_CREATE | flags, &request).map(drop)
    };
    match existing {
        Some(filter) if filter.program == program.id => Ok(()),
        Some(filter) => put(filter.priority, NLM_F_REPLACE),
        None => {
            for priority in PRIORITIES {
                match put(priority, NLM_F_EXCL) {
                    Err(error) if matches!(error.raw_os_error(), Some(libc::EINVAL | libc::EEXIST)) => {}
                    Err(error) if error.kind() == io::ErrorKind::NotFound => {
                        return Err(io::Error::other("the kernel has no BPF classifier: load the module cls_bpf"));
                    }
                    outcome => return outcome,
                }
            }
            Err(io::Error::other("filters of other kinds hold TC priorities 1 to 4: move one of them further back"))
        }
    }
}

/// Removes our filters, and the qdisc too if it is `ours` and then empty. Returns how many filters there were.
pub(super) fn remove(netlink: &mut Netlink, index: u32, ours: bool) -> io::Result<usize> {
    let (mut removed, mut others) = (0, 0);
    for direction in [Direction::Ingress, Direction::Egress] {
        for filter in filters(netlink, index, direction)? {
            if filter.ours {
                let header = filter_header(index, direction, HANDLE, filter.priority);
                netlink.request(libc::RTM_DELTFILTER, 0, &[header, encode(libc::TCA_KIND, b"bpf\0")].concat())?;
                removed += 1;
            } else {
                others += 1;
            }
        }
    }
    if ours && removed > 0 && others == 0 {
        netlink.request(libc::RTM_DELQDISC, 0, &qdisc(index))?;
    }
    Ok(removed)
}
