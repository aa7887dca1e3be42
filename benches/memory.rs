//! The rate at which all cores together read memory, which bounds a decoding step.

use qfuse_kernels::Buffer;
use std::{hint::black_box, num::NonZero, thread, time::Instant};

const BYTES: usize = 512 << 20;
/// A core is served faster by several streams at once than by one.
const STREAMS: [usize; 4] = [1, 4, 8, 12];
const LINE_WORDS: usize = 8;

/// One word of a cache line brings all of it.
fn read(words: &[u64], streams: usize) -> u64 {
    // An odd number of lines keeps the streams in different sets of the caches.
    let lines = (words.len() / LINE_WORDS / streams - 1) | 1;
    let across = |line: usize| (0..streams).map(move |stream| words[(stream * lines + line) * LINE_WORDS]);
    (0..lines).flat_map(across).fold(0, u64::wrapping_add)
}

fn main() {
    let (mut buffer, threads) = (Buffer::default(), thread::available_parallelism().map_or(1, NonZero::get));
    let words = buffer.take::<u64>(BYTES / 8);
    words.fill(1);
    for streams in STREAMS {
        let mut rates = [(); 15].map(|()| {
            let start = Instant::now();
            thread::scope(|scope| {
                for part in words.chunks(words.len().div_ceil(threads)) {
                    scope.spawn(move || black_box(read(part, streams)));
                }
            });
            BYTES as f64 / start.elapsed().as_secs_f64() / 1e9
        });
        rates.sort_by(f64::total_cmp);
        println!("{threads} threads with {streams} streams each read {:.1} GB/s", rates[rates.len() / 2]);
    }
}
