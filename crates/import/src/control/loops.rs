//! `Loop` and `Scan`.

use super::{capture, inner_size, input, passed};
use crate::node::{Node, resolve};
use crate::scope::{Importer, Names, Outputs};
use anyhow::{Context, Result, ensure};
use itertools::{Itertools, izip};
use qfuse_ir::{Binary, Bodies, Builder, DType, Dim, Graph, Op, Shape, Type, Value};
use std::sync::Arc;
use tract_onnx::pb::GraphProto;

/// A body is translated until its shapes settle, and so each loop inside it, which multiplies.
const MOST_TURNS: usize = 1 << 14;

/// A `Scan` is a `Loop` that reads one element of each sequence in each turn, and has no condition.
pub(crate) struct Loop {
    body: GraphProto,
    trips: Option<Value>,
    condition: Option<Value>,
    initial: Vec<Value>,
    /// Empty for a `Loop`.
    sequences: Vec<(Value, Walk)>,
    /// For each stacked output.
    stackings: Vec<Walk>,
}

#[derive(Clone, Copy)]
struct Walk {
    axis: i64,
    backwards: bool,
}

fn walks(n: &mut Node, side: &str, count: usize) -> Result<Vec<Walk>> {
    let mut list = |what: &str| {
        let name = format!("scan_{side}_{what}");
        let list = n.ints(&name)?.unwrap_or_else(|| vec![0; count]);
        ensure!(list.len() == count, "its {name} must have {count} entries");
        Ok(list)
    };
    Ok(izip!(list("axes")?, list("directions")?).map(|(axis, way)| Walk { axis, backwards: way != 0 }).collect())
}

impl Loop {
    pub fn read(n: &mut Node, is_scan: bool) -> Result<Self> {
        let body = n.graph("body")?;
        ensure!(!is_scan || n.opset >= 9, "its form of opset 8, with a batch axis, is not supported");
        let first = if is_scan { 0 } else { 2 };
        let mut initial: Vec<Value> = (first..n.inputs.len()).map(|index| n.input(index)).try_collect()?;
        ensure!(body.input.len() == first + initial.len(), "its body takes another number of inputs than it has");
        let (mut trips, mut condition, mut sequences) = (n.optional(0), n.optional(1), vec![]);
        if is_scan {
            let count = n.int("num_scan_inputs")?.and_then(|count| usize::try_from(count).ok());
            let count = count.filter(|count| (1..=initial.len()).contains(count));
            let count = count.context("its num_scan_inputs is out of range")?;
            sequences = izip!(initial.split_off(initial.len() - count), walks(n, "input", count)?).collect();
            let (sequence, Walk { axis, .. }) = sequences[0];
            let axis = resolve(axis, n.rank(sequence)?)?;
            (trips, condition) = (Some(n.size_of(sequence, axis..axis + 1)?), None);
        }
        ensure!(trips.or(condition).is_some(), "it has neither a trip count nor a condition, and would never end");
        let stacked = body.output.len().checked_sub(initial.len() + usize::from(!is_scan));
        let stackings = walks(n, "output", stacked.context("its body has too few outputs")?)?;
        Ok(Self { body, trips, condition, initial, sequences, stackings })
    }
}

/// Opens the sizes of `assumed` that a turn, which `takes` one type and `gives` another, may change.
fn widened(assumed: &Option<Shape>, takes: &Type, gives: &Type) -> Option<Shape> {
    let (assumed, takes, gives) = (assumed.as_ref()?, takes.shape.as_ref()?, gives.shape.as_ref()?);
    let size =
        |(assumed, takes, gives): (&Dim, &Dim, &Dim)| if takes.same(gives) { assumed.clone() } else { Dim::Unknown };
    (takes.len() == gives.len()).then(|| izip!(assumed, takes, gives).map(size).collect())
}

/// Gives `x` the sizes that are known, which the type of a loop's result does not carry out of its body.
fn with_sizes(builder: &mut Builder, x: Value, known: impl IntoIterator<Item = Dim>) -> Result<Value> {
    let size = |(axis, size): (usize, Dim)| match size {
        Dim::Unknown => builder.size_of(x, axis..axis + 1),
        size => builder.sizes([size]),
    };
    let parts: Vec<Value> = known.into_iter().enumerate().map(size).try_collect()?;
    builder.reshape(x, &parts)
}

impl Walk {
    fn element(self, builder: &mut Builder, sequence: Value, mut turn: Value) -> Result<Value> {
        let axis = resolve(self.axis, builder.rank(sequence)?)?;
        if self.backwards {
            let last = builder.scalar(DType::I64, -1.0)?;
            turn = builder.binary(Binary::Sub, last, turn)?;
        }
        builder.apply(Op::Gather(axis), &[sequence, turn])
    }

    /// Arranges elements that are stacked along the first axis, in the order of their turns.
    fn arrange(self, builder: &mut Builder, mut stack: Value) -> Result<Value> {
        if self.backwards {
            stack = builder.reversed(stack, 0)?;
        }
        if self.axis == 0 {
            return Ok(stack);
        }
        let rank = builder.rank(stack)?;
        let mut order = (1..rank).collect_vec();
        order.insert(resolve(self.axis, rank)?, 0);
        builder.apply(Op::Transpose(order), &[stack])
    }
}

impl Importer<'_> {
    /// The body, for carried values of these shapes.
    fn turn(&mut self, outer: &Builder, how: &Loop, shapes: &[Option<Shape>], captured: &Outputs) -> Result<Graph> {
        self.turns += 1;
        ensure!(self.turns <= MOST_TURNS, "the shapes of the model's loops do not settle within {MOST_TURNS} passes");
        let (mut builder, is_scan) = (outer.nested(), !how.sequences.is_empty());
        let mut declared = how.body.input.iter().map(|port| port.name.clone());
        let turn = input(&mut builder, "#turn", DType::I64, Some(&Shape::new()))?;
        let going = input(&mut builder, "#going", DType::Bool, Some(&Shape::new()))?;
        let mut names: Names = if is_scan {
            Names::new()
        } else {
            izip!([turn, going], &mut declared).map(|(value, name)| (name, value)).collect()
        };
        for (&initial, shape, name) in izip!(&how.initial, shapes, &mut declared) {
            names.insert(name.clone(), input(&mut builder, &name, outer[initial].dtype, shape.as_ref())?);
        }
        names.extend(capture(&mut builder, outer, captured)?);
        for ((_, walk), name) in how.sequences.iter().zip(declared) {
            names.insert(name.clone(), walk.element(&mut builder, names[&name], turn)?);
        }
        let mut outputs = self.body(&mut builder, how.body.clone(), names)?;
        if is_scan {
            outputs.insert(0, ("#going".into(), going));
        }
        Ok(builder.finish(outputs))
    }

    pub(super) fn repeat(&mut self, builder: &mut Builder, how: &Loop, mut captured: Outputs) -> Result<Vec<Value>> {
        let (carried, nodes_seen) = (how.initial.len(), self.nodes_seen);
        let sequences = how.body.input.iter().skip(carried).zip(&how.sequences);
        captured.extend(sequences.map(|(port, (sequence, _))| (port.name.clone(), *sequence)));
        // Shapes are taken to stay as they start, until the body shows otherwise.
        let mut shapes = how.initial.iter().map(|&value| builder[value].shape.clone()).collect_vec();
        let body = loop {
            self.nodes_seen = nodes_seen;
            let body = self.turn(builder, how, &shapes, &captured)?;
            let ends = izip!(&shapes, body.inputs().skip(2), &body.outputs[1..]);
            let wider = ends.map(|(shape, (_, port), (_, next))| widened(shape, &port.ty, &body[*next])).collect_vec();
            if wider == shapes {
                break body;
            }
            shapes = wider;
        };

        let outside = how.initial.iter().chain(captured.iter().map(|(_, value)| value));
        let outside =
            outside.flat_map(|&value| builder[value].shape.clone()).flatten().filter(Dim::is_known).collect_vec();
        let outer_size = |size: &Dim| match outside.iter().find(|outer| inner_size("", 0, outer) == *size) {
            Some(outer) => outer.clone(),
            None => size.fixed().map_or(Dim::Unknown, Dim::Fixed),
        };
        let turns = how.trips.filter(|_| how.condition.is_none()).and_then(|trips| builder[trips].elements.clone());
        let turns = turns.and_then(|mut turns| turns.pop()).filter(Dim::never_negative).unwrap_or(Dim::Unknown);
        let stacked = |element: &Shape| std::iter::once(turns.clone()).chain(element.iter().map(outer_size)).collect();
        shapes
            .extend(body.outputs[1 + carried..].iter().map(|(_, element)| body[*element].shape.as_ref().map(stacked)));

        let own = [how.trips, how.condition].into_iter().chain(how.initial.iter().copied().map(Some));
        let operands = own.chain(passed(builder, &captured)).collect_vec();
        let mut results = builder.add(Op::Loop { body: Bodies(Arc::new([body])), carried }, &operands)?.to_vec();
        for (result, shape) in results.iter_mut().zip(shapes) {
            *result = shape.map_or(Ok(*result), |shape| with_sizes(builder, *result, shape))?;
        }
        for (result, walk) in results[carried..].iter_mut().zip(&how.stackings) {
            *result = walk.arrange(builder, *result)?;
        }
        Ok(results)
    }
}
