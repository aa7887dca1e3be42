//! Decodes ONNX tensors, inline or in external files.

use anyhow::{Context, Result, bail, ensure};
use memmap2::Mmap;
use qfuse_ir::{DType, Element, Tensor, with_element};
use std::path::{Component, Path, PathBuf};
use std::{collections::BTreeMap, fs::File, sync::Arc};
use tract_onnx::pb::TensorProto;
use tract_onnx::pb::tensor_proto::{DataLocation, DataType};

const HASHED_AT_ONCE: usize = 1 << 24;

pub(crate) fn dtype(code: i64) -> Result<DType> {
    // tract's list of types ends before this one.
    const FLOAT8E8M0: i64 = 24;
    if code == FLOAT8E8M0 {
        return Ok(DType::E8M0);
    }
    let known = i32::try_from(code).ok().and_then(|code| DataType::try_from(code).ok());
    Ok(match known.with_context(|| format!("element type {code} is not supported"))? {
        DataType::Bool => DType::Bool,
        DataType::Uint8 => DType::U8,
        DataType::Int8 => DType::I8,
        DataType::Uint16 => DType::U16,
        DataType::Int16 => DType::I16,
        DataType::Uint32 => DType::U32,
        DataType::Int32 => DType::I32,
        DataType::Int64 => DType::I64,
        DataType::Uint64 => DType::U64,
        DataType::Uint4 => DType::U4,
        DataType::Int4 => DType::I4,
        DataType::Float8e4m3fn => DType::E4M3,
        DataType::Float8e4m3fnuz => DType::E4M3Fnuz,
        DataType::Float8e5m2 => DType::E5M2,
        DataType::Float8e5m2fnuz => DType::E5M2Fnuz,
        DataType::Float16 => DType::F16,
        DataType::Bfloat16 => DType::BF16,
        DataType::Float => DType::F32,
        DataType::Double => DType::F64,
        other => bail!("element type {} is not supported", other.as_str_name().to_lowercase()),
    })
}

pub(crate) struct Reader {
    folder: PathBuf,
    model: Arc<Mmap>,
    external: BTreeMap<String, Arc<Mmap>>,
}

fn map(path: &Path) -> Result<Arc<Mmap>> {
    // Opening a pipe would wait for ever.
    ensure!(path.metadata()?.is_file(), "it is not a file");
    Tensor::map_file(&File::open(path)?)
}

fn narrowed<T: Element>(values: impl IntoIterator<Item = i64>) -> Tensor {
    Tensor::vector(values.into_iter().map(T::from_i64).collect())
}

impl Reader {
    pub fn new(model: &Path) -> Result<Self> {
        Ok(Self { folder: model.parent().unwrap_or(model).into(), model: map(model)?, external: BTreeMap::new() })
    }

    pub fn model_file(&self) -> &[u8] {
        &self.model
    }

    pub fn source_hash(&self) -> String {
        let mut hasher = blake3::Hasher::new();
        for file in std::iter::once(&self.model).chain(self.external.values()) {
            // A piece at a time, so that hashing does not leave a large model in memory.
            for start in (0..file.len()).step_by(HASHED_AT_ONCE) {
                let range = start..file.len().min(start + HASHED_AT_ONCE);
                hasher.update(&file[range.clone()]);
                Tensor::mapped(DType::U8, &[range.len()], file, range).iter().for_each(Tensor::release_pages);
            }
        }
        hasher.finalize().to_string()
    }

    pub fn read(&mut self, proto: TensorProto) -> Result<Tensor> {
        let name = proto.name.clone();
        self.decode(proto).with_context(|| format!("tensor '{name}'"))
    }

    fn decode(&mut self, proto: TensorProto) -> Result<Tensor> {
        let dtype = dtype(proto.data_type.into())?;
        let shape = proto.dims.iter().map(|&size| size.try_into()).collect::<Result<Vec<usize>, _>>();
        let shape = shape.ok().context("a size is negative")?;
        Tensor::from_stored(dtype, &shape, |dtype, shape| self.elements(proto, dtype, shape))
    }

    fn elements(&mut self, proto: TensorProto, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        if proto.data_location == Some(DataLocation::External.into()) {
            return self.external(&proto, dtype, shape);
        }
        if !proto.raw_data.is_empty() {
            return Tensor::from_bytes(dtype, shape, proto.raw_data);
        }
        let words = proto.int32_data.into_iter().map(i64::from);
        match dtype {
            DType::F32 => Tensor::vector(proto.float_data),
            DType::F64 => Tensor::vector(proto.double_data),
            DType::I64 => Tensor::vector(proto.int64_data),
            DType::U32 => narrowed::<u32>(proto.uint64_data.into_iter().map(|value| value as i64)),
            DType::U64 => Tensor::vector(proto.uint64_data),
            // Narrow floats are listed as their bits.
            _ if dtype.is_float() => {
                let bytes = words.flat_map(|bits| bits.to_le_bytes().into_iter().take(dtype.size()));
                return Tensor::from_bytes(dtype, shape, bytes.collect());
            }
            _ => with_element!(dtype, |T| narrowed::<T>(words)),
        }
        .reshaped(shape)
    }

    fn external(&mut self, proto: &TensorProto, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        let field = |key: &str| proto.external_data.iter().find(|entry| entry.key == key).map(|entry| &entry.value);
        let number =
            |key: &str| field(key).map(|text| text.parse::<usize>().with_context(|| format!("its {key} is '{text}'")));
        let location = field("location").context("its external data has no location")?;
        let path = self.folder.join(location);
        let mut open = || -> Result<Tensor> {
            let inside =
                Path::new(location).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
            ensure!(inside, "it lies outside the model's folder");
            if !self.external.contains_key(location) {
                self.external.insert(location.clone(), map(&path)?);
            }
            let size = shape.iter().fold(dtype.size(), |size, &dim| size.saturating_mul(dim));
            let (start, length) = (number("offset").unwrap_or(Ok(0))?, number("length").unwrap_or(Ok(size))?);
            Tensor::mapped(dtype, shape, &self.external[location], start..start.saturating_add(length))
        };
        open().with_context(|| format!("external data {}", path.display()))
    }
}
