//! Products with weights that are quantized in blocks.

use super::Translation;

pub(super) const OPERATORS: &[(&str, &str, Translation)] = &[];
