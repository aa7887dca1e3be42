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

pub mod bench;
mod calibration;
mod compile;
pub mod examples;
mod options;
pub mod report;
mod savings;
mod table;
mod tract;
pub mod verify;

pub use calibration::Calibration;
pub use compile::{compile, compile_graph, from_tract, load, open};
pub use options::{Attention, Options, Quantize};
pub use qfuse_cuda::Target;
pub use qfuse_fuse::rule_names;
pub use qfuse_import::{catalog as operator_catalog, operators};
pub use qfuse_ir::{
    Accuracy, DType, Dim, Element, Feed, Flag, Model, Padding, Port, Tensor, TensorView, Type, bf16, f16, npz, qf,
};
pub use qfuse_ir::{refuse_overwriting, with_element, with_numpy_element};
pub use qfuse_runtime::{Cpu, Decoder, Isa, Lease, Output, Session};
pub use tract::Tract;
