//! Keeps a model from reading the user's other files, by a path or by a link that came with it.

use anyhow::{Result, ensure};
use std::path::{Path, PathBuf, absolute};

/// The places where the files of one model may really lie.
pub(crate) struct Folder(Vec<PathBuf>);

impl Folder {
    /// That of a model's main file.
    pub fn of(model: &Path) -> Result<Self> {
        let parent = |file: PathBuf| file.parent().unwrap_or(&file).to_owned();
        let own = parent(absolute(model)?).canonicalize()?;
        // A Hugging Face cache links `CACHE/REPOSITORY/snapshots/..` to `blobs` in the repository or in the cache.
        let snapshots = own.ancestors().filter(|folder| folder.ends_with("snapshots"));
        let blobs = snapshots.flat_map(|snapshots| snapshots.ancestors().skip(1).take(2)).map(|at| at.join("blobs"));
        Ok(Self(blobs.chain([own.clone(), parent(model.canonicalize()?)]).collect()))
    }

    /// Where a file really is.
    pub fn admit(&self, file: &Path) -> Result<PathBuf> {
        let real = file.canonicalize()?;
        let is_inside = self.0.iter().any(|folder| real.starts_with(folder));
        ensure!(is_inside, "it is a link to {}, outside the model's folder; copy the file there", real.display());
        Ok(real)
    }
}
