use serde::{Deserialize, Serialize};

/// The type of a tensor's elements.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
    strum::VariantArray,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum DType {
    Bool,
    U8,
    I8,
    U16,
    I16,
    U32,
    I32,
    I64,
    F16,
    BF16,
    F32,
    F64,
}

/// Evaluates `$body` with `$T` naming the Rust type of `$dtype`'s elements.
#[macro_export]
macro_rules! with_element {
    ($dtype:expr, |$T:ident| $body:expr) => {
        $crate::with_element!(@arms $dtype, $T, $body,
            Bool $crate::Flag, U8 u8, I8 i8, U16 u16, I16 i16, U32 u32, I32 i32, I64 i64,
            F16 $crate::f16, BF16 $crate::bf16, F32 f32, F64 f64)
    };
    (@arms $dtype:expr, $T:ident, $body:expr, $($variant:ident $element:ty),*) => {
        match $dtype {
            $($crate::DType::$variant => {
                type $T = $element;
                $body
            })*
        }
    };
}

impl DType {
    pub const ALL: &[Self] = <Self as strum::VariantArray>::VARIANTS;

    /// Bytes per element.
    pub fn size(self) -> usize {
        with_element!(self, |T| size_of::<T>())
    }

    pub fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::BF16 | Self::F32 | Self::F64)
    }

    pub fn is_half(self) -> bool {
        matches!(self, Self::F16 | Self::BF16)
    }

    pub fn is_integer(self) -> bool {
        !self.is_float() && self != Self::Bool
    }

    /// Whether the integer matrix kernels take this type.
    pub fn is_byte_integer(self) -> bool {
        matches!(self, Self::U8 | Self::I8)
    }

    /// The name that ONNX uses, as in `tensor(float)`.
    pub fn onnx_name(self) -> &'static str {
        match self {
            Self::Bool => "bool",
            Self::U8 => "uint8",
            Self::I8 => "int8",
            Self::U16 => "uint16",
            Self::I16 => "int16",
            Self::U32 => "uint32",
            Self::I32 => "int32",
            Self::I64 => "int64",
            Self::F16 => "float16",
            Self::BF16 => "bfloat16",
            Self::F32 => "float",
            Self::F64 => "double",
        }
    }
}
