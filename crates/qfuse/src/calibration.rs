use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressIterator};
use qfuse_ir::{Feed, npz};
use qfuse_quantize::{Batch, Batches};
use std::path::{Path, PathBuf};
use std::{fmt, sync::Arc};

type Feeds = Box<dyn Iterator<Item = Result<Feed>>>;

/// Real inputs, which are read one batch at a time.
#[derive(Clone)]
pub enum Calibration {
    /// One `.npz` a batch.
    Folder(PathBuf),
    /// Called for each pass over the batches. Quantizing takes one, and measuring FP8 attention scales another.
    Feeds(Arc<dyn Fn() -> Result<Feeds> + Send + Sync>),
}

impl Calibration {
    pub fn from_feeds<I>(feeds: I) -> Self
    where
        I: IntoIterator<Item = Feed, IntoIter: 'static> + Clone + Send + Sync + 'static,
    {
        Self::Feeds(Arc::new(move || Ok(Box::new(feeds.clone().into_iter().map(Ok)))))
    }

    /// Shows a progress bar where standard error is a terminal.
    pub(crate) fn batches(&self) -> Result<Batches<'static>> {
        let (bar, batches): (_, Batches) = match self {
            Self::Folder(folder) => {
                let (files, read) = (npz::files_in(folder)?, |path: PathBuf| {
                    Ok(Batch { feed: npz::read(&path)?, name: path.display().to_string() })
                });
                (ProgressBar::new(files.len() as u64), Box::new(files.into_iter().map(read)))
            }
            Self::Feeds(feeds) => {
                let named =
                    |(index, feed): (usize, Result<Feed>)| Ok(Batch { feed: feed?, name: format!("batch {index}") });
                (ProgressBar::new_spinner(), Box::new(feeds()?.enumerate().map(named)))
            }
        };
        Ok(Box::new(batches.progress_with(bar.with_message("calibrating").with_finish(ProgressFinish::AndClear))))
    }
}

impl From<PathBuf> for Calibration {
    fn from(folder: PathBuf) -> Self {
        Self::Folder(folder)
    }
}

impl From<&Path> for Calibration {
    fn from(folder: &Path) -> Self {
        Self::Folder(folder.into())
    }
}

impl fmt::Debug for Calibration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Self::Folder(folder) = self { folder.fmt(f) } else { f.write_str("feeds") }
    }
}
