//! Answers why a model that was exported again is slower.

pub use qfuse_explain::diff::*;

use crate::bench::read;
use crate::compile::{is_compiled, load};
use crate::report::{Report, add_times};
use crate::{Inputs, Machine, Options, Tensor};
use anyhow::{Context, Result};
use itertools::Itertools;
use prost::Message;
use qfuse_ir::{Graph, Model};
use qfuse_measure::bench::Variant;
use qfuse_measure::timing::{Compiled, race};
use std::{fs::File, path::Path};

/// The fields of an ONNX file that say what wrote it.
#[derive(Message)]
struct Header {
    #[prost(string, tag = "2")]
    producer: String,
    #[prost(string, tag = "3")]
    producer_version: String,
    #[prost(message, repeated, tag = "8")]
    opsets: Vec<Opset>,
}

#[derive(Message)]
struct Opset {
    #[prost(string, tag = "1")]
    domain: String,
    #[prost(int64, tag = "2")]
    version: i64,
}

fn export(path: &Path, report: &Report, timed: Option<&Variant>) -> Export {
    let read = || Header::decode(&Tensor::map_file(&File::open(path).ok()?).ok()?[..]).ok();
    let Header { producer, producer_version, opsets } = (!is_compiled(path)).then(read).flatten().unwrap_or_default();
    Export {
        file: path.display().to_string(),
        exporter: (!producer.is_empty()).then(|| format!("{producer} {producer_version}").trim_end().into()),
        opset: opsets.iter().find(|set| matches!(&*set.domain, "" | "ai.onnx")).map(|set| set.version),
        kernels: report.kernels.len(),
        median_ms: timed.map(|variant| variant.median_ms),
    }
}

/// Each open axis, by its input's place and its own.
fn open_axes(graph: &Graph) -> impl Iterator<Item = ((usize, usize), &str)> {
    graph.inputs().enumerate().flat_map(|(input, (_, port))| {
        let axes = port.ty.shape.iter().flatten().enumerate();
        axes.filter_map(move |(axis, size)| Some(((input, axis), &**size.as_symbol()?)))
    })
}

/// Sizes may be given by either export's name for an axis. An axis that only the other has open is left alone.
fn inputs_for(own: &Graph, other: &Graph, inputs: &Inputs) -> Inputs {
    let Inputs::Generated(dims) = inputs else { return inputs.clone() };
    let translated = |(name, size): &(String, usize)| {
        let places = open_axes(other).filter(|(_, axis)| axis == name).map(|(place, _)| place).collect_vec();
        if places.is_empty() || open_axes(own).any(|(_, axis)| axis == name) {
            return vec![(name.clone(), *size)];
        }
        open_axes(own).filter(|(place, _)| places.contains(place)).map(|(_, axis)| (axis.into(), *size)).collect()
    };
    Inputs::Generated(dims.iter().flat_map(translated).collect())
}

/// The two times, and what they hold for.
fn time(paths: [&Path; 2], models: &[Model; 2], inputs: &Inputs, machine: Machine) -> Result<(Vec<Variant>, String)> {
    let cannot = |side: usize| move || format!("cannot run {}", paths[side].display());
    let [old, new] = [0, 1].map(|side| {
        let Model { graph, text, .. } = &models[side];
        read(&inputs_for(graph, &models[1 - side].graph, inputs), graph, text.as_ref()).with_context(cannot(side))
    });
    let feeds = [old?, new?];
    let [old, new] =
        [0, 1].map(|side| Compiled::open("", &models[side].graph, &feeds[side], machine).with_context(cannot(side)));
    let variants = race(&mut [&mut old?, &mut new?])?;

    let shapes = |side: usize| feeds[side][0].iter().take(1).map(|(_, tensor)| format!("{tensor:?}")).join("");
    let on = match inputs {
        Inputs::Generated(_) => {
            format!("made-up inputs, the first being {}", [0, 1].map(shapes).iter().dedup().join(" and "))
        }
        _ => "the given inputs".into(),
    };
    let ratio = variants[1].speed_up.recip();
    Ok((variants, format!("The new one takes {ratio:.2} times as long, on {machine} and {on}.")))
}

/// Compiles both with `options`, and times them in turns. Without `inputs` it makes some up, if it can.
pub fn diff(old: &Path, new: &Path, inputs: Option<&Inputs>, options: &Options) -> Result<Diff> {
    let models = [load(old, options)?, load(new, options)?];
    let (variants, note) = match time([old, new], &models, inputs.unwrap_or(&Inputs::Generated(vec![])), options.into())
    {
        Err(error) if inputs.is_none() => (vec![], format!("They were not timed, for want of --input: {error:#}")),
        timed => timed?,
    };
    let mut reports = models.each_ref().map(|model| Report::for_target(model, options));
    for ((report, model), variant) in reports.iter_mut().zip(&models).zip(&variants) {
        add_times(report, &model.graph, variant);
    }
    let exports = [(old, 0), (new, 1)].map(|(path, side)| export(path, &reports[side], variants.get(side)));
    Ok(Diff::new(exports, models.each_ref().map(|model| &model.graph), reports.each_ref(), note))
}
