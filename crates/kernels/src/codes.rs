//! Rows of floats to 8-bit codes and back, under given scales, as ONNX's `QuantizeLinear` and `DequantizeLinear` do it.
//! Codes are passed as their bits.

use crate::Isa;
use qfuse_scalar::{Affine, Code, DType, Minifloat, hifloat8};
use qfuse_simd::{dispatch, sweep};

/// Runs `$body` with `$nearest`, `$encode` and `$decode` bound to the scalar functions of an 8-bit float type.
/// Each format gets a loop of its own, with its constants folded in.
macro_rules! with_float_code {
    ($dtype:expr, |$nearest:ident, $encode:ident, $decode:ident| $body:expr) => {
        with_float_code!(@arms $dtype, $nearest, $encode, $decode, $body, E4M3 E4M3FN, E4M3Fnuz E4M3FNUZ, E5M2 E5M2, E5M2Fnuz E5M2FNUZ)
    };
    (@arms $dtype:expr, $nearest:ident, $encode:ident, $decode:ident, $body:expr, $($variant:ident $format:ident),*) => {
        match $dtype {
            $(DType::$variant => {
                let $nearest = |x| Minifloat::$format.nearest(x);
                let $encode = |x| Minifloat::$format.encode(x);
                let $decode = |code| Minifloat::$format.decode(code);
                $body
            })*
            DType::Hif8 => {
                let ($nearest, $encode, $decode) = (hifloat8::nearest, hifloat8::encode, hifloat8::decode);
                $body
            }
            other => panic!("{other} is no 8-bit float"),
        }
    };
}

/// The range of integer codes less their zero point.
fn centred_range(code: Code) -> (f32, f32) {
    let (low, high) = code.dtype.code_range().expect("codes have a range");
    (low - code.zero as f32, high - code.zero as f32)
}

/// Replaces each value by the nearest that `code` can hold, less its zero point. Saturates, and keeps NaN.
pub fn round(isa: Isa, code: Code, row: &mut [f32]) {
    if code.dtype.is_integer() {
        let (low, high) = centred_range(code);
        return dispatch!(isa, |simd| sweep!(simd, row.len(), |at| at
            .store(row, at.load(row).round().at_least(low).at_most(high))));
    }
    with_float_code!(code.dtype, |nearest, _encode, _decode| dispatch!(isa, |_simd| {
        for value in row.iter_mut() {
            *value = nearest(*value);
        }
    }))
}

/// A true division by the scale, rounded before the zero point is added. Saturates.
pub fn encode(isa: Isa, row: &[f32], Affine { scale, code }: Affine, codes: &mut [u8]) {
    if code.dtype.is_integer() {
        let (low, high) = centred_range(code);
        return dispatch!(isa, |simd| sweep!(simd, row.len(), |at| {
            at.store_bytes(codes, (at.load(row) / scale).max(low).min(high).to_int().int_add(code.zero));
        }));
    }
    with_float_code!(code.dtype, |nearest, encode, _decode| dispatch!(isa, |_simd| {
        for (code, value) in codes.iter_mut().zip(row) {
            *code = encode(nearest(value / scale));
        }
    }))
}

/// Codes a token in e4m3, and gives the scale that takes its largest magnitude to the largest code.
pub fn encode_token(isa: Isa, row: &[f32], codes: &mut [u8]) -> f32 {
    // Bits order by magnitude, and rank NaN above all.
    let largest =
        dispatch!(isa, |_simd| row.iter().map(|value| value.abs().to_bits()).max().map_or(0.0, f32::from_bits));
    let scale = (largest / Minifloat::E4M3FN.largest).clamp(f32::MIN_POSITIVE, f32::INFINITY);
    encode(isa, row, Affine { scale, code: DType::E4M3.into() }, codes);
    scale
}

pub fn decode(isa: Isa, codes: &[u8], Affine { scale, code }: Affine, row: &mut [f32]) {
    if code.dtype.is_integer() {
        let flip = if code.dtype == DType::I8 { 0x80 } else { 0 };
        let zero = code.zero + i32::from(flip);
        return dispatch!(isa, |_simd| {
            for (value, &code) in row.iter_mut().zip(codes) {
                *value = (i32::from(code ^ flip) - zero) as f32 * scale;
            }
        });
    }
    with_float_code!(code.dtype, |_nearest, _encode, decode| dispatch!(isa, |_simd| {
        for (value, &code) in row.iter_mut().zip(codes) {
            *value = decode(code) * scale;
        }
    }))
}
