//! Reading all of a large map with little of it in memory at once.

use std::{io, num::NonZeroUsize};

use aya::maps::MapData;
use lb_common::internal::stored::Stored;
use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};

/// Values to a window. Whatever their size, that is a whole number of the largest pages.
const WINDOW: u32 = 8192;

/// Shows `visit`, for reading only, the first `len` values of an array, a window at a time, each with the index of its first value.
pub fn windows<T: Stored<Why>, Why>(map: &MapData, len: u32, mut visit: impl FnMut(u32, &[T])) -> io::Result<()> {
    const { assert!(size_of::<T>().is_multiple_of(8), "the kernel spaces values by multiples of eight bytes") };
    let info = map.info().map_err(io::Error::other)?;
    if info.value_size() as usize != size_of::<T>() {
        let (found, wanted) = (info.value_size(), size_of::<T>());
        return Err(io::Error::other(format!("its values have {found} bytes where {wanted} were expected")));
    }
    let len = len.min(info.max_entries());
    for first in (0..len).step_by(WINDOW as usize) {
        let count = WINDOW.min(len - first) as usize;
        let bytes = NonZeroUsize::new(count * size_of::<T>()).ok_or(io::ErrorKind::InvalidInput)?;
        let offset = i64::from(first) * size_of::<T>() as i64;
        // SAFETY: a new mapping, at an address of the kernel's choosing.
        let start = unsafe { mmap(None, bytes, ProtFlags::PROT_READ, MapFlags::MAP_SHARED, map.fd(), offset) }?;
        // SAFETY: the mapping is this long, and `Stored` promises that any bytes are valid.
        visit(first, unsafe { std::slice::from_raw_parts(start.cast().as_ptr(), count) });
        // SAFETY: this is our mapping, and `visit` cannot have kept a reference into it.
        unsafe { munmap(start, bytes.get()) }?;
    }
    Ok(())
}
