//! Finds the cheapest plan whose measured error is within the budget.

use crate::calibration::Batches;
use crate::coding::choose;
use crate::compare::{Noise, Padding, Probe, noise, worst};
use crate::evidence::{Evidence, gather};
use crate::plan::{Coding, Plan, Precision};
use crate::units::{Layer, work};
use crate::{Scheme, attention, blame};
use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use qfuse_ir::{Accuracy, Engine, Graph, NodeId, Tensor, Value};

/// Finding each unit's share takes a run for each, so it uses only about this many rows of output.
const BLAME_ROWS: usize = 24;
/// 8-bit weights have about this share of the noise of 4-bit ones.
const WIDENED_NOISE: f64 = 0.05;

/// A model with less noise than this (35 dB) is not slowed down to lessen it, unless the budget demands that.
const NOT_WORTH_ROTATING: f64 = 3.16e-4;

pub struct Settings<'a> {
    pub precision: Precision,
    /// The least signal-to-noise ratio of any float output, in decibels.
    pub min_snr: f64,
    /// Nodes whose name or module path matches one of these stay in float.
    pub keep_float: &'a [String],
    /// Whether attentions are quantized within the budget too.
    pub plans_attention: bool,
    /// What all float attentions get once the plan is made. It is measured, but outside the budget.
    pub forced_attention: Option<&'a Scheme>,
    /// Whether the batches are real data. Made-up ones only check the plan; no coding is fitted to them.
    pub real_data: bool,
}

fn keep_float(plan: &mut Plan, pattern: &str) -> Result<()> {
    let glob = glob::Pattern::new(&format!("*{}*", pattern.trim_matches('*')))
        .with_context(|| format!("the pattern '{pattern}' is not valid"))?;
    let graph = plan.graph;
    let matches = |node| has_label(graph, node, &glob);
    ensure!(graph.nodes().any(matches), "no node or module matches the pattern '{pattern}'");
    plan.precisions.retain(|&node, _| !matches(node));
    Ok(())
}

/// Whether the node, or any inside it, has a label that matches.
fn has_label(graph: &Graph, node: NodeId, glob: &glob::Pattern) -> bool {
    graph[node].origin.labels().any(|label| glob.matches(label))
        || graph[node].op.bodies().iter().any(|body| body.nodes().any(|inner| has_label(body, inner, glob)))
}

/// Moves units to the next wider type until `measure`, which gives noise over signal, is within `allowed`.
fn fall_back(
    plan: &mut Plan,
    probes: &[Probe],
    allowed: f64,
    mut noise: f64,
    mut measure: impl FnMut(&Plan) -> Result<f64>,
) -> Result<()> {
    let rows = |probe: &Probe| {
        probe
            .outputs
            .first()
            .map_or(1, |output| output.count() / output.shape().last().map_or(1, |&width| width.max(1)))
    };
    let enough = probes
        .iter()
        .scan(0, |seen, probe| (std::mem::replace(seen, *seen + rows(probe)) < BLAME_ROWS).then_some(()))
        .take(3)
        .count();
    let mut shares = blame::each_alone(plan.graph, &probes[..enough], plan.engine, |builder, node, operands| {
        plan.precisions.get(&node).map(|&precision| plan.unit(builder, node, operands, precision)).transpose()
    })?;
    let (graph, inputs) = (plan.graph, &probes[0].feed);
    let symbols = |name: &str| {
        graph.inputs().find_map(|(_, port)| {
            let axis = port
                .ty
                .shape
                .as_ref()?
                .iter()
                .position(|size| size.as_symbol().is_some_and(|symbol| &**symbol == name))?;
            Some(inputs.iter().find(|(input, _)| *input == port.name)?.1.shape()[axis] as i64)
        })
    };
    while noise > allowed && !plan.precisions.is_empty() {
        let total = |shares: &[(NodeId, f64)]| shares.iter().map(|(_, share)| share.min(1e6)).sum::<f64>();
        // Errors do not simply add, so the plan is measured again after each fourfold drop that they promise.
        let goal = total(&shares) * (0.97 * allowed / noise).max(0.25);
        loop {
            let is_narrow =
                |node: NodeId| plan.precisions[&node] == Precision::Int4 && Layer::at(graph, node).is_some();
            let gain = |&(node, share): &(NodeId, f64)| {
                share / work(graph, node, &symbols) * if is_narrow(node) { 6.0 } else { 1.0 }
            };
            let Some(index) = shares.iter().position_max_by(|a, b| gain(a).total_cmp(&gain(b))) else { break };
            if is_narrow(shares[index].0) {
                plan.precisions.insert(shares[index].0, Precision::Int8);
                shares[index].1 *= WIDENED_NOISE;
            } else {
                plan.precisions.remove(&shares.remove(index).0);
            }
            if total(&shares) <= goal {
                break;
            }
        }
        noise = measure(plan)?;
    }
    Ok(())
}

/// Takes a graph in which layers and attentions have been recognised. Without batches the plan goes unchecked.
pub fn quantize(
    graph: &Graph,
    settings: &Settings,
    batches: Option<Batches>,
    engine: &dyn Engine,
) -> Result<(Graph, Accuracy)> {
    let mut plan = Plan::new(graph, settings.precision, settings.plans_attention, engine);
    settings.keep_float.iter().try_for_each(|pattern| keep_float(&mut plan, pattern))?;
    let planned = plan.precisions.clone();
    let Evidence { probes, activations, fingerprints } =
        batches.map(|batches| gather(&plan, settings, batches)).transpose()?.unwrap_or_default();
    let readers =
        planned.keys().sorted().filter_map(|&node| Layer::at(graph, node)).into_group_map_by(|layer| layer.input);
    let mut codings: Vec<(Value, [Coding; 2], Tensor)> = vec![];
    for (x, (channels, sample)) in activations.into_iter().filter_map(|(x, seen)| Some((x, seen.into_parts()?))) {
        codings.push((x, choose(&readers[&x], &channels, &sample, settings.precision, engine)?, sample));
    }
    plan.samples = codings.iter().map(|(x, _, sample)| (*x, sample.clone())).collect();

    let padding = Padding::new(graph);
    let noises = |graph: &Graph| -> Result<Vec<Noise>> {
        let run = engine.prepare(graph)?;
        noise(&padding, &probes, |feed| run(feed))
    };
    // Every change to the plan is measured, so this ends as the final plan's.
    let mut latest = vec![];
    let mut measure = |plan: &Plan| {
        latest = noises(&plan.apply()?)?;
        Ok(worst(&latest))
    };
    let (allowed, mut noise) = (10f64.powf(-settings.min_snr / 10.0), f64::INFINITY);
    // Rotation is tried only if the model needs it, except that it is always worth its time for 4-bit weights.
    for tier in (0..2).skip(usize::from(codings.is_empty() || settings.precision == Precision::Int4)) {
        if noise > allowed.min(NOT_WORTH_ROTATING) {
            plan.codings = codings.iter().map(|(x, codings, _)| (*x, codings[tier].clone())).collect();
            noise = measure(&plan)?;
        }
    }
    // Weights that are fitted to one sample can be worse on other inputs, so they must be needed, and must help.
    if noise > allowed && !codings.is_empty() && settings.precision == Precision::Int8 {
        plan.fit_bytes(true);
        let plain = std::mem::replace(&mut noise, measure(&plan)?);
        if noise >= plain {
            plan.fit_bytes(false);
            noise = measure(&plan)?;
        }
    }
    if noise > allowed {
        fall_back(&mut plan, &probes, allowed, noise, measure)?;
    }

    let mut quantized = plan.apply()?;
    if let Some(scheme) = settings.forced_attention {
        quantized = attention(&quantized, scheme, engine)?;
        latest = noises(&quantized)?;
    }
    let is_measured = |index: usize| {
        probes.iter().map(|probe| &probe.outputs[index]).any(|output| output.dtype().is_float() && output.count() > 0)
    };
    let measured = latest.into_iter().enumerate().filter(|&(index, _)| is_measured(index));
    let widened = planned
        .iter()
        .filter(|(node, precision)| plan.precisions.get(node) != Some(precision))
        .map(|(node, _)| *node)
        .sorted();
    let accuracy = Accuracy {
        min_snr: settings.min_snr,
        real_data: settings.real_data,
        snr: measured.map(|(index, noise)| (graph.outputs[index].0.clone(), noise.db())).collect(),
        widened: widened.map(|node| graph[node].origin.title()).collect(),
        calibration: fingerprints,
    };
    Ok((quantized, accuracy))
}
