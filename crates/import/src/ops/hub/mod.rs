//! Operators that stand for whole parts of a transformer, spelled out so that the ordinary rules fuse them.

mod attention;

use super::Translation;

pub(super) const OPERATORS: &[(&str, &str, Translation)] = &[("", "Attention", |n| n.in_f32(attention::attention))];
