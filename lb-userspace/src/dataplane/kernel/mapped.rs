//! BPF arrays in the agent's own memory.

use std::{io, marker::PhantomData, num::NonZeroUsize, ptr::NonNull};

use aya::maps::MapData;
use bytemuck::{Pod, Zeroable};
use lb_common::internal::stored::Stored;
use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};

/// Whether a mapping may be written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Access {
    ReadOnly,
    ReadWrite,
}

/// The first part of an array. The kernel counts every mapped page as resident, so no more is mapped than is used.
pub struct Mapped<T> {
    map: MapData,
    access: Access,
    capacity: u32,
    start: NonNull<T>,
    len: u32,
    values: PhantomData<T>,
}

// SAFETY: the mapping belongs to this value, not to a thread.
unsafe impl<T: Send> Send for Mapped<T> {}
// SAFETY: a shared reference gives only `&T` and copies.
unsafe impl<T: Sync> Sync for Mapped<T> {}

impl<T: Zeroable> Mapped<T> {
    /// Maps nothing yet.
    pub fn empty(map: MapData) -> io::Result<Self> {
        Self::with_access(map, Access::ReadWrite)
    }

    pub(super) fn with_access(map: MapData, access: Access) -> io::Result<Self> {
        let info = map.info().map_err(io::Error::other)?;
        // The kernel spaces values by multiples of eight bytes.
        if info.value_size() as usize != size_of::<T>() || (info.max_entries() > 1 && !size_of::<T>().is_multiple_of(8))
        {
            let (found, wanted) = (info.value_size(), size_of::<T>());
            return Err(io::Error::other(format!("its values have {found} bytes where {wanted} were expected")));
        }
        Ok(Self { map, access, capacity: info.max_entries(), start: NonNull::dangling(), len: 0, values: PhantomData })
    }

    pub fn whole(map: MapData) -> io::Result<Self> {
        Self::empty(map)?.into_whole()
    }

    pub(super) fn into_whole(mut self) -> io::Result<Self> {
        self.reach(self.capacity)?;
        Ok(self)
    }

    pub fn capacity(&self) -> u32 {
        self.capacity
    }

    /// Maps at least the first `len` values.
    pub fn reach(&mut self, len: u32) -> io::Result<()> {
        if len <= self.len {
            return Ok(());
        }
        if len > self.capacity {
            return Err(io::Error::other(format!("the map has only {} entries", self.capacity)));
        }
        let len = len.max(self.len + self.len / 4).max(4096).min(self.capacity);
        let bytes = NonZeroUsize::new(len as usize * size_of::<T>()).ok_or(io::ErrorKind::InvalidInput)?;
        let access = match self.access {
            Access::ReadOnly => ProtFlags::PROT_READ,
            Access::ReadWrite => ProtFlags::PROT_READ | ProtFlags::PROT_WRITE,
        };
        // SAFETY: a new mapping, at an address of the kernel's choosing.
        let start = unsafe { mmap(None, bytes, access, MapFlags::MAP_SHARED, self.map.fd(), 0) }?;
        self.unmap();
        (self.start, self.len) = (start.cast(), len);
        Ok(())
    }

    /// What is mapped. Whatever someone else writes meanwhile is either a shared word or free for reuse.
    pub fn values<Why>(&self) -> &[T]
    where
        T: Stored<Why>,
    {
        // SAFETY: the mapping is this long, and `Stored` promises that any bytes are valid.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len as usize) }
    }

    pub fn get<Why>(&self, index: u32) -> Option<&T>
    where
        T: Stored<Why>,
    {
        self.values().get(index as usize)
    }
}

impl<T: Pod> Mapped<T> {
    /// Fills entries that no program can reach yet.
    pub fn write(&mut self, first: u32, values: &[T]) -> io::Result<()> {
        #[cfg(test)]
        faults::strike()?;
        if self.access == Access::ReadOnly {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        self.reach(first + values.len() as u32)?;
        // SAFETY: `reach` has mapped the range, and `values` cannot borrow from `self`.
        unsafe { self.start.add(first as usize).as_ptr().copy_from_nonoverlapping(values.as_ptr(), values.len()) };
        Ok(())
    }
}

impl<T> Mapped<T> {
    fn unmap(&mut self) {
        if self.len > 0 {
            // SAFETY: this is our mapping, and `&mut self` shows that nothing borrows from it.
            let _ = unsafe { munmap(self.start.cast(), self.len as usize * size_of::<T>()) };
        }
    }
}

impl<T> Drop for Mapped<T> {
    fn drop(&mut self) {
        self.unmap();
    }
}

#[cfg(test)]
pub mod faults {
    use std::{cell::Cell, io};

    thread_local! {
        /// How many more writes succeed before every one fails.
        pub static WRITES_LEFT: Cell<Option<u32>> = const { Cell::new(None) };
    }

    pub(super) fn strike() -> io::Result<()> {
        let Some(left) = WRITES_LEFT.get() else { return Ok(()) };
        WRITES_LEFT.set(Some(left.checked_sub(1).ok_or_else(|| io::Error::other("an injected fault"))?));
        Ok(())
    }
}
