//! Sums up how one output differs from the reference's, row by row.

use super::results::{Comparison, Row, WORST_ROWS};
use itertools::Itertools;
use qfuse_quantize::compare::Noise;

/// Only the order of a row's highest entries matters to a user, and only of these many.
const RANKED: usize = 20;

#[derive(Default)]
pub(super) struct Tally {
    noise: Noise,
    cosines: (f64, usize),
    worst_cosine: Option<f64>,
    /// How many were kept, of how many.
    tops: (usize, usize),
    pairs: (usize, usize),
    worst_rows: Vec<Row>,
}

fn cosine(got: &[f64], wanted: &[f64]) -> f64 {
    // A masked logit is infinite on both sides, and says nothing of the rest.
    let counts = || got.iter().zip(wanted).map(|(got, wanted)| !(wanted.is_infinite() && got == wanted));
    let dot = |a: &[f64], b: &[f64]| {
        a.iter().zip(b).zip(counts()).filter(|(_, counts)| *counts).map(|((a, b), _)| a * b).sum::<f64>()
    };
    let cosine = dot(got, wanted) / (dot(got, got) * dot(wanted, wanted)).sqrt();
    if cosine.is_nan() { f64::from(Noise::of(got, wanted).ratio() == 0.0) } else { cosine }
}

impl Tally {
    pub fn add(&mut self, file: &str, row: usize, got: &[f64], wanted: &[f64]) {
        let (noise, cosine) = (Noise::of(got, wanted), cosine(got, wanted));
        self.noise += noise;
        (self.cosines, self.worst_cosine) = (
            (self.cosines.0 + cosine, self.cosines.1 + 1),
            Some(self.worst_cosine.map_or(cosine, |worst| worst.min(cosine))),
        );
        let place = self.worst_rows.partition_point(|worse| worse.snr_db <= noise.db());
        self.worst_rows.insert(place, Row { file: file.into(), row, snr_db: noise.db(), cosine });
        self.worst_rows.truncate(WORST_ROWS);
    }

    pub fn rank(&mut self, got: &[f64], wanted: &[f64]) {
        let highest = |row: &[f64], count| {
            (0..row.len()).k_smallest_by(count, |&a, &b| row[b].total_cmp(&row[a]).then(a.cmp(&b))).collect_vec()
        };
        let order = highest(wanted, RANKED);
        self.tops = (self.tops.0 + usize::from(highest(got, 1).first() == order.first()), self.tops.1 + 1);
        for (&a, &b) in order.iter().tuple_combinations() {
            self.pairs = (self.pairs.0 + usize::from(got[a] > got[b] || wanted[a] == wanted[b]), self.pairs.1 + 1);
        }
    }

    pub fn finish(self, name: String) -> Comparison {
        let share = |(part, all): (usize, usize)| if all == 0 { 1.0 } else { part as f64 / all as f64 };
        Comparison {
            name,
            rows: self.cosines.1,
            snr_db: self.noise.db(),
            mean_cosine: self.cosines.0 / self.cosines.1.max(1) as f64,
            worst_cosine: self.worst_cosine.unwrap_or(1.0),
            changed_top: self.tops.1 - self.tops.0,
            agreement: share(self.tops),
            rank_agreement: share(self.pairs),
            worst_rows: self.worst_rows,
        }
    }
}

#[test]
fn a_logit_that_both_sides_mask_does_not_count() {
    let masked = f64::NEG_INFINITY;
    assert_eq!(cosine(&[3.0, masked, 4.0], &[4.0, masked, 3.0]), 24.0 / 25.0);
    assert_eq!(cosine(&[3.0, 0.0, 4.0], &[4.0, masked, 3.0]), 0.0);
}
