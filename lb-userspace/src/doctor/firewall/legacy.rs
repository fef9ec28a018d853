//! The rules of `iptables-legacy`, which the kernel hands out as one block for each table.

use std::{fs, io, os::fd::AsRawFd};

use socket2::{Domain, Protocol, Socket, Type};

use super::rule::{Rule, matches_dnat_state};
use crate::sys::netlink::{text, u16_at, u32_at};

const GET_INFO: i32 = 64;
const GET_ENTRIES: i32 = 65;
const NAME_LEN: usize = 32;
/// `struct ipt_getinfo`: the name, a mask of hooks, where each hook's chain starts, and last the block's size.
pub(super) const INFO_LEN: usize = 84;
/// `struct ipt_get_entries`: the name and the size.
const ENTRIES_HEADER: usize = 40;
/// Of a match or a target: its length in two bytes, then its name.
const EXTENSION_HEADER: usize = 32;
const HOOKS: [&str; 5] = ["PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"];

pub(super) struct Family {
    program: &'static str,
    tables: &'static str,
    domain: Domain,
    level: i32,
    /// Where a rule says how far off its target and the next rule are.
    offsets: usize,
    /// Where a rule's matches start.
    matches: usize,
}

#[rustfmt::skip]
pub(super) const FAMILIES: [Family; 2] = [
    Family { program: "iptables", tables: "ip_tables_names", domain: Domain::IPV4, level: libc::SOL_IP, offsets: 88, matches: 112 },
    Family { program: "ip6tables", tables: "ip6_tables_names", domain: Domain::IPV6, level: libc::SOL_IPV6, offsets: 140, matches: 168 },
];

pub fn rules() -> io::Result<Vec<Rule>> {
    let mut rules = Vec::new();
    for family in &FAMILIES {
        // Only the tables in use: asking for another would load it.
        let tables = fs::read_to_string(format!("/proc/thread-self/net/{}", family.tables)).unwrap_or_default();
        for table in tables.lines() {
            let socket = Socket::new(family.domain, Type::RAW, Some(Protocol::from(libc::IPPROTO_RAW)))?;
            let mut request = table.as_bytes().to_vec();
            request.resize(NAME_LEN, 0);
            let info = ask(&socket, family.level, GET_INFO, &request, INFO_LEN)?;
            let size = u32_at(&info, INFO_LEN - 4).unwrap_or(0);
            request.extend(size.to_ne_bytes());
            let block = ask(&socket, family.level, GET_ENTRIES, &request, ENTRIES_HEADER + size as usize)?;
            parse(family, table, &info, &block[ENTRIES_HEADER..], &mut rules);
        }
    }
    Ok(rules)
}

fn ask(socket: &Socket, level: i32, option: i32, request: &[u8], length: usize) -> io::Result<Vec<u8>> {
    let mut buffer = request.to_vec();
    buffer.resize(length, 0);
    let mut length = length as libc::socklen_t;
    // SAFETY: the buffer is as long as `length` says, and both outlive the call.
    let result =
        unsafe { libc::getsockopt(socket.as_raw_fd(), level, option, buffer.as_mut_ptr().cast(), &mut length) };
    if result == 0 { Ok(buffer) } else { Err(io::Error::last_os_error()) }
}

pub(super) fn parse(family: &Family, table: &str, info: &[u8], block: &[u8], rules: &mut Vec<Rule>) -> Option<()> {
    let (mut at, mut chain) = (0, String::new());
    let hooks = u32_at(info, NAME_LEN)?;
    loop {
        let starts_here =
            |hook: &usize| hooks & 1 << hook != 0 && u32_at(info, NAME_LEN + 4 + 4 * hook) == Some(at as u32);
        if let Some(hook) = (0..HOOKS.len()).find(starts_here) {
            chain = HOOKS[hook].to_owned();
        }
        let offset = |index: usize| u16_at(block, at + family.offsets + 2 * index).map(usize::from);
        let entry = block.get(at..at + offset(1)?)?;
        let (name, data, _) = extension(entry.get(offset(0)?..)?)?;
        let mut matches = entry.get(family.matches..offset(0)?)?;
        at += entry.len();
        // A user's chain starts with a rule that holds its name.
        if name == "ERROR" {
            chain = text(data);
            continue;
        }
        let accepts = name.is_empty() && u32_at(data, 0) == Some((-libc::NF_ACCEPT - 1) as u32);
        let mut accepts_dnat = false;
        while let Some((name, data, rest)) = extension(matches) {
            accepts_dnat |= accepts && name == "conntrack" && matches_dnat_state(data);
            matches = rest;
        }
        let table = format!("{}-legacy table {table}", family.program);
        rules.push(Rule { table, chain: chain.clone(), accepts_dnat });
    }
}

/// The name and data of the match or target that `bytes` starts with, and what follows it.
fn extension(bytes: &[u8]) -> Option<(String, &[u8], &[u8])> {
    let (extension, rest) = bytes.split_at_checked(u16_at(bytes, 0)?.into())?;
    Some((text(extension.get(2..EXTENSION_HEADER - 1)?), extension.get(EXTENSION_HEADER..)?, rest))
}
