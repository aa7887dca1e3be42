use crate::Affine;
use serde::{Deserialize, Serialize};

/// The numbers that an attention multiplies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Products {
    Float,
    /// Codes scaled per token (queries, and keys less their mean) and per channel (values).
    /// The weights are rounded to 255 levels before they are normalised.
    Int8,
    /// Codes under given scales. The probabilities are rounded after they are normalised.
    Static {
        query: Affine,
        key: Affine,
        value: Affine,
        probability: Affine,
    },
}

impl Products {
    /// How far below its row's highest a mask must be to hide a key from that query.
    pub fn hiding_gap(self) -> f32 {
        match self {
            // Covers the -10000 of older models, and so keeps padding out of the statistics over keys.
            Self::Int8 => 5e3,
            // No score bridges this, so nothing is approximated.
            _ => 1e30,
        }
    }
}
