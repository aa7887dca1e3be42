//! Makes damaged and hostile input from good input, for the seeded test and for the fuzzers in `tests/fuzz`.
//!
//! Random bytes seldom get past a parser, so most changes are made to the parsed form, with parts of other examples.

mod json;
mod onnx;
mod qf;
mod request;
pub mod survive;

pub use onnx::Onnx;
pub use qf::{Qf, sealed};
pub use request::{Request, text_model};

use fastrand::Rng;

/// One kind of input.
pub trait Format {
    fn examples(&self) -> &[Vec<u8>];

    /// Changes a part and leaves the whole well formed. `None` if `input` is not.
    fn rewrite(&self, input: &[u8], random: &mut Rng) -> Option<Vec<u8>>;

    /// For a fuzzer, which thus needs no corpus to start from.
    fn mutate(&self, input: &[u8], random: &mut Rng) -> Vec<u8> {
        let rewritten = (random.u8(..8) > 0).then(|| self.rewrite(input, random)).flatten();
        rewritten.unwrap_or_else(|| pick(random, self.examples()).unwrap().clone())
    }

    /// One time in four it damages bytes, and otherwise it rewrites up to three parts.
    fn corrupt(&self, input: &[u8], random: &mut Rng) -> Vec<u8> {
        loop {
            let changed = match random.u8(..4) {
                0 => damaged(input, random),
                times => {
                    (0..times).fold(input.into(), |input: Vec<u8>, _| self.rewrite(&input, random).unwrap_or(input))
                }
            };
            if changed != input {
                return changed;
            }
        }
    }
}

/// What disks, networks and editors do. Half of it falls near the start, where the graph is.
fn damaged(input: &[u8], random: &mut Rng) -> Vec<u8> {
    let (mut bytes, reach) = (input.to_vec(), if random.bool() { input.len() } else { input.len().min(16 << 10) });
    let at = random.usize(..reach);
    let run = at..input.len().min(at + random.usize(1..64));
    match random.u8(..6) {
        0 => bytes.truncate(at),
        1 => drop(bytes.drain(run)),
        2 => random.fill(&mut bytes[run]),
        3 => bytes[run].fill(if random.bool() { 0 } else { 0xff }),
        _ => bytes[at] ^= 1 << random.u8(..8),
    }
    bytes
}

fn pick<'a, T>(random: &mut Rng, items: &'a [T]) -> Option<&'a T> {
    random.choice(items)
}

fn pick_mut<'a, T>(random: &mut Rng, items: &'a mut [T]) -> Option<&'a mut T> {
    random.choice(items)
}

/// A neighbour, a small number, or one at the edge of a type.
fn other_number(old: i64, random: &mut Rng) -> i64 {
    const EDGES: [i64; 10] = [1 << 16, 1 << 20, 1 << 31, 1 << 32, 1 << 40, 1 << 62, i64::MAX, i64::MIN, -1 << 31, 255];
    match random.u8(..8) {
        0 => old.wrapping_add(1),
        1 => old.wrapping_sub(1),
        2 => old.wrapping_mul(2),
        3 => 0,
        4 => EDGES[random.usize(..EDGES.len())],
        _ => random.i64(-2..7),
    }
}

/// Removes, repeats or moves an item.
fn disturb<T: Clone>(items: &mut Vec<T>, random: &mut Rng) -> Option<()> {
    let (from, to) = (random.choice(0..items.len())?, random.usize(..items.len()));
    match random.u8(..3) {
        0 => drop(items.remove(from)),
        1 => items.insert(to, items[from].clone()),
        _ => items.swap(from, to),
    }
    Some(())
}

/// Cuts or repeats a tensor's bytes to fill its shape again, unless that has become large.
fn refit(bytes: &mut Vec<u8>, dtype: qfuse::DType, shape: &[usize]) {
    if let Ok(size @ ..0x4_0000) = qfuse_ir::byte_count(dtype, shape) {
        let size = if matches!(dtype, qfuse::DType::U4 | qfuse::DType::I4) { size.div_ceil(2) } else { size };
        *bytes = bytes.iter().copied().cycle().chain(std::iter::repeat(0)).take(size).collect();
    }
}
