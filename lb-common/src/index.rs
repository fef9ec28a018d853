//! A hash index of one cache line a bucket, used for flows and for frontends.

use bytemuck::Zeroable;

use crate::{hash::Hash, shared::Shared32};

pub const BUCKET_ENTRIES: usize = 16;

/// Entries fill from the left and never move, so a search ends at the first one that was never used.
#[derive(Zeroable)]
#[repr(C)]
pub struct Bucket(pub [Shared32; BUCKET_ENTRIES]);

/// Eight bits of the key's hash, never zero, above 24 bits that say where the value is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry(pub u32);

impl Entry {
    pub const UNUSED: Self = Self(0);
    pub const REMOVED: Self = Self(1);

    #[inline(always)]
    const fn tag(hash: Hash) -> u32 {
        let tag = (hash.0 >> 28) as u32 & 0xff;
        if tag == 0 { 1 } else { tag }
    }

    #[inline(always)]
    pub const fn new(hash: Hash, value: u32) -> Self {
        Self(Self::tag(hash) << 24 | value)
    }

    #[inline(always)]
    pub const fn value(self) -> u32 {
        self.0 & 0xff_ffff
    }

    #[inline(always)]
    pub const fn is_free(self) -> bool {
        self.0 <= Self::REMOVED.0
    }

    #[inline(always)]
    pub const fn may_be(self, hash: Hash) -> bool {
        self.0 >> 24 == Self::tag(hash)
    }
}

impl Bucket {
    /// The first result that `check` gives for a value that may be the key's.
    #[inline(always)]
    pub fn find<T>(&self, hash: Hash, mut check: impl FnMut(u32) -> Option<T>) -> Option<T> {
        for slot in &self.0 {
            let entry = Entry(slot.get());
            if entry.may_be(hash) {
                if let Some(found) = check(entry.value()) {
                    return Some(found);
                }
            } else if entry == Entry::UNUSED {
                break;
            }
        }
        None
    }

    /// Starts the bucket on its way into the cache. An exchange waits for all loads before it, so misses that are
    /// started together cost as much as one. BPF has no prefetch instruction, but a load that nothing uses does as well.
    #[inline(always)]
    pub fn prefetch(&self) {
        self.0[0].get();
    }

    /// Puts the entry in the first free place. False when the bucket is full.
    #[inline(always)]
    pub fn insert(&self, entry: Entry) -> bool {
        self.insert_within(entry, BUCKET_ENTRIES)
    }

    /// As [`Self::insert`], in the first `places` only.
    #[inline(always)]
    pub(crate) fn insert_within(&self, entry: Entry, places: usize) -> bool {
        for slot in self.0.iter().take(places) {
            let old = Entry(slot.get());
            if old.is_free() && slot.replace(old.0, entry.0) {
                return true;
            }
        }
        false
    }

    /// Removes the entry with this value. Only its owner may, so no exchange is needed.
    #[inline(always)]
    pub fn remove(&self, value: u32) -> bool {
        for slot in &self.0 {
            match Entry(slot.get()) {
                Entry::UNUSED => break,
                entry if entry.value() == value && !entry.is_free() => {
                    slot.set(Entry::REMOVED.0);
                    return true;
                }
                _ => {}
            }
        }
        false
    }

    pub fn replace(&self, old: Entry, new: Entry) -> bool {
        for slot in &self.0 {
            match Entry(slot.get()) {
                entry if entry == old => return slot.replace(old.0, new.0),
                Entry::UNUSED => break,
                _ => {}
            }
        }
        false
    }
}
