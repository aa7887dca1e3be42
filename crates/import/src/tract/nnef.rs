//! Reads NNEF archives and folders.

use super::TypedModel;
use crate::{Imported, folder::Folder};
use anyhow::{Context, Result, ensure};
use flate2::read::GzDecoder;
use qfuse_fallback::contained;
use qfuse_ir::Engine;
use std::io::{BufRead, BufReader};
use std::{fs::File, path::Path};
use tract_onnx::prelude::{Framework, WithOnnx};
use walkdir::WalkDir;

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

pub(crate) fn is_nnef(path: &Path) -> bool {
    let is_archive = [".nnef", ".tar", ".tgz", ".tar.gz"].iter().any(|end| path.to_string_lossy().ends_with(end));
    is_archive || path.join("graph.nnef").is_file()
}

fn source_hash(path: &Path) -> Result<String> {
    let mut hasher = blake3::Hasher::new();
    for entry in WalkDir::new(path).sort_by_file_name() {
        let file = entry?.into_path();
        if file != path {
            Folder::of(&path.join("graph.nnef"))?.admit(&file).with_context(|| file.display().to_string())?;
        }
        if !file.is_dir() {
            // Opening a pipe would wait for ever.
            ensure!(file.is_file(), "{} is not a file", file.display());
            hasher.update_reader(File::open(file)?)?;
        }
    }
    Ok(hasher.finalize().to_string())
}

fn read(path: &Path) -> Result<TypedModel> {
    let nnef = tract_nnef::nnef().with_onnx();
    if path.is_dir() {
        return nnef.model_for_path(path);
    }
    let mut file = BufReader::new(File::open(path)?);
    if file.fill_buf()?.starts_with(&GZIP_MAGIC) {
        nnef.model_for_read(&mut GzDecoder::new(file))
    } else {
        nnef.model_for_read(&mut file)
    }
}

pub(crate) fn import_nnef(path: &Path, engine: &dyn Engine) -> Result<Imported> {
    let source_hash = source_hash(path)?;
    let model = contained(|| read(path)).context("tract cannot read it as NNEF")?;
    Ok(Imported { graph: super::import(&model, engine)?, source_hash })
}
