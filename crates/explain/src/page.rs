//! The report as one HTML page, with no script and nothing to fetch.

use crate::{by_kind, drawing::Drawing, pairing::pairings};
use anyhow::Result;
use itertools::Itertools;
use minijinja::{Environment, context, value::Serde};
use qfuse_ir::Graph;
use qfuse_measure::report::{Report, show_bytes};

/// `report` is that of `after`, which was compiled from `before`.
pub fn page(title: &str, report: &Report, before: &Graph, after: &Graph) -> Result<String> {
    let pairings = pairings(before, after);
    let drawings = pairings.iter().map(|pairing| Drawing::new(pairing, report)).collect_vec();
    let operators: usize = pairings.iter().flat_map(|pairing| &pairing.rows).map(|row| row.replaced.len()).sum();
    let mut environment = Environment::new();
    environment.add_filter("bytes", show_bytes);
    environment.add_filter("fixed", |number: f64, digits: usize| format!("{number:.digits$}"));
    let values = context! {
        title,
        operators,
        style => include_str!("page.css"),
        version => env!("CARGO_PKG_VERSION"),
        report => Serde(report),
        bytes_saved => report.bytes_saved(),
        conditions => report.conditions(),
        misses => Serde(by_kind(&report.not_fused)),
        drawings => Serde(drawings),
    };
    // The name's extension is what makes the template escape every value.
    Ok(environment.render_named_str("page.html", include_str!("page.html"), values)?)
}
