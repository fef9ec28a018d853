//! The arena: immutable blobs, each stored once however many refer to it.

use std::{collections::hash_map::Entry, hash::BuildHasher, sync::Arc};

use lb_common::plan::{Blob, Cell, List, Set};
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::{
    Refusal, encode,
    extents::{Extents, Shortage},
};
use crate::dataplane::kernel::{GracePeriods, Mapped};

pub struct Arena {
    cells: Mapped<Cell>,
    extents: Extents,
    blobs: FxHashMap<Blob, Stored>,
    by_digest: FxHashMap<u64, Blob>,
    /// What each list holds a reference to. Kept here since the kernel's copy may have drifted.
    lists: FxHashMap<Blob, List>,
}

struct Stored {
    digest: u64,
    length: u32,
    references: u32,
}

fn digest(cells: &[Cell]) -> u64 {
    FxBuildHasher.hash_one(bytemuck::cast_slice::<Cell, u8>(cells))
}

impl Arena {
    pub fn new(cells: Mapped<Cell>, periods: Arc<GracePeriods>) -> Self {
        let (blobs, by_digest, lists) = Default::default();
        Self { extents: Extents::new(cells.capacity(), periods), cells, blobs, by_digest, lists }
    }

    pub fn used(&self) -> u32 {
        self.extents.used()
    }

    pub fn free(&self) -> u32 {
        self.extents.free()
    }

    pub fn capacity(&self) -> u32 {
        self.cells.capacity()
    }

    pub fn length(&self, blob: Blob) -> u32 {
        self.blobs.get(&blob).map_or(0, |stored| stored.length)
    }

    pub fn take_shortage(&mut self) -> Option<Shortage> {
        self.extents.take_shortage()
    }

    fn contents(&self, blob: Blob, length: u32) -> &[Cell] {
        &self.cells.values()[blob.0 as usize..][..length as usize]
    }

    /// A new reference to a blob with these cells.
    pub fn put(&mut self, cells: &[Cell]) -> Result<Blob, Refusal> {
        let (digest, length) = (digest(cells), cells.len() as u32);
        let same = |blob: &Blob| {
            self.blobs[blob].length == length
                && bytemuck::cast_slice::<Cell, u8>(self.contents(*blob, length))
                    == bytemuck::cast_slice::<Cell, u8>(cells)
        };
        if let Some(blob) = self.by_digest.get(&digest).copied().filter(same) {
            return Ok(self.share(blob));
        }
        let start = self.extents.take(length).ok_or(Refusal::ArenaFull)?;
        if let Err(error) = self.cells.write(start, cells) {
            self.extents.retire(start, length);
            return Err(error.into());
        }
        self.blobs.insert(Blob(start), Stored { digest, length, references: 1 });
        self.by_digest.insert(digest, Blob(start));
        Ok(Blob(start))
    }

    /// A new reference to a list, which holds references of its own to its items.
    pub fn put_list(&mut self, items: List) -> Result<Blob, Refusal> {
        if items == List::default() {
            return Ok(Blob::NONE);
        }
        let list = self.put(&[bytemuck::cast(items)])?;
        if let Entry::Vacant(vacant) = self.lists.entry(list) {
            vacant.insert(items);
            for item in items {
                self.share(item);
            }
        }
        Ok(list)
    }

    pub fn list(&self, list: Blob) -> List {
        self.lists.get(&list).copied().unwrap_or_default()
    }

    pub fn members(&self, set: Blob) -> &[Cell] {
        self.cells.values().get(set.0 as usize..).and_then(encode::read_members).unwrap_or_default()
    }

    pub fn share(&mut self, blob: Blob) -> Blob {
        if let Some(stored) = self.blobs.get_mut(&blob) {
            stored.references += 1;
        }
        blob
    }

    pub fn release(&mut self, blob: Blob) {
        let Entry::Occupied(mut entry) = self.blobs.entry(blob) else { return };
        entry.get_mut().references -= 1;
        if entry.get().references > 0 {
            return;
        }
        let stored = entry.remove();
        if self.by_digest.get(&stored.digest) == Some(&blob) {
            self.by_digest.remove(&stored.digest);
        }
        self.extents.retire(blob.0, stored.length);
        for item in self.lists.remove(&blob).into_iter().flatten() {
            self.release(item);
        }
    }

    /// From now on programs may see the blobs that have been put.
    pub fn expose(&mut self) {
        self.extents.publish();
    }

    pub fn reclaim(&mut self) {
        self.extents.reclaim();
    }

    /// Whether a set is worth a place in a frontend's history.
    pub fn is_consistent_set(&self, set: Blob) -> bool {
        let rows = self.cells.get(set.0).map_or(0, |&header| bytemuck::cast::<Cell, Set>(header).rows);
        set != Blob::NONE && rows > 0 && self.is_sound(set)
    }

    pub fn blobs(&self) -> Vec<Blob> {
        self.blobs.keys().copied().collect()
    }

    /// Whether the kernel's copy is what was put. If not, putting the same cells again gives a sound copy.
    pub fn is_sound(&self, blob: Blob) -> bool {
        self.blobs.get(&blob).is_none_or(|stored| digest(self.contents(blob, stored.length)) == stored.digest)
    }

    /// Cell zero stands for no blob, and must be empty. Returns whether it had to be made so.
    pub fn repair_none(&mut self) -> bool {
        let empty = self.cells.get(0).is_none_or(|cell| *cell == Cell::default());
        !empty && self.cells.write(0, &[Cell::default()]).is_ok()
    }
}
