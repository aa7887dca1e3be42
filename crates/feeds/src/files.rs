//! Turns the paths that a user names into batches.

use crate::texts::{self, is_text_file};
use crate::{Tokenizer, conform, examples, json};
use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use qfuse_ir::{Feed, Graph, Port, Text, mistaken, npz, proto::TensorProto};
use std::path::{Path, PathBuf};

/// Where the inputs of a model come from.
#[derive(Clone, Debug)]
pub enum Inputs {
    /// An `.npz`, `.json`, `.npy` or `.pb` file, a folder of `.npz` files or of ONNX test data, or, for a model with a
    /// tokenizer, a `.txt` or `.jsonl` file.
    Path(PathBuf),
    /// Files that together hold one batch. Each may be written `NAME=FILE`.
    Parts(Vec<PathBuf>),
    Feeds(Vec<Feed>),
    /// Made up, with these sizes for named axes.
    Generated(Vec<(String, usize)>),
}

/// Each is read when its turn comes, and has a name for messages.
pub type Batches = Box<dyn ExactSizeIterator<Item = Result<(String, Feed)>>>;

impl<P: AsRef<Path> + ?Sized> From<&P> for Inputs {
    fn from(path: &P) -> Self {
        Self::Path(path.as_ref().into())
    }
}

impl From<Vec<PathBuf>> for Inputs {
    fn from(paths: Vec<PathBuf>) -> Self {
        <[PathBuf; 1]>::try_from(paths).map_or_else(Self::Parts, |[path]| Self::Path(path))
    }
}

impl Inputs {
    pub fn batches(&self, graph: &Graph, text: Option<&Text>) -> Result<Batches> {
        let ports = graph.inputs().map(|(_, port)| port.clone()).collect_vec();
        let groups = match self {
            Self::Path(file) if is_text_file(file) => return text_batches(file, graph, text),
            Self::Path(folder) if folder.is_dir() => return Ok(read_each(groups_in(folder)?, ports)),
            Self::Path(file) => vec![file.clone()],
            Self::Parts(files) => files.clone(),
            Self::Generated(dims) => {
                return Ok(Box::new([Ok(("made-up inputs".into(), examples::generate(graph, dims)?))].into_iter()));
            }
            Self::Feeds(feeds) => {
                ensure!(!feeds.is_empty(), "there are no inputs");
                let named = move |(index, feed)| Ok((format!("batch {index}"), conform(&ports, feed)?));
                return Ok(Box::new(feeds.clone().into_iter().enumerate().map(named)));
            }
        };
        Ok(read_each(vec![groups], ports))
    }

    /// The files and folders that are named.
    pub fn paths(&self) -> Vec<&Path> {
        match self {
            Self::Path(path) => vec![split(path).1],
            Self::Parts(paths) => paths.iter().map(|path| split(path).1).collect(),
            Self::Feeds(_) | Self::Generated(_) => vec![],
        }
    }
}

pub fn has_extension(path: &Path, wanted: &str) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case(wanted))
}

/// UTF-8, or UTF-16 that starts with its mark.
pub(crate) fn read_to_string(path: &Path) -> Result<String> {
    let bytes = std::fs::read(path)?;
    qfuse_ir::mistaken::refuse_lfs_pointer(&bytes)?;
    let (text, _, is_damaged) = encoding_rs::UTF_8.decode(&bytes);
    let is_bad = |line: &str| line.contains('\0') || is_damaged && line.contains(char::REPLACEMENT_CHARACTER);
    if let Some(index) = text.lines().position(is_bad) {
        bail!("line {} is not UTF-8 text; save the file as UTF-8", index + 1);
    }
    Ok(text.into_owned())
}

fn text_batches(file: &Path, graph: &Graph, text: Option<&Text>) -> Result<Batches> {
    let (tokenizer, file_name) = (Tokenizer::of(graph, text)?, file.display().to_string());
    let groups = texts::read(file)?.chunks(tokenizer.batch_size()).map(<[_]>::to_vec).collect_vec();
    Ok(Box::new(groups.into_iter().map(move |group| {
        let (lines, samples): (Vec<_>, Vec<_>) = group.into_iter().unzip();
        let name = format!("{file_name}, lines {} to {}", lines[0], lines[lines.len() - 1]);
        Ok((name.clone(), tokenizer.encode(&samples).context(name)?.feed))
    })))
}

/// The number in a name such as `input_2.pb`, by which ONNX test data says which input it is.
fn test_data_index(file: &Path) -> Option<usize> {
    file.file_name()?.to_str()?.strip_prefix("input_")?.strip_suffix(".pb")?.parse().ok()
}

/// The files of each batch in a folder.
fn groups_in(folder: &Path) -> Result<Vec<Vec<PathBuf>>> {
    let numbered = |folder: &Path, name: fn(usize) -> String| {
        (0..).map(|index| folder.join(name(index))).take_while(|path| path.exists()).collect_vec()
    };
    let sets = numbered(folder, |index| format!("test_data_set_{index}"));
    let sets = sets.iter().map(PathBuf::as_path).chain([folder]);
    let groups = sets.map(|set| numbered(set, |index| format!("input_{index}.pb"))).filter(|files| !files.is_empty());
    match groups.collect_vec() {
        groups if groups.is_empty() => Ok(npz::files_in(folder)?.into_iter().map(|file| vec![file]).collect()),
        groups => Ok(groups),
    }
}

fn read_each(groups: Vec<Vec<PathBuf>>, ports: Vec<Port>) -> Batches {
    Box::new(groups.into_iter().map(move |files| {
        let name = files.iter().map(|file| file.display()).join(", ");
        let feed: Feed = files.iter().map(|file| read(file, &ports)).flatten_ok().try_collect()?;
        if let Some(twice) = feed.iter().map(|(input, _)| input).duplicates().next() {
            bail!("input '{twice}' is given twice in {name}");
        }
        Ok((name.clone(), conform(&ports, feed).with_context(|| format!("cannot use {name}"))?))
    }))
}

/// Takes `NAME=FILE` apart, unless it is itself a file's name.
fn split(argument: &Path) -> (Option<&str>, &Path) {
    let parts = argument.to_str().and_then(|text| text.split_once('=')).filter(|_| !argument.exists());
    parts.map_or((None, argument), |(name, file)| (Some(name), Path::new(file)))
}

fn read(argument: &Path, ports: &[Port]) -> Result<Feed> {
    let (given, file) = split(argument);
    let cannot_read = || format!("cannot read {}", file.display());
    if has_extension(file, "npy") || has_extension(file, "pb") {
        return read_one(given, file, ports).with_context(cannot_read);
    }
    ensure!(given.is_none(), "there is no file {}, and NAME=FILE takes an .npy or a .pb file", argument.display());
    ensure!(!is_text_file(file), "{} holds text, which cannot be joined with other inputs", file.display());
    if has_extension(file, "json") {
        return read_to_string(file).and_then(|text| json::feed(&text, ports)).with_context(cannot_read);
    }
    npz::read(file)
}

/// A file with a single array.
fn read_one(given: Option<&str>, file: &Path, ports: &[Port]) -> Result<Feed> {
    let bytes = std::fs::read(file)?;
    mistaken::refuse_lfs_pointer(&bytes)?;
    let (own, tensor) = if has_extension(file, "pb") {
        let proto = TensorProto::parse(&bytes).context("it is not an ONNX tensor")?;
        (Some(proto.name.clone()).filter(|name| !name.is_empty()), proto.into_tensor()?)
    } else {
        (None, npz::parse_npy(&bytes)?)
    };
    let by_place = test_data_index(file).or((ports.len() == 1).then_some(0)).and_then(|index| ports.get(index));
    let name = given.map(String::from).or(own).or(by_place.map(|port| port.name.clone()));
    let names = ports.iter().map(|port| &port.name).join("', '");
    Ok(vec![(name.with_context(|| format!("say which of '{names}' it is, as NAME={}", file.display()))?, tensor)])
}
