//! The 8-bit floating-point formats. Nothing here branches, so loops over these functions vectorise.

const EXPONENT: u32 = 0xff << 23;

#[inline(always)]
fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits(((exponent + 127) as u32) << 23)
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Specials {
    /// NaN has all bits but the sign set, and there is no infinity.
    Finite,
    /// NaN takes the place of -0, and there is no infinity.
    UnsignedZero,
    Ieee,
}

/// A sign, an exponent and a mantissa in one byte, with subnormals.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Minifloat {
    mantissa_bits: u32,
    bias: i32,
    specials: Specials,
    pub largest: f32,
}

impl Minifloat {
    pub const E4M3FN: Self = Self { mantissa_bits: 3, bias: 7, specials: Specials::Finite, largest: 448.0 };
    pub const E4M3FNUZ: Self = Self { mantissa_bits: 3, bias: 8, specials: Specials::UnsignedZero, largest: 240.0 };
    pub const E5M2: Self = Self { mantissa_bits: 2, bias: 15, specials: Specials::Ieee, largest: 57344.0 };
    pub const E5M2FNUZ: Self = Self { mantissa_bits: 2, bias: 16, specials: Specials::UnsignedZero, largest: 57344.0 };

    /// The nearest magnitude with this format's precision, ties to even, as if there were no largest.
    #[inline(always)]
    fn round(self, size: f32) -> f32 {
        // Adding a number whose last place is the format's, and taking it away again, does the rounding.
        let binade =
            (size.to_bits() & EXPONENT).clamp(power_of_two(1 - self.bias).to_bits(), power_of_two(20).to_bits());
        let rounder = f32::from_bits(binade + ((23 - self.mantissa_bits) << 23));
        size + rounder - rounder
    }

    /// The nearest value of the format. Anything beyond its range, infinity too, gives the largest; NaN stays.
    #[inline(always)]
    pub fn nearest(self, x: f32) -> f32 {
        self.round(if x.abs() > self.largest { self.largest } else { x.abs() }).copysign(x)
    }

    /// The code of the nearest value. Beyond the range that is infinity where the format has it, and otherwise NaN.
    #[inline(always)]
    pub fn encode(self, x: f32) -> u8 {
        let (size, sign) = (self.round(x.abs()), (x.to_bits() >> 24) & 0x80);
        let normal = size.to_bits().wrapping_sub(((127 - self.bias) as u32) << 23) >> (23 - self.mantissa_bits);
        let subnormal = (size + power_of_two(24 - self.bias - self.mantissa_bits as i32)).to_bits() & 0xff;
        let code = if size < power_of_two(1 - self.bias) { subnormal } else { normal };
        let in_range = size <= self.largest;
        (match self.specials {
            Specials::UnsignedZero if !in_range => 0x80,
            Specials::UnsignedZero if code == 0 => 0,
            _ if in_range => sign | code,
            Specials::Ieee if !x.is_nan() => sign | 0x7c,
            _ => sign | 0x7f,
        }) as u8
    }

    #[inline(always)]
    pub fn decode(self, code: u8) -> f32 {
        let (bits, sign) = (u32::from(code & 0x7f), u32::from(code & 0x80) << 24);
        let normal = f32::from_bits((bits << (23 - self.mantissa_bits)) + (((127 - self.bias) as u32) << 23));
        let subnormal = bits as i32 as f32 * power_of_two(1 - self.bias - self.mantissa_bits as i32);
        let size = match self.specials {
            Specials::Finite if bits == 0x7f => f32::NAN,
            Specials::UnsignedZero if code == 0x80 => f32::NAN,
            Specials::Ieee if bits == 0x7c => f32::INFINITY,
            Specials::Ieee if bits > 0x7c => f32::NAN,
            _ if bits >> self.mantissa_bits == 0 => subnormal,
            _ => normal,
        };
        f32::from_bits(size.to_bits() | sign)
    }
}

/// Powers of two: the byte `b` means `2^(b - 127)`, and 255 is NaN.
pub mod e8m0 {
    #[inline(always)]
    pub fn decode(code: u8) -> f32 {
        match code {
            0 => f32::MIN_POSITIVE / 2.0,
            255 => f32::NAN,
            _ => f32::from_bits(u32::from(code) << 23),
        }
    }

    /// Rounds the magnitude up, and saturates.
    #[inline(always)]
    pub fn encode(x: f32) -> u8 {
        let up = ((x.abs().to_bits() + 0x7f_ffff) >> 23).min(254) as u8;
        match x.abs() {
            size if size.is_nan() => 255,
            size if size <= decode(0) => 0,
            _ => up,
        }
    }
}

/// HiFloat8, whose mantissa has three bits near 1 and fewer as the exponent grows either way.
pub mod hifloat8 {
    use super::power_of_two;

    pub const LARGEST: f32 = 32768.0;
    pub const NAN: u8 = 0x80;
    pub const INFINITY: u8 = 0x6f;

    #[inline(always)]
    fn exponent(size: f32) -> i32 {
        (size.to_bits() >> 23) as i32 - 127
    }

    #[inline(always)]
    fn mantissa_bits(exponent: i32) -> u32 {
        [4, 8, 16].into_iter().map(|limit| u32::from(exponent.abs() < limit)).sum()
    }

    /// The nearest magnitude, ties away from zero, as if there were no largest.
    #[inline(always)]
    fn round(size: f32) -> f32 {
        let last_place = 1 << (23 - mantissa_bits(exponent(size)));
        match size {
            _ if size < power_of_two(-23) => 0.0,
            _ if size < power_of_two(-22) => power_of_two(-22),
            _ if size < 2.0 * LARGEST => f32::from_bits((size.to_bits() + last_place / 2) & !(last_place - 1)),
            _ => size,
        }
    }

    /// The nearest value of the format. Anything beyond its range gives the largest; NaN stays.
    #[inline(always)]
    pub fn nearest(x: f32) -> f32 {
        round(if x.abs() > LARGEST { LARGEST } else { x.abs() }).copysign(x)
    }

    /// The code of the nearest value, which beyond the range is infinity.
    #[inline(always)]
    pub fn encode(x: f32) -> u8 {
        let (size, sign) = (round(x.abs()), (x.to_bits() >> 24) as u8 & 0x80);
        let exponent = exponent(size);
        let (reach, width) = (exponent.unsigned_abs(), mantissa_bits(exponent));
        // The exponent's leading one is hidden, and its sign takes that place.
        let leading = [1, 2, 4, 8].into_iter().fold(0, |leading, bit| if reach >= bit { bit } else { leading });
        let field = (reach - leading) | if exponent < 0 { leading } else { 0 };
        let prefix = if leading == 8 { 0x60 } else { (leading << 4).max(0x08) };
        let code = prefix | field << width | (size.to_bits() & 0x7f_ffff) >> (23 - width);
        match size {
            0.0 => 0,
            _ if size.is_nan() => NAN,
            _ if size > LARGEST => sign | INFINITY,
            _ if exponent < -15 => sign | (exponent + 23) as u8,
            _ => sign | code as u8,
        }
    }

    #[inline(always)]
    pub fn decode(code: u8) -> f32 {
        let bits = u32::from(code & 0x7f);
        let (leading, width) = match bits {
            0x60.. => (8, 1),
            0x40.. => (4, 2),
            _ => (bits >> 4 & !(bits >> 5), 3),
        };
        let reach = (leading | bits >> width & leading.saturating_sub(1)) as i32;
        let exponent = if bits >> width & leading != 0 { -reach } else { reach };
        let size = match bits {
            _ if code == NAN => f32::NAN,
            0 => 0.0,
            1..8 => power_of_two(bits as i32 - 23),
            _ if bits == INFINITY.into() => f32::INFINITY,
            _ => f32::from_bits(power_of_two(exponent).to_bits() | (bits & ((1 << width) - 1)) << (23 - width)),
        };
        f32::from_bits(size.to_bits() | u32::from(code & 0x80) << 24)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Checks every code, and both sides of every boundary between neighbouring values. Gives the values, in order.
    fn check(
        decode: impl Fn(u8) -> f32,
        encode: impl Fn(f32) -> u8,
        nearest: impl Fn(f32) -> f32,
        away: bool,
    ) -> Vec<f32> {
        for code in 0..=255 {
            assert!(encode(decode(code)) == code || decode(code).is_nan(), "code {code:#x}");
        }
        let mut codes: Vec<u8> = (0..0x80).filter(|&code| decode(code).is_finite()).collect();
        codes.sort_by(|&a, &b| decode(a).total_cmp(&decode(b)));
        for pair in codes.windows(2) {
            let (low, high) = (decode(pair[0]), decode(pair[1]));
            let (middle, tie) = (low.midpoint(high), if away || pair[1] % 2 == 0 { high } else { low });
            for (x, wanted) in [(middle.next_down(), low), (middle, tie), (middle.next_up(), high)] {
                assert_eq!([decode(encode(x)), -decode(encode(-x)), nearest(x), -nearest(-x)], [wanted; 4], "{x}");
            }
        }
        assert!(decode(encode(f32::NAN)).is_nan() && nearest(f32::NAN).is_nan());
        assert_eq!(nearest(f32::NEG_INFINITY), -decode(codes[codes.len() - 1]));
        codes.into_iter().map(decode).collect()
    }

    #[test]
    fn fp8_codes_and_boundaries() {
        for (format, count, smallest, overflow) in [
            (Minifloat::E4M3FN, 127, -9, 0xff),
            (Minifloat::E4M3FNUZ, 128, -10, 0x80),
            (Minifloat::E5M2, 124, -16, 0xfc),
            (Minifloat::E5M2FNUZ, 128, -17, 0x80),
        ] {
            let values = check(|code| format.decode(code), |x| format.encode(x), |x| format.nearest(x), false);
            assert_eq!((values.len(), values[1], values[count - 1]), (count, 2f32.powi(smallest), format.largest));
            assert_eq!([-1.2 * format.largest, -1e30, f32::NEG_INFINITY].map(|x| format.encode(x)), [overflow; 3]);
        }
        assert_eq!([464.0, 464.1].map(|x| Minifloat::E4M3FN.encode(x)), [0x7e, 0x7f]);
        assert_eq!([Minifloat::E4M3FN, Minifloat::E4M3FNUZ].map(|format| format.encode(-1e-9)), [0x80, 0]);
    }

    #[test]
    fn hifloat8_codes_and_boundaries() {
        assert_eq!(check(hifloat8::decode, hifloat8::encode, hifloat8::nearest, true).len(), 127);
        let codes = [0x01, 0x07, 0x08, 0x10, 0x18, 0x2f, 0x38, 0x4f, 0x5c, 0x6e, 0x7e];
        let two = |exponent| 2f32.powi(exponent);
        let values = [two(-22), two(-16), 1.0, 2.0, 0.5, 15.0, 0.125, 224.0, two(-7), 32768.0, two(-15)];
        assert_eq!(codes.map(hifloat8::decode), values);
        assert_eq!([40959.0, 40960.0, -1e9, -0.0].map(hifloat8::encode), [0x6e, 0x6f, 0xef, 0]);
    }

    #[test]
    fn e8m0_rounds_up_and_saturates() {
        for code in 0..254 {
            let value = e8m0::decode(code);
            assert_eq!(f64::from(value), 2f64.powi(i32::from(code) - 127));
            assert_eq!([value.next_down(), value, value.next_up()].map(e8m0::encode), [code, code, code + 1]);
        }
        assert_eq!([0.0, f32::INFINITY, f32::NAN].map(e8m0::encode), [0, 254, 255]);
    }
}
