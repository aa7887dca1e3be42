//! What kind of thing an error is about, for callers that must act on it and not only show it.

use std::{error::Error, fmt, io};

#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cause {
    /// The operating system would not read or write a file.
    Io(io::ErrorKind),
    /// The file is not a model that this qfuse reads.
    Model,
    /// The model has these operators, which qfuse lacks.
    Unsupported(Vec<String>),
    /// The options contradict each other, or do not suit the model.
    Options,
    /// The input of this name is missing, is unknown to the model, or has the wrong type or shape.
    Input(String),
    Interrupted,
    Other,
}

/// Reads as the error inside it.
#[derive(Debug)]
struct Tagged(Cause, anyhow::Error);

impl fmt::Display for Tagged {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.1)
    }
}

impl Error for Tagged {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        self.1.source()
    }
}

impl Cause {
    pub fn of(error: &anyhow::Error) -> Self {
        let tag = error.chain().find_map(|link| Some(link.downcast_ref::<Tagged>()?.0.clone()));
        // Parsers also report damaged contents as `io::Error`, but with no code from the system.
        let from_system = error.root_cause().downcast_ref::<io::Error>().filter(|io| io.raw_os_error().is_some());
        tag.or(from_system.map(|io| Self::Io(io.kind()))).unwrap_or(Self::Other)
    }

    /// Gives an error this cause, unless it has one already.
    pub fn tag(self, error: anyhow::Error) -> anyhow::Error {
        if Self::of(&error) == Self::Other { Tagged(self, error).into() } else { error }
    }
}
