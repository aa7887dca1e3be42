//! ONNX's `TensorProto`, which holds both a model's weights and its test data.

use crate::{DType, Element, Tensor, with_element};
use anyhow::{Context, Result, ensure};

/// The fields that say what a tensor holds.
#[derive(prost::Message)]
pub struct TensorProto {
    #[prost(int64, repeated, tag = "1")]
    pub dims: Vec<i64>,
    #[prost(int32, tag = "2")]
    pub data_type: i32,
    #[prost(float, repeated, tag = "4")]
    pub float_data: Vec<f32>,
    #[prost(int32, repeated, tag = "5")]
    pub int32_data: Vec<i32>,
    #[prost(int64, repeated, tag = "7")]
    pub int64_data: Vec<i64>,
    #[prost(string, tag = "8")]
    pub name: String,
    #[prost(bytes = "vec", tag = "9")]
    pub raw_data: Vec<u8>,
    #[prost(double, repeated, tag = "10")]
    pub double_data: Vec<f64>,
    #[prost(uint64, repeated, tag = "11")]
    pub uint64_data: Vec<u64>,
}

/// The element type that ONNX gives this number.
pub fn dtype(code: i64) -> Result<DType> {
    let known = match code {
        1 => Ok(DType::F32),
        2 => Ok(DType::U8),
        3 => Ok(DType::I8),
        4 => Ok(DType::U16),
        5 => Ok(DType::I16),
        6 => Ok(DType::I32),
        7 => Ok(DType::I64),
        8 => Err("string".into()),
        9 => Ok(DType::Bool),
        10 => Ok(DType::F16),
        11 => Ok(DType::F64),
        12 => Ok(DType::U32),
        13 => Ok(DType::U64),
        14 => Err("complex64".into()),
        15 => Err("complex128".into()),
        16 => Ok(DType::BF16),
        17 => Ok(DType::E4M3),
        18 => Ok(DType::E4M3Fnuz),
        19 => Ok(DType::E5M2),
        20 => Ok(DType::E5M2Fnuz),
        21 => Ok(DType::U4),
        22 => Ok(DType::I4),
        23 => Err("float4e2m1".into()),
        24 => Ok(DType::E8M0),
        _ => Err(code.to_string()),
    };
    known.map_err(|name| anyhow::anyhow!("element type {name} is not supported"))
}

fn narrowed<T: Element>(values: impl IntoIterator<Item = i64>) -> Tensor {
    Tensor::vector(values.into_iter().map(T::from_i64).collect())
}

impl TensorProto {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let proto: Self = prost::Message::decode(bytes)?;
        ensure!(proto.data_type != 0, "it has no element type");
        Ok(proto)
    }

    pub fn into_tensor(self) -> Result<Tensor> {
        self.with_elements(Self::elements)
    }

    /// For elements that lie elsewhere. `read` is given the type and shape in which they are stored.
    pub fn with_elements(self, read: impl FnOnce(Self, DType, &[usize]) -> Result<Tensor>) -> Result<Tensor> {
        let shape = self.dims.iter().map(|&size| size.try_into()).collect::<Result<Vec<usize>, _>>();
        let (dtype, shape) = (dtype(self.data_type.into())?, shape.ok().context("a size is negative")?);
        Tensor::from_stored(dtype, &shape, |dtype, shape| read(self, dtype, shape))
    }

    fn elements(self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        if !self.raw_data.is_empty() {
            return Tensor::from_bytes(dtype, shape, self.raw_data);
        }
        let words = self.int32_data.into_iter().map(i64::from);
        match dtype {
            DType::F32 => Tensor::vector(self.float_data),
            DType::F64 => Tensor::vector(self.double_data),
            DType::I64 => Tensor::vector(self.int64_data),
            DType::U32 => narrowed::<u32>(self.uint64_data.into_iter().map(|value| value as i64)),
            DType::U64 => Tensor::vector(self.uint64_data),
            // Narrow floats are listed as their bits.
            _ if dtype.is_float() => {
                let bytes = words.flat_map(|bits| bits.to_le_bytes().into_iter().take(dtype.size()));
                return Tensor::from_bytes(dtype, shape, bytes.collect());
            }
            _ => with_element!(dtype, |T| narrowed::<T>(words)),
        }
        .reshaped(shape)
    }
}
