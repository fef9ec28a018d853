//! `nodePortAddresses`: one list of CIDRs and keywords, which `Settings` holds in two fields.

use ipnet::IpNet;
use serde_json::{Value, json};

use super::{
    NodePortAddresses, NodePortKeyword, Settings,
    codec::{Cidr, Codec, List, OneOf},
};

const KEYWORDS: OneOf<NodePortKeyword> = OneOf(&[
    ("all", NodePortKeyword::All),
    ("primary", NodePortKeyword::Primary),
    ("localhost", NodePortKeyword::Localhost),
]);

#[derive(PartialEq)]
pub(super) enum Entry {
    Cidr(IpNet),
    Keyword(NodePortKeyword),
}

pub(super) struct CidrOrKeyword;

impl Codec<Entry> for CidrOrKeyword {
    fn read(&self, value: &Value) -> Result<Entry, String> {
        let entry = KEYWORDS.read(value).map(Entry::Keyword).or_else(|_| Cidr.read(value).map(Entry::Cidr));
        entry.map_err(|expected| format!("{expected}, or one of all, primary, localhost"))
    }
    fn show(&self, entry: &Entry) -> Value {
        match entry {
            Entry::Cidr(cidr) => json!(cidr),
            Entry::Keyword(keyword) => KEYWORDS.show(keyword),
        }
    }
    fn placeholder(&self) -> String {
        format!("CIDR|{}", KEYWORDS.placeholder())
    }
}

pub(super) const CODEC: List<CidrOrKeyword> = List(CidrOrKeyword);

pub(super) fn store(settings: &mut Settings, entries: Vec<Entry>) {
    settings.node_port_keywords.clear();
    settings.node_port_addresses = match entries[..] {
        [] => NodePortAddresses::All,
        [Entry::Keyword(NodePortKeyword::Primary)] => NodePortAddresses::Primary,
        _ => {
            let mut cidrs = Vec::new();
            for entry in entries {
                match entry {
                    Entry::Cidr(cidr) => cidrs.push(cidr),
                    Entry::Keyword(keyword) => drop(settings.node_port_keywords.insert(keyword)),
                }
            }
            NodePortAddresses::Cidrs(cidrs)
        }
    };
}

pub(super) fn entries(settings: &Settings) -> Vec<Entry> {
    let mut entries: Vec<_> = settings.node_port_keywords.iter().copied().map(Entry::Keyword).collect();
    match &settings.node_port_addresses {
        NodePortAddresses::All => {}
        NodePortAddresses::Primary => entries.push(Entry::Keyword(NodePortKeyword::Primary)),
        NodePortAddresses::Cidrs(cidrs) => entries.extend(cidrs.iter().copied().map(Entry::Cidr)),
    }
    entries
}
