use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};
use memmap2::MmapMut;
use std::io;

const HUGE_PAGE: usize = 2 << 20;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct CacheLine([u8; 64]);

/// Memory aligned to cache lines that grows on demand and never shrinks, so that reuse allocates nothing.
#[derive(Default)]
pub struct Buffer {
    small: Vec<CacheLine>,
    /// Takes over from `small` at sizes where huge pages save address translations.
    large: Option<MmapMut>,
}

impl Buffer {
    /// Makes room for `bytes`. Growing loses the contents.
    pub fn reserve(&mut self, bytes: usize) -> io::Result<()> {
        if bytes <= self.bytes().len() {
            return Ok(());
        }
        *self = Self::default();
        if bytes < HUGE_PAGE / 2 {
            // Sizes rise by at least an eighth, so a tensor that keeps growing seldom moves.
            let lines = bytes.div_ceil(64);
            self.small = vec![CacheLine::zeroed(); lines.next_multiple_of(lines.next_power_of_two().div_ceil(8))];
        } else {
            let map = MmapMut::map_anon(bytes.checked_next_multiple_of(HUGE_PAGE).ok_or(io::ErrorKind::OutOfMemory)?)?;
            // Only a hint: kernels without huge pages refuse it.
            #[cfg(target_os = "linux")]
            let _ = map.advise(memmap2::Advice::HugePage);
            self.large = Some(map);
        }
        Ok(())
    }

    /// Room for `count` values with arbitrary contents. Like a `Vec`, it panics when memory runs out.
    #[inline]
    pub fn take<T: Pod>(&mut self, count: usize) -> &mut [T] {
        let bytes = count * size_of::<T>();
        if bytes > self.bytes().len() {
            self.reserve(bytes).expect("out of memory for scratch space");
        }
        cast_slice_mut(&mut self.bytes_mut()[..bytes])
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        self.large.as_deref().unwrap_or(cast_slice(&self.small))
    }

    #[inline]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        self.large.as_deref_mut().unwrap_or(cast_slice_mut(&mut self.small))
    }
}
