//! Static FP8 scales for attention, from a JSON file or from calibration.

use crate::attention::float_attention;
use crate::calibration::{Batches, stream};
use crate::weights::largest;
use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use qfuse_ir::fused::Attention;
use qfuse_ir::{Builder, DType, Engine, Graph, Minifloat, Op, Products, Tensor, Value, Values, show_shape};
use serde::Deserialize;
use serde_json::Value as Json;
use std::{collections::BTreeMap, path::Path};

/// The keys of the scales of queries, keys, values and probabilities.
const PARTS: [&str; 4] = ["out_q", "out_k", "out_v", "output_softmax_quant"];
const CODE_NAME: &str = "torch.float8_e4m3fnuz";

pub enum Scales {
    ForAll([Tensor; 4]),
    /// By the name of any ONNX node in the attention.
    ByName(BTreeMap<String, [Tensor; 4]>),
    /// By all ONNX nodes in the attention, since a mask's may be in several.
    Measured(Vec<(qfuse_ir::Origin, [Tensor; 4])>),
}

#[derive(Deserialize)]
struct Entry {
    act_scale: Json,
    act_scale_shape: Vec<usize>,
    act_zp_dtype: Json,
}

fn flatten(nested: &Json, numbers: &mut Vec<f32>) -> Result<()> {
    match (nested.as_array(), nested.as_f64().map(|number| number as f32)) {
        (Some(items), _) => return items.iter().try_for_each(|item| flatten(item, numbers)),
        (_, Some(scale)) if scale.is_normal() && scale > 0.0 => numbers.push(scale),
        _ => bail!("its act_scale holds {nested}, which is not a positive number"),
    }
    Ok(())
}

fn scale(entry: Option<&Json>) -> Result<Tensor> {
    let Entry { act_scale, act_scale_shape: shape, act_zp_dtype } =
        Entry::deserialize(entry.context("it is missing")?)?;
    ensure!(act_zp_dtype == CODE_NAME, "its act_zp_dtype is {act_zp_dtype}, but must be \"{CODE_NAME}\"");
    let mut numbers = vec![];
    flatten(&act_scale, &mut numbers)?;
    let count = numbers.len();
    Tensor::vector(numbers)
        .reshaped(&shape)
        .ok()
        .with_context(|| format!("its {count} scales do not fill shape {}", show_shape(&shape)))
}

fn four_scales(object: &Json) -> Result<[Tensor; 4]> {
    let [q, k, v, p] = PARTS.map(|part| scale(object.get(part)).with_context(|| format!("entry '{part}'")));
    Ok([q?, k?, v?, p?])
}

fn attention_nodes(graph: &Graph) -> Vec<&str> {
    let nodes = graph.nodes().map(|node| &graph[node]);
    let own = nodes.clone().filter(|node| float_attention(&node.op).is_some()).flat_map(|node| node.origin.names());
    own.chain(nodes.flat_map(|node| node.op.bodies()).flat_map(attention_nodes)).collect()
}

impl Scales {
    pub fn read(path: &Path) -> Result<Self> {
        let read = || -> Result<Self> {
            let json: Json = serde_json::from_str(std::fs::read_to_string(path)?.trim_start_matches('\u{feff}'))?;
            if PARTS.iter().any(|part| json.get(part).is_some()) {
                return four_scales(&json).map(Self::ForAll);
            }
            let named = |(name, object): (&String, _)| {
                Ok((name.clone(), four_scales(object).with_context(|| format!("'{name}'"))?))
            };
            json.as_object().context("it is not an object")?.iter().map(named).collect::<Result<_>>().map(Self::ByName)
        };
        read().with_context(|| format!("cannot read the attention scales in {}", path.display()))
    }

    /// One scale for each tensor, which maps the largest magnitude seen, and a probability of 1, to the largest code.
    pub fn measure(graph: &Graph, batches: Batches, engine: &dyn Engine) -> Result<Self> {
        let attentions = graph.nodes().filter(|&node| float_attention(&graph[node].op).is_some()).collect_vec();
        let mut maxima = vec![0f32; 3 * attentions.len()];
        let watch = |builder: &mut Builder, node: qfuse_ir::NodeId, operands: &[Option<Value>]| {
            let views = float_attention(&graph[node].op).into_iter().flat_map(|how| &how.views);
            views.zip(operands.iter().flatten()).map(|(view, &source)| builder.view(view, source)).collect()
        };
        stream(graph, batches, engine, watch, |_, watched, _| {
            for (seen, tensor) in maxima.iter_mut().zip(watched) {
                *seen = largest(&[*seen, largest(tensor.values().unwrap_or_default())]);
                ensure!(seen.is_finite(), "it makes an activation NaN or infinite");
            }
            Ok(())
        })?;
        let scale = |largest: f32| Tensor::scalar((largest / Minifloat::E4M3FNUZ.largest).max(f32::MIN_POSITIVE));
        let scales = maxima.into_iter().tuples().map(|(q, k, v)| [q, k, v, 1.0].map(scale));
        Ok(Self::Measured(attentions.into_iter().map(|node| graph[node].origin.clone()).zip(scales).collect()))
    }

    pub(crate) fn check_names(&self, graph: &Graph) -> Result<()> {
        let (Self::ByName(scales), known) = (self, attention_nodes(graph)) else { return Ok(()) };
        match scales.keys().find(|name| !known.contains(&name.as_str())) {
            Some(name) => bail!("the attention scales name '{name}', which is no node of a float attention"),
            None => Ok(()),
        }
    }

    pub(crate) fn apply(&self, builder: &mut Builder, how: &Attention, operands: &[Option<Value>]) -> Result<Values> {
        let scales = match self {
            Self::ForAll(scales) => Some(scales),
            Self::ByName(scales) => builder.origin.names().filter_map(|name| scales.get(name)).exactly_one().ok(),
            Self::Measured(scales) => {
                scales.iter().find(|(origin, _)| *origin == builder.origin).map(|(_, scales)| scales)
            }
        };
        let scales = scales.context("this attention needs exactly one set of scales")?;
        let op = Op::Attention(Attention { products: Products::Static([DType::E4M3Fnuz.into(); 4]), ..how.clone() });
        let (mut operands, mut results) =
            ([&operands[..4], &[Some(builder.scalar(DType::F32, 1.0)?); 4]].concat(), Values::new());
        // One at a time, so that a scale that does not fit can be named.
        for (index, (part, scale)) in PARTS.iter().zip(scales).enumerate() {
            let padded = [&vec![1; 2usize.saturating_sub(scale.shape().len())], scale.shape()].concat();
            let given = builder.tensor(scale.reshaped(&padded)?)?;
            operands[4 + index] = Some(if index == 1 { builder.swap_axes(given, 2, 1)? } else { given });
            let misfit =
                || format!("the scale '{part}' has shape {}, which does not fit its tensor", show_shape(scale.shape()));
            results = builder.add(op.clone(), &operands).ok().with_context(misfit)?;
        }
        Ok(results)
    }
}
