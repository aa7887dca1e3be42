//! How a pass that works in cache shares its time with main memory.

use qfuse_simd::{Simd, Span};

pub(crate) const LINE_BYTES: usize = 64;
/// This much of a row is asked for at a time. Keeping count of single lines would take as long as a light pass.
const BITE_BYTES: usize = 4 * LINE_BYTES;
/// What a bite costs, in the units that a pass earns for each element.
const BITE_PRICE: usize = 1 << 16;

#[derive(Clone, Copy, Default)]
pub struct Traffic<'a> {
    /// Rows that will be read soon. The pass asks for them as it goes, so that the two overlap.
    ahead: &'a [&'a [u8]],
    /// The part of each to ask for, as its first bite and their number.
    part: (usize, usize),
    /// Whether results are too large to stay in cache, and should go past it.
    pub(crate) streams: bool,
}

impl<'a> Traffic<'a> {
    /// As much is asked for of each row `ahead` as the first one has.
    pub fn new(ahead: &'a [&'a [u8]], streams: bool) -> Self {
        Self { ahead, part: (0, ahead.first().map_or(0, |row| row.len().div_ceil(BITE_BYTES))), streams }
    }

    /// What one of `passes` should ask for.
    #[inline(always)]
    pub fn share(self, pass: usize, passes: usize) -> Self {
        self.split(pass + 1, passes)[0].split(pass, pass + 1)[1]
    }

    /// What to ask for in the first `time` of `total`, and in the rest.
    #[inline(always)]
    pub fn split(self, time: usize, total: usize) -> [Self; 2] {
        let ((first, bites), early) = (self.part, self.part.1 * time / total);
        [(first, early), (first + early, bites - early)].map(|part| Self { part, ..self })
    }

    /// Spreads the asking over a pass of this many elements.
    #[inline(always)]
    pub(crate) fn over(self, elements: usize) -> Fetch<'a> {
        let pace = (self.ahead.len() * self.part.1 * BITE_PRICE).div_ceil(elements.max(1));
        Fetch { rows: self.ahead, row: 0, offset: self.part.0 * BITE_BYTES, earned: 0, pace }
    }
}

/// It takes a bite of each row in turn. Memory serves several streams at once faster than one after another.
pub(crate) struct Fetch<'a> {
    rows: &'a [&'a [u8]],
    row: usize,
    offset: usize,
    earned: usize,
    pace: usize,
}

impl Fetch<'_> {
    /// For each span of the pass.
    #[inline(always)]
    pub fn during<S: Simd, const N: usize>(&mut self, simd: S, _: Span<S, N>) {
        self.earned += N * S::LANES * self.pace;
        while N > 1 && self.earned >= BITE_PRICE {
            if self.row >= self.rows.len() {
                (self.row, self.offset) = (0, self.offset + BITE_BYTES);
            }
            let bite = self.rows[self.row].as_ptr().wrapping_add(self.offset);
            for line in 0..BITE_BYTES / LINE_BYTES {
                simd.prefetch(bite.wrapping_add(line * LINE_BYTES));
            }
            (self.row, self.earned) = (self.row + 1, self.earned - BITE_PRICE);
        }
    }
}
