//! Shows what fusion did to a model. Executables leave this crate out, so it can afford templates and charts.

mod bytes;
mod chart;
pub mod diff;
mod drawing;
mod layout;
mod page;
mod pairing;
mod repeats;

pub use bytes::count_bytes;
pub use chart::chart;
pub use page::page;
pub use pairing::definitions;

use itertools::Itertools;
use qfuse_ir::Miss;

/// What misses have in common in every layer and every export: the rule, and the reason without its quoted names.
fn kind(miss: &Miss) -> (&str, &str, &str) {
    let (before, rest) = miss.reason.split_once('\'').unwrap_or((&miss.reason, ""));
    // The words between two names tell an output from a reader.
    (&miss.rule, before, rest.split_once("' ").map_or("", |(_, after)| after.split('\'').next().unwrap_or(after)))
}

/// The misses of each kind, in the order of their first.
fn by_kind(misses: &[Miss]) -> Vec<Vec<&Miss>> {
    let mut groups = misses.iter().into_group_map_by(|miss| kind(miss));
    misses.iter().filter_map(|miss| groups.remove(&kind(miss))).collect()
}
