//! Standard output and the exit status.

use anyhow::{Context, Result};
use clap::ValueEnum;
use std::io::{self, ErrorKind, Write};
use std::{fmt::Display, process::ExitCode};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    Text,
    Json,
}

impl Format {
    pub fn print(self, results: &(impl Display + serde::Serialize)) -> Result<()> {
        match self {
            Self::Text => print(results),
            Self::Json => print(serde_json::to_string_pretty(results)?),
        }
    }
}

/// Whether anyone is still reading. A reader that stops early, as `head` does, is no error.
pub(crate) fn send(text: impl Display) -> Result<bool> {
    let mut out = io::stdout().lock();
    match writeln!(out, "{text}").and_then(|()| out.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(false),
        outcome => outcome.map(|()| true).context("cannot write to standard output"),
    }
}

/// Names come from files, and must not steer a terminal. Their control characters are written as JSON has them.
pub fn print(text: impl Display) -> Result<()> {
    let mut shown = String::new();
    for letter in text.to_string().chars() {
        match letter {
            _ if !letter.is_control() || matches!(letter, '\n' | '\t') => shown.push(letter),
            _ => shown += &format!("\\u{:04x}", u32::from(letter)),
        }
    }
    send(shown).map(drop)
}

/// One line on standard error, which may well be closed.
pub(crate) fn log(text: impl Display) {
    _ = writeln!(io::stderr(), "{}", text.to_string().replace(char::is_control, "\u{fffd}"));
}

/// Exit status 1, with the reason on standard error, for a refusal.
pub fn exit(outcome: Result<()>) -> ExitCode {
    outcome.inspect_err(|error| log(format_args!("error: {error:#}"))).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
