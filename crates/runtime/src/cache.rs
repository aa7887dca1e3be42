use anyhow::{Context, Result};
use qfuse_kernels::Buffer;

const FEWEST_TOKENS: usize = 256;

/// Keys or values as `[heads, capacity, width]`, of which each head fills its first rows.
#[derive(Default)]
pub(crate) struct Cache {
    pub buffer: Buffer,
    pub capacity: usize,
}

impl Cache {
    /// Makes room for a tensor of `shape` whose first `kept` tokens are there already.
    /// The capacity doubles, so on average a token is moved less than once.
    pub fn reserve(&mut self, shape: &[usize], kept: usize) -> Result<()> {
        let (batch, &[tokens, width]) = shape.split_last_chunk().context("a cache has tokens and channels")?;
        let (heads, row) = (batch.iter().product::<usize>(), 4 * width);
        if tokens <= self.capacity && heads * self.capacity * row <= self.buffer.bytes().len() {
            return Ok(());
        }
        let mut larger = Self { buffer: Buffer::default(), capacity: tokens.max(FEWEST_TOKENS).next_power_of_two() };
        larger.buffer.reserve(heads * larger.capacity * row).context("no memory for the KV cache")?;
        for head in (0..heads).filter(|_| kept > 0) {
            let filled = &self.buffer.bytes()[head * self.capacity * row..][..kept * row];
            larger.buffer.bytes_mut()[head * larger.capacity * row..][..kept * row].copy_from_slice(filled);
        }
        *self = larger;
        Ok(())
    }
}
