use crate::Simd;
#[cfg(target_arch = "aarch64")]
use crate::neon::Neon;
use crate::portable::Portable;
#[cfg(target_arch = "x86_64")]
use crate::{avx2::Avx2, avx512::Avx512Vnni};
use std::{fmt, str::FromStr};

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
pub enum Isa {
    #[cfg(target_arch = "x86_64")]
    #[strum(serialize = "amx")]
    Amx(Avx512Vnni),
    #[cfg(target_arch = "x86_64")]
    #[strum(serialize = "avx512-vnni")]
    Avx512Vnni(Avx512Vnni),
    #[cfg(target_arch = "x86_64")]
    #[strum(serialize = "avx-vnni")]
    AvxVnni(Avx2),
    #[cfg(target_arch = "x86_64")]
    #[strum(serialize = "avx2")]
    Avx2(Avx2),
    #[cfg(target_arch = "aarch64")]
    #[strum(serialize = "neon-i8mm")]
    NeonI8mm(Neon),
    #[cfg(target_arch = "aarch64")]
    #[strum(serialize = "neon-dotprod")]
    NeonDotprod(Neon),
    #[strum(serialize = "portable")]
    Portable(Portable),
}

/// Evaluates `$body` with `$simd` bound to the token of `$isa`, compiled for that instruction set.
#[macro_export]
macro_rules! dispatch {
    ($isa:expr, |$simd:ident| $body:expr) => {
        match $isa {
            #[cfg(target_arch = "x86_64")]
            $crate::Isa::Amx($simd) | $crate::Isa::Avx512Vnni($simd) => $crate::outline!($simd, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::Isa::AvxVnni($simd) | $crate::Isa::Avx2($simd) => $crate::outline!($simd, $body),
            #[cfg(target_arch = "aarch64")]
            $crate::Isa::NeonI8mm($simd) | $crate::Isa::NeonDotprod($simd) => $crate::outline!($simd, $body),
            $crate::Isa::Portable($simd) => $crate::outline!($simd, $body),
        }
    };
}

/// Evaluates `$body` in a function of its own, compiled for the instruction set of the token `$simd`.
#[macro_export]
macro_rules! outline {
    ($simd:expr, $body:expr) => {
        $crate::Simd::enter(
            $simd,
            #[inline(always)]
            || $body,
        )
    };
}

/// Evaluates `$body` with `$simd` bound to its [`Simd::Extended`] form, if the processor has that.
#[macro_export]
macro_rules! with_best_dot {
    ($simd:ident, $body:expr) => {
        match $crate::Simd::extended($simd) {
            Some($simd) => $body,
            None => $body,
        }
    };
}

impl Isa {
    /// What this processor has, fastest first.
    pub fn available() -> impl Iterator<Item = Self> {
        [
            #[cfg(target_arch = "x86_64")]
            Avx512Vnni::detect().and_then(Avx512Vnni::with_amx).map(Self::Amx),
            #[cfg(target_arch = "x86_64")]
            Avx512Vnni::detect().map(Self::Avx512Vnni),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect(true).map(Self::AvxVnni),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect(false).map(Self::Avx2),
            #[cfg(target_arch = "aarch64")]
            Neon::detect(true).map(Self::NeonI8mm),
            #[cfg(target_arch = "aarch64")]
            Neon::detect(false).map(Self::NeonDotprod),
            Some(Self::Portable(Portable)),
        ]
        .into_iter()
        .flatten()
    }

    /// AMX has not run on hardware, so it must be asked for by name.
    pub fn best() -> Self {
        Self::available().find(|isa| <&str>::from(isa) != "amx").unwrap_or(Self::Portable(Portable))
    }

    /// The number of 32-bit lanes in a register.
    #[inline]
    pub fn lanes(self) -> usize {
        fn of<S: Simd>(_: S) -> usize {
            S::LANES
        }
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Amx(simd) | Self::Avx512Vnni(simd) => of(simd),
            #[cfg(target_arch = "x86_64")]
            Self::AvxVnni(simd) | Self::Avx2(simd) => of(simd),
            #[cfg(target_arch = "aarch64")]
            Self::NeonI8mm(simd) | Self::NeonDotprod(simd) => of(simd),
            Self::Portable(simd) => of(simd),
        }
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.into())
    }
}

impl FromStr for Isa {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        Self::available().find(|isa| isa.to_string() == name).ok_or_else(|| {
            let names: Vec<&str> = Self::available().map(Into::into).collect();
            format!("this processor has no instruction set '{name}'; it has {}", names.join(", "))
        })
    }
}
