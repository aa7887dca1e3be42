//! Decodes ONNX tensors, inline or in external files.

use crate::folder::Folder;
use anyhow::{Context, Result, ensure};
use memmap2::Mmap;
pub(crate) use qfuse_ir::proto::dtype;
use qfuse_ir::{DType, Tensor, byte_count, mistaken, proto};
use std::path::{Component, Path, PathBuf};
use std::{collections::BTreeMap, fs::File, sync::Arc};
use tract_onnx::pb::{StringStringEntryProto, TensorProto, tensor_proto::DataLocation};

pub(crate) struct Reader {
    path: PathBuf,
    model: Arc<Mmap>,
    external: BTreeMap<String, Arc<Mmap>>,
}

fn map(path: &Path) -> Result<Arc<Mmap>> {
    // Opening a pipe would wait for ever.
    ensure!(path.metadata()?.is_file(), "it is not a file");
    let file = Tensor::map_file(&File::open(path)?)?;
    mistaken::refuse_lfs_pointer(&file)?;
    Ok(file)
}

impl Reader {
    pub fn new(model: &Path) -> Result<Self> {
        Ok(Self { path: model.into(), model: map(model)?, external: BTreeMap::new() })
    }

    pub fn model_file(&self) -> &[u8] {
        &self.model
    }

    pub fn source_hash(&self) -> Result<String> {
        let mut hasher = blake3::Hasher::new();
        for file in std::iter::once(&self.model).chain(self.external.values()) {
            Tensor::stream(file, 0..file.len(), |piece| _ = hasher.update(piece))?;
        }
        Ok(hasher.finalize().to_string())
    }

    pub fn read(&mut self, stored: TensorProto) -> Result<Tensor> {
        let proto = proto::TensorProto {
            dims: stored.dims,
            data_type: stored.data_type,
            float_data: stored.float_data,
            int32_data: stored.int32_data,
            int64_data: stored.int64_data,
            name: String::new(),
            raw_data: stored.raw_data,
            double_data: stored.double_data,
            uint64_data: stored.uint64_data,
        };
        let tensor = if stored.data_location == Some(DataLocation::External.into()) {
            proto.with_elements(|_, dtype, shape| self.external(&stored.external_data, dtype, shape))
        } else {
            proto.into_tensor()
        };
        tensor.with_context(|| format!("tensor '{}'", stored.name))
    }

    fn external(&mut self, entries: &[StringStringEntryProto], dtype: DType, shape: &[usize]) -> Result<Tensor> {
        let field = |key: &str| entries.iter().find(|entry| entry.key == key).map(|entry| &entry.value);
        let number =
            |key: &str| field(key).map(|text| text.parse::<usize>().with_context(|| format!("its {key} is '{text}'")));
        let location = field("location").context("its external data has no location")?;
        let path = self.path.with_file_name(location);
        let mut open = || -> Result<Tensor> {
            let inside =
                Path::new(location).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
            ensure!(inside, "it lies outside the model's folder");
            if !self.external.contains_key(location) {
                self.external.insert(location.clone(), map(&Folder::of(&self.path)?.admit(&path)?)?);
            }
            let size = byte_count(dtype, shape)?;
            let (start, length) = (number("offset").unwrap_or(Ok(0))?, number("length").unwrap_or(Ok(size))?);
            Tensor::mapped(dtype, shape, &self.external[location], start..start.saturating_add(length))
        };
        open().with_context(|| format!("external data {}", path.display()))
    }
}
