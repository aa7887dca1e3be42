use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressFinish, ProgressIterator};
use itertools::Itertools;
use qfuse_feeds::{Inputs, conform};
use qfuse_ir::{Feed, Graph, Text};
use qfuse_quantize::{Batch, Batches};
use std::path::{Path, PathBuf};
use std::{fmt, sync::Arc};

type Feeds = Box<dyn Iterator<Item = Result<Feed>>>;

/// Real inputs, which are read one batch at a time.
#[derive(Clone)]
pub enum Calibration {
    /// A folder with one `.npz` a batch, or any other [`Inputs::Path`], such as a file of texts.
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
    pub(crate) fn batches(&self, graph: &Graph, text: Option<&Text>) -> Result<Batches<'static>> {
        let (bar, batches): (_, Batches) = match self {
            Self::Folder(path) => {
                path.metadata().with_context(|| format!("cannot read {}", path.display()))?;
                let batches = Inputs::from(path).batches(graph, text)?;
                (ProgressBar::new(batches.len() as u64), Box::new(batches.map_ok(|(name, feed)| Batch { name, feed })))
            }
            Self::Feeds(feeds) => {
                let ports = graph.inputs().map(|(_, port)| port.clone()).collect_vec();
                let named = move |(index, feed): (usize, Result<Feed>)| {
                    Ok(Batch { feed: conform(&ports, feed?)?, name: format!("batch {index}") })
                };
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
