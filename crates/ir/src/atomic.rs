use anyhow::{Context, Result, ensure};
use std::fs::File;
use std::path::{Path, PathBuf};

/// Fills a file beside `path` and renames it into place, so that a failure leaves the old file whole.
pub fn write_atomically(path: &Path, executable: bool, fill: impl FnOnce(&mut File) -> Result<()>) -> Result<()> {
    let write = || -> Result<()> {
        let mut builder = tempfile::Builder::new();
        // A process that is killed leaves it behind, so it is not hidden.
        builder.prefix("qfuse-").suffix(".partial");
        #[cfg(unix)]
        builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(if executable { 0o777 } else { 0o666 }));
        let mut file = builder.tempfile_in(path.parent().unwrap_or(Path::new("")))?;
        fill(file.as_file_mut())?;
        file.as_file().sync_all()?;
        file.persist(path).map_err(|failure| failure.error)?;
        Ok(())
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// Fails if writing `target` would replace one of the files that the job reads. Of a folder, those are its arrays,
/// or the parts of an NNEF model.
pub fn refuse_overwriting(target: &Path, sources: &[&Path]) -> Result<()> {
    let Ok(existing) = target.canonicalize() else { return Ok(()) };
    let is_read = |source: PathBuf| match existing.extension().and_then(|extension| extension.to_str()) {
        _ if source == existing => true,
        Some("npz" | "pb") => existing.parent() == Some(&source),
        Some("nnef" | "dat" | "quant") => existing.starts_with(&source),
        _ => false,
    };
    let is_source = sources.iter().any(|source| source.canonicalize().is_ok_and(is_read));
    ensure!(!is_source, "{} is also an input; choose another output", target.display());
    ensure!(existing.is_file(), "{} is there already and is not a plain file", target.display());
    Ok(())
}
