//! Quantizes a float graph within an error budget. This is the only stage that gives up precision.
//!
//! Each activation gets the coding that measures best on a sample of it (`coding`). The whole model is then run
//! against the float one, and while it misses the budget, the parts that cause most error for the least time saved go
//! back to a wider type (`budget`).

mod activations;
mod attention;
pub mod blame;
mod bounds;
mod budget;
mod calibration;
mod coding;
pub mod compare;
mod evidence;
mod fitted;
mod plan;
mod scales;
mod units;
mod weights;

pub use attention::{Scheme, attention, has_float_attention};
pub use budget::{Settings, quantize};
pub use calibration::{Batch, Batches, fingerprint};
pub use plan::Precision;
pub use scales::Scales;
pub use units::is_quantized;
