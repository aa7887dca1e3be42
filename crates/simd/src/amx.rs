//! Intel's tile registers, as far as products of bytes need them. Rust has no stable intrinsics for them.

use std::arch::{asm, x86_64::__cpuid_count};
use std::{marker::PhantomData, mem::MaybeUninit, sync::LazyLock};

/// Proof that the processor has AMX for int8, and that this process may use it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Amx(());

/// This thread's tiles, set up for products until this is dropped.
pub struct Tiles(PhantomData<*const ()>);

/// The operand of `ldtilecfg`.
#[repr(C, align(64))]
struct Shapes {
    palette: [u8; 16],
    row_bytes: [u16; 16],
    rows: [u8; 16],
}

/// The sums of two by two tiles.
#[repr(align(64))]
pub struct Sums(pub [[i32; 2 * Amx::SIDE]; 2 * Amx::SIDE]);

impl Amx {
    /// A tile has up to this many rows of this many 32-bit cells.
    pub const SIDE: usize = 16;

    pub(crate) fn detect() -> Option<Self> {
        static USABLE: LazyLock<bool> = LazyLock::new(|| {
            const TILE_AND_INT8: u32 = 0b11 << 24;
            __cpuid_count(7, 0).edx & TILE_AND_INT8 == TILE_AND_INT8 && is_permitted()
        });
        USABLE.then_some(Self(()))
    }

    /// Sets the tiles up for left operands of `height` rows. Other code on this thread may have changed them since
    /// the last product, so this is done for each.
    ///
    /// # Safety
    /// The thread must hold no other [`Tiles`].
    #[inline(always)]
    pub unsafe fn tiles(self, height: usize) -> Tiles {
        assert!((1..=Self::SIDE).contains(&height));
        let mut shapes = Shapes { palette: [0; 16], row_bytes: [0; 16], rows: [0; 16] };
        shapes.palette[0] = 1;
        shapes.row_bytes[..8].fill(4 * Self::SIDE as u16);
        // Four tiles of sums, two of the left operand and two of the right.
        shapes.rows[..6].fill(height as u8);
        shapes.rows[6..8].fill(Self::SIDE as u8);
        // SAFETY: the token proves the instruction, and the shapes are within the limits of palette 1.
        unsafe { asm!("ldtilecfg [{}]", in(reg) &shapes, options(nostack, readonly, preserves_flags)) };
        Tiles(PhantomData)
    }
}

/// Linux ends a process that touches the tiles without having asked for room to save them in.
#[cfg(target_os = "linux")]
fn is_permitted() -> bool {
    const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
    const XFEATURE_XTILEDATA: libc::c_long = 18;
    // SAFETY: the call takes no memory.
    unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0 }
}

#[cfg(not(target_os = "linux"))]
fn is_permitted() -> bool {
    false
}

/// The compiler never uses the tiles, so they keep their contents from one of these to the next.
macro_rules! instruction {
    ($text:literal $(, $operand:expr)*) => {
        asm!($text, $(in(reg) $operand,)* options(nostack, preserves_flags))
    };
}

impl Tiles {
    /// Adds one tile's depth to the sums of `R` by `C` tiles, each 1 or 2: unsigned bytes in rows `stride` apart, by
    /// signed cells whose rows follow each other.
    ///
    /// # Safety
    /// The first `R` of `left` and `C` of `right` must point at whole tiles.
    #[inline(always)]
    pub unsafe fn add_products<const R: usize, const C: usize>(
        &mut self,
        left: [*const u8; 2],
        stride: usize,
        right: [*const u32; 2],
    ) {
        // SAFETY: the tiles are set up, and the caller vouches for the memory.
        unsafe {
            instruction!("tileloadd tmm4, [{} + {}]", left[0], stride);
            instruction!("tileloadd tmm6, [{} + {}]", right[0], 4 * Amx::SIDE);
            instruction!("tdpbusd tmm0, tmm4, tmm6");
            if C == 2 {
                instruction!("tileloadd tmm7, [{} + {}]", right[1], 4 * Amx::SIDE);
                instruction!("tdpbusd tmm1, tmm4, tmm7");
            }
            if R == 2 {
                instruction!("tileloadd tmm5, [{} + {}]", left[1], stride);
                instruction!("tdpbusd tmm2, tmm5, tmm6");
            }
            if R == 2 && C == 2 {
                instruction!("tdpbusd tmm3, tmm5, tmm7");
            }
        }
    }

    /// Moves the sums out, which leaves zeros. Those of the second row of tiles go to the rows from `second` on.
    #[inline(always)]
    pub fn take_sums<const R: usize, const C: usize>(&mut self, sums: &mut MaybeUninit<Sums>, second: usize) {
        assert!(second <= Amx::SIDE);
        let (stride, first) = (8 * Amx::SIDE, sums.as_mut_ptr().cast::<i32>());
        let place = |row: usize, column: usize| first.wrapping_add(2 * Amx::SIDE * row + column);
        // SAFETY: the tiles are set up, and each lies inside `sums`.
        unsafe {
            instruction!("tilestored [{} + {}], tmm0; tilezero tmm0", place(0, 0), stride);
            if C == 2 {
                instruction!("tilestored [{} + {}], tmm1; tilezero tmm1", place(0, Amx::SIDE), stride);
            }
            if R == 2 {
                instruction!("tilestored [{} + {}], tmm2; tilezero tmm2", place(second, 0), stride);
            }
            if R == 2 && C == 2 {
                instruction!("tilestored [{} + {}], tmm3; tilezero tmm3", place(second, Amx::SIDE), stride);
            }
        }
    }
}

impl Drop for Tiles {
    /// Tiles in use add 8 KiB to every switch of threads.
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the processor has the instruction, and nothing else on this thread holds the tiles.
        unsafe { instruction!("tilerelease") }
    }
}
