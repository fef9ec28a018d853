//! Which backends the table names, and by what tags.

use std::{collections::hash_map::Entry, net::SocketAddr};

use rustc_hash::{FxHashMap, FxHashSet};

/// What the programs write to a packet's priority to name its backend: a prefix, a flag and the backend's number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Tag {
    number: u32,
}

impl Tag {
    pub const PREFIX: u32 = 0xfa << 24;
    pub const PREFIX_MASK: u32 = 0xff << 24;
    pub const MASQUERADE: u32 = 1 << 23;
    const NUMBERS: u32 = 1 << 23;

    pub fn plain(self) -> u32 {
        Self::PREFIX | self.number
    }

    /// For DNAT alone, and for DNAT with masquerade.
    pub fn pair(self) -> [u32; 2] {
        [self.plain(), self.plain() | Self::MASQUERADE]
    }

    fn from_pair(pair: [u32; 2]) -> Option<Self> {
        Some(Self { number: pair[0] % Self::NUMBERS }).filter(|tag| tag.pair() == pair)
    }
}

/// Each costs system calls on the agent's loop. The rest wait for a later call.
const RETIRED_AT_ONCE: usize = 4096;

struct Backend {
    tag: Tag,
    /// The plans that have it.
    users: u32,
}

#[derive(Default)]
pub(super) struct Backends {
    all: FxHashMap<SocketAddr, Backend>,
    taken: FxHashSet<Tag>,
    /// The number given last. Numbers go round, so one comes up again only after millions of others.
    latest: u32,
    /// Those that lost their last user since the latest call of [`Self::retire`], and before it.
    unused: [FxHashSet<SocketAddr>; 2],
}

impl Backends {
    /// Has new numbers follow `number`.
    pub fn continue_after(&mut self, number: u32) {
        self.latest = number % Tag::NUMBERS;
    }

    /// Keeps an earlier agent's tag, and returns whether it could.
    pub fn adopt(&mut self, address: SocketAddr, pair: [u32; 2]) -> bool {
        let Some(tag) = Tag::from_pair(pair).filter(|&tag| self.taken.insert(tag)) else { return false };
        self.all.insert(address, Backend { tag, users: 0 });
        self.unused[0].insert(address);
        true
    }

    /// Adds a user, and returns the tag if the backend is new. With every number taken it gets none.
    pub fn hold(&mut self, address: SocketAddr) -> Option<Tag> {
        match self.all.entry(address) {
            Entry::Occupied(mut known) => {
                known.get_mut().users += 1;
                self.unused.iter_mut().for_each(|unused| _ = unused.remove(&address));
                None
            }
            Entry::Vacant(_) if self.taken.len() == Tag::NUMBERS as usize => None,
            Entry::Vacant(place) => {
                let mut tags = (1..=Tag::NUMBERS).map(|step| Tag { number: (self.latest + step) % Tag::NUMBERS });
                let tag = tags.find(|&tag| self.taken.insert(tag))?;
                self.latest = tag.number;
                Some(place.insert(Backend { tag, users: 1 }).tag)
            }
        }
    }

    pub fn release(&mut self, address: SocketAddr) {
        let Some(backend) = self.all.get_mut(&address) else { return };
        backend.users = backend.users.saturating_sub(1);
        if backend.users == 0 {
            self.unused[0].insert(address);
        }
    }

    /// Forgets and returns those that have had no user since before the last call. A packet that was tagged just before
    /// its backend left the plan has long been translated by then.
    pub fn retire(&mut self) -> Vec<(SocketAddr, Tag)> {
        let due: Vec<_> = self.unused[1].extract_if(|_| true).take(RETIRED_AT_ONCE).collect();
        let [recent, older] = &mut self.unused;
        older.extend(recent.drain());
        let gone: Vec<_> =
            due.into_iter().filter_map(|address| Some((address, self.all.remove(&address)?.tag))).collect();
        gone.iter().for_each(|(_, tag)| _ = self.taken.remove(tag));
        gone
    }

    pub fn tag(&self, address: SocketAddr) -> Option<Tag> {
        self.all.get(&address).map(|backend| backend.tag)
    }

    pub fn iter(&self) -> impl Iterator<Item = (SocketAddr, Tag)> {
        self.all.iter().map(|(&address, backend)| (address, backend.tag))
    }
}
