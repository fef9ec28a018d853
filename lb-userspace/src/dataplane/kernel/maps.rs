//! A generation's maps, by their names in `lb-ebpf`.

use std::{
    os::fd::AsFd,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use aya::maps::{Array, HashMap, LpmTrie, Map, MapData, MapError, PerCpuArray};
use bytemuck::{Pod, Zeroable};
use lb_common::internal::stored::Stored;

use super::{Mapped, mapped::Access, scan};
use crate::sys::bpf;

/// Lets aya read and write a type of `lb-common`, which does not know of aya.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct Plain<T>(pub T);

// SAFETY: `bytemuck::Pod` promises all that `aya::Pod` asks.
unsafe impl<T: bytemuck::Pod> aya::Pod for Plain<T> {}

pub type PlainArray<V> = Array<MapData, Plain<V>>;
pub type PlainHash<K, V> = HashMap<MapData, Plain<K>, Plain<V>>;
pub(crate) type PlainTrie<K, V> = LpmTrie<MapData, Plain<K>, Plain<V>>;
pub type PlainPerCpu<V> = PerCpuArray<MapData, Plain<V>>;

/// A folder of pinned maps.
#[derive(Clone, Debug)]
pub struct Maps {
    folder: PathBuf,
    access: Access,
}

impl Maps {
    /// Every map that a generation's programs use, shared or its own.
    pub fn of(generation: &Path) -> Self {
        Self::at(generation.join("maps"))
    }

    pub fn at(folder: PathBuf) -> Self {
        Self { folder, access: Access::ReadWrite }
    }

    /// Arrays are then mapped so that no fault in a command can change them.
    pub(crate) fn read_only(self) -> Self {
        Self { access: Access::ReadOnly, ..self }
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    fn with<T, E>(&self, name: &str, make: impl FnOnce(MapData) -> Result<T, E>) -> Result<T>
    where
        E: Into<anyhow::Error>,
    {
        let path = self.path(name);
        let opened = MapData::from_pin(&path).map_err(anyhow::Error::from);
        opened
            .and_then(|map| make(map).map_err(Into::into))
            .with_context(|| format!("cannot use the map {}", path.display()))
    }

    pub fn data(&self, name: &str) -> Result<MapData> {
        self.with(name, Ok::<_, MapError>)
    }

    /// As one of aya's typed maps.
    pub fn typed<T: TryFrom<Map, Error = MapError>>(&self, name: &str) -> Result<T> {
        self.with(name, |map| Map::from_map_data(map)?.try_into())
    }

    pub fn whole<T: Zeroable>(&self, name: &str) -> Result<Mapped<T>> {
        self.with(name, |map| Mapped::with_access(map, self.access)?.into_whole())
    }

    /// An array that is mapped as far as it gets used.
    pub fn growing<T: Zeroable>(&self, name: &str) -> Result<Mapped<T>> {
        self.with(name, |map| Mapped::with_access(map, self.access))
    }

    /// Goes through up to `len` values of an array, with only a few mapped at a time.
    pub fn windows<T: Stored<Why>, Why>(&self, name: &str, len: u32, visit: impl FnMut(u32, &[T])) -> Result<()> {
        self.with(name, |map| scan::windows(&map, len, visit))
    }

    /// Goes through a hash map once, however it changes meanwhile.
    pub fn entries<K: Pod, V: Pod>(&self, name: &str, visit: impl FnMut(&K, &V)) -> Result<()> {
        self.with(name, |map| bpf::each_entry(&map.fd().as_fd().try_clone_to_owned()?, visit))
    }
}
