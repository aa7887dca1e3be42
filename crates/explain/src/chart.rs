//! A benchmark as bars, each divided by the kind of work.

use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};
use qfuse_measure::bench::{Bench, Variant};
use qfuse_measure::report::Family;

/// In the colours of the report's page.
const FAMILIES: [(Family, &str, RGBColor); 4] = [
    (Family::Product, "products", RGBColor(0x3b, 0x7d, 0xdd)),
    (Family::Attention, "attention", RGBColor(0x9a, 0x5b, 0xd6)),
    (Family::Norm, "norms, softmax", RGBColor(0x1f, 0x9e, 0x78)),
    (Family::Other, "other", RGBColor(0x8a, 0x93, 0x9e)),
];
/// For a variant whose kernels are not known.
const WHOLE: RGBColor = RGBColor(0x3d, 0x44, 0x4d);
const FONT: &str = "sans-serif";
const BAR_PITCH: u32 = 44;

fn milliseconds(variant: &Variant) -> f64 {
    variant.device_ms.unwrap_or(variant.median_ms)
}

/// Kernels are timed in runs of their own, so only their shares are used.
fn share(variant: &Variant, family: Family) -> f64 {
    let own = variant.kernels.iter().filter(|timed| timed.kernel.family == family);
    let all: f64 = variant.kernels.iter().map(|timed| timed.median_ms).sum();
    own.map(|timed| timed.median_ms).sum::<f64>() / all.max(f64::MIN_POSITIVE)
}

/// An SVG file's text.
pub fn chart(title: &str, bench: &Bench) -> Result<String> {
    let (mut svg, bars) = (String::new(), bench.variants.len());
    let area = SVGBackend::with_string(&mut svg, (860, 150 + BAR_PITCH * bars as u32)).into_drawing_area();
    area.fill(&WHITE)?;
    let longest = bench.variants.iter().map(milliseconds).fold(f64::MIN_POSITIVE, f64::max);
    let mut chart = ChartBuilder::on(&area)
        .caption(format!("{title} on {}", bench.machine), (FONT, 20))
        .margin(16)
        .margin_left(170)
        .margin_bottom(44)
        .x_label_area_size(44)
        .build_cartesian_2d(0.0..1.25 * longest, bars as f64..0.0)?;
    let unit = if bench.batches > 1 { format!("ms for {} batches", bench.batches) } else { "ms".into() };
    let mut mesh = chart.configure_mesh();
    mesh.disable_y_mesh().disable_y_axis().max_light_lines(0).bold_line_style(BLACK.mix(0.08));
    mesh.x_desc(unit).label_style((FONT, 15)).draw()?;

    let text = |side: HPos| TextStyle::from((FONT, 16)).pos(Pos::new(side, VPos::Center));
    for (row, variant) in bench.variants.iter().enumerate() {
        let (total, middle, mut end) = (milliseconds(variant), row as f64 + 0.5, 0.0);
        let bar =
            |from, to, colour: RGBColor| Rectangle::new([(from, middle - 0.3), (to, middle + 0.3)], colour.filled());
        chart.draw_series(variant.kernels.is_empty().then(|| bar(0.0, total, WHOLE)))?;
        for (family, _, colour) in FAMILIES {
            let start = end;
            end += total * share(variant, family);
            chart.draw_series((end > start).then(|| bar(start, end, colour)))?;
        }
        let [(left, y), (right, _)] = [0.0, total].map(|x| chart.backend_coord(&(x, middle)));
        area.draw_text(&variant.name, &text(HPos::Right), (left - 10, y))?;
        area.draw_text(&format!("{total:.2} ms, {:.2}×", variant.speed_up), &text(HPos::Left), (right + 8, y))?;
    }
    let y = area.dim_in_pixel().1 as i32 - 24;
    for ((_, name, colour), x) in FAMILIES.into_iter().zip((170..).step_by(150)) {
        area.draw(&Rectangle::new([(x, y - 6), (x + 12, y + 6)], colour.filled()))?;
        area.draw_text(name, &text(HPos::Left), (x + 18, y))?;
    }
    area.present()?;
    drop((chart, area));
    Ok(svg)
}
