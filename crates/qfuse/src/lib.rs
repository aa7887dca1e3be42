//! An ONNX graph compiler: import, fuse, quantize and run.
//!
//! ```
//! use qfuse::{Options, Quantize, Tensor};
//!
//! # std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../.."))?;
//! let options = Options { quantize: Some(Quantize::Int8), ..Options::default() };
//! let session = qfuse::open("models/encoder.onnx", &options)?;
//! let outputs = session.run(&[
//!     ("input_ids".into(), Tensor::new(&[1, 4], vec![7i64, 21, 3, 9])),
//!     ("attention_mask".into(), Tensor::new(&[1, 4], vec![1i64; 4])),
//! ])?;
//! assert_eq!(outputs[0].1.shape(), [1, 4, 64]);
//! # anyhow::Ok(())
//! ```
//!
//! | To | Call |
//! |---|---|
//! | Write a `.qf` | [`compile`] |
//! | Run a model | [`open`], then [`Session::run`] |
//! | Run it on text | [`load`], then [`Options::session`] and [`Tokenizer::answer`] |
//! | Write a program | [`load`], then [`save_executable`] |
//! | Read inputs from files | [`Inputs::batches`] |
//! | Look inside | [`report::explain`], [`bench::bench`], [`verify::verify`], [`diff::diff`] |
//!
//! An [`Error`] prints its whole story with `{:#}`, and has a [`Cause`] to match on:
//!
//! ```
//! use qfuse::{Cause, Options};
//! use std::io::ErrorKind;
//!
//! # std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../.."))?;
//! let missing = qfuse::load("missing.onnx", &Options::default()).unwrap_err();
//! assert_eq!(Cause::of(&missing), Cause::Io(ErrorKind::NotFound));
//!
//! let error = qfuse::open("models/encoder.onnx", &Options::default())?.run(&[]).unwrap_err();
//! match Cause::of(&error) {
//!     Cause::Input(name) => assert_eq!(name, "input_ids"),
//!     _ => return Err(error),
//! }
//! # qfuse::Result::Ok(())
//! ```

pub mod bench;
mod calibration;
mod compile;
pub mod diff;
mod executable;
mod interrupt;
mod onnxruntime;
mod options;
pub mod report;
mod tract;
pub mod verify;

pub use anyhow::{Error, Result};
pub use calibration::Calibration;
pub use compile::{compile, compile_graph, from_tract, load, open, source_hash};
pub use executable::save_executable;
pub use options::{Attention, Options, Quantize};
pub use qfuse_cuda::Target;
pub use qfuse_feeds::{Answer, Inputs, Meaning, Sample, TextOptions, Tokenizer, conform, conformed, convert, examples};
pub use qfuse_fuse::{Fusion, rule_names};
pub use qfuse_import::{catalog as operator_catalog, operators};
pub use qfuse_ir::{
    Accuracy, Cause, DType, Dim, Element, Feed, Flag, Model, Padding, Pooling, Port, Tensor, TensorView, Text, Type,
    bf16, f16, npz, qf,
};
pub use qfuse_ir::{refuse_overwriting, with_element, with_numpy_element, write_atomically};
pub use qfuse_measure::Machine;
pub use qfuse_runtime::{Cpu, Decoder, Isa, Lease, Output, Session};
pub use tract::Tract;
