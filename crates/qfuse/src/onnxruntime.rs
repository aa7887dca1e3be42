//! ONNX Runtime as a contender. It runs in a Python process of its own, so it is the very one that the user has.

use crate::{Feed, npz};
use anyhow::{Context, Result, bail};
use itertools::Itertools;
use qfuse_measure::timing::{Contender, TURN};
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::{fs, num::NonZero, path::Path, time::Duration};
use tempfile::TempDir;

pub(crate) struct OnnxRuntime {
    name: String,
    process: Child,
    replies: BufReader<ChildStdout>,
    folder: TempDir,
}

impl OnnxRuntime {
    pub fn start(python: &Path, model: &Path, feeds: &[Feed], threads: NonZero<usize>) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        // As a file, so that Python imports nothing from the current folder.
        let program = folder.path().join("baseline.py");
        fs::write(&program, include_str!("baseline.py"))?;
        for (batch, feed) in feeds.iter().enumerate() {
            npz::write(&folder.path().join(format!("{batch}.npz")), feed)?;
        }
        let mut process = Command::new(python)
            .args([&program, model])
            .args([feeds.len(), threads.get()].map(|number| number.to_string()))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .with_context(|| format!("cannot start {}", python.display()))?;
        let replies = BufReader::new(process.stdout.take().expect("it is piped"));
        let mut runtime = Self { name: String::new(), process, replies, folder };
        runtime.name = format!("onnxruntime {}", runtime.reply().with_context(|| format!("in {}", python.display()))?);
        Ok(runtime)
    }

    fn ask(&mut self, request: &str) -> Result<String> {
        writeln!(self.process.stdin.as_mut().expect("it is piped"), "{request}")?;
        self.reply()
    }

    fn reply(&mut self) -> Result<String> {
        let mut line = String::new();
        self.replies.read_line(&mut line)?;
        match line.trim_end().split_once(' ') {
            Some(("ok", reply)) => Ok(reply.into()),
            Some((_, error)) => bail!("ONNX Runtime failed: {error}"),
            None => bail!("ONNX Runtime stopped without an answer"),
        }
    }
}

impl Contender for OnnxRuntime {
    fn name(&self) -> &str {
        &self.name
    }

    fn turn(&mut self) -> Result<Vec<Duration>> {
        let reply = self.ask(&format!("turn {}", TURN.as_nanos()))?;
        Ok(reply.split(' ').map(str::parse).map_ok(Duration::from_nanos).try_collect()?)
    }

    fn outputs(&mut self, batch: usize) -> Result<Feed> {
        let file = self.ask(&format!("outputs {batch}"))?;
        npz::read(&self.folder.path().join(file))
    }
}

impl Drop for OnnxRuntime {
    fn drop(&mut self) {
        // Waiting closes its standard input, which ends it.
        _ = self.process.wait();
    }
}
