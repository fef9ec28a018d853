//! What `fairlead status` shows of the path through netfilter.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The default is what an agent that has no such path does.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NetfilterStatus {
    /// The setting: `auto`, `always` or `never`. Empty until an agent has decided.
    pub mode: String,
    /// What new connections from outside take.
    pub path: Path,
    /// What pods' new connections take.
    pub pod_path: Path,
    /// The rules, policies and routes that could object to a connection. Under `auto` they are the path's causes.
    pub objections: Vec<String>,
    /// Those that work for pods only under `always`.
    pub objections_for_pods: Vec<String>,
    /// Which connections still skip the node's rules, and the setting that would change that.
    pub notes: Vec<String>,
    /// The Services whose outside clients skip the node's rules on every path.
    pub dsr_services: usize,
    pub table: TableState,
    /// Why the table cannot be written.
    pub problem: Option<String>,
    pub repairs: u64,
    /// The conntrack entries that this agent has deleted.
    pub stale_entries: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Path {
    /// The programs translate the connection.
    #[default]
    Direct,
    /// The programs pick its backend, and Fairlead's nftables table translates it.
    Netfilter,
}

/// The state of Fairlead's nftables table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TableState {
    #[default]
    Absent,
    Present,
    /// It stays only for the connections that it has translated.
    Draining,
    Failing,
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Direct => "direct",
            Self::Netfilter => "netfilter",
        })
    }
}

impl NetfilterStatus {
    /// Why a connection goes through netfilter, in one line.
    pub(crate) fn cause(&self) -> String {
        match (self.path, self.pod_path, &self.objections[..]) {
            (Path::Direct, ..) => "it opened while the node's connections went that way".into(),
            (_, Path::Netfilter, _) | (_, _, []) => format!("the setting `netfilter: {}`", self.mode),
            (_, _, [only]) => only.clone(),
            (_, _, [first, rest @ ..]) => format!("{first} (and {} more: see `fairlead status`)", rest.len()),
        }
    }

    /// The mode and what comes of it, in one line that the objections may follow.
    pub(crate) fn summary(&self) -> String {
        let who = match (self.path, self.pod_path) {
            (Path::Direct, _) => "every connection takes the direct path",
            (Path::Netfilter, Path::Direct) => "outside clients go through netfilter",
            (Path::Netfilter, Path::Netfilter) => "outside clients and pods go through netfilter",
        };
        let table = match self.table {
            TableState::Absent | TableState::Present => "",
            TableState::Draining => " (the table stays until its last connection ends)",
            TableState::Failing => " (the table cannot be written, so new connections are refused)",
        };
        let why = match (self.path, self.pod_path) {
            _ if self.objections.is_empty() => "",
            (Path::Direct, _) => ", in spite of:",
            (Path::Netfilter, Path::Direct) => ", because of:",
            (Path::Netfilter, Path::Netfilter) => ", and meet:",
        };
        if self.mode.is_empty() { "undecided".into() } else { format!("{}: {who}{table}{why}", self.mode) }
    }
}
