//! Convolution and pooling.

use super::Translation;

pub(super) const OPERATORS: &[(&str, Translation)] = &[];
