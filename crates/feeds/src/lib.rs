//! A model's inputs as people have them: arrays in files, JSON and text, or else made up. Also what a text model's
//! outputs say.

mod answer;
mod convert;
pub mod examples;
mod files;
pub mod json;
mod settings;
pub mod texts;
mod tokenizer;

pub use answer::{Answer, Meaning};
pub use convert::{conform, conformed, convert};
pub use files::{Batches, Inputs, has_extension};
pub use settings::TextOptions;
pub use texts::Sample;
pub use tokenizer::{Encoded, Tokenizer};
