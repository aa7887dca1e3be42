use qfuse_simd::{Simd, Span};

/// Memory that will be read next. A pass that works in cache asks for it as it goes, so that the two overlap.
#[derive(Clone, Copy, Default)]
pub struct Ahead<'a> {
    pub bytes: &'a [u8],
    /// How many bytes to ask for with each element of the pass: 0, 2, 4 or 8.
    pub pace: usize,
}

impl<'a> Ahead<'a> {
    /// All of `bytes`, during a pass over `elements`.
    pub fn new(bytes: &'a [u8], elements: usize) -> Self {
        Self { bytes, pace: [8, 4, 2].into_iter().find(|pace| pace * elements <= bytes.len()).unwrap_or(0) }
    }

    #[inline(always)]
    pub(crate) fn fetch<S: Simd, const N: usize>(self, at: Span<S, N>) {
        match self.pace {
            2 => at.prefetch(self.bytes.as_ptr(), 2),
            4 => at.prefetch(self.bytes.as_ptr(), 4),
            8 => at.prefetch(self.bytes.as_ptr(), 8),
            _ => {}
        }
    }
}
