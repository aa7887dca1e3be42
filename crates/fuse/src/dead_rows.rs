//! Moves a choice of a few tokens up through the nodes that compute nothing else that is read. A classifier's last
//! layer then runs on one token, against the keys and values of all.
//!
//! This is a pass and not a set of rules, because it pays only where every reader makes the same choice.

use anyhow::{Context, Result};
use itertools::Itertools;
use qfuse_ir::{Builder, DEAD_ROWS, Dim, Engine, Graph, NodeId, Op, Value};

/// What an open size counts as, in judging whether a choice is of few tokens.
const LONG: i64 = 1 << 20;

/// A gather or a slice of an axis of `tokens`, with operands that no call's data decides.
#[derive(Clone, PartialEq)]
struct Choice {
    /// `None` for a gather.
    step: Option<i64>,
    operands: Vec<Op>,
    tokens: Dim,
}

impl Choice {
    fn made_by(graph: &Graph, node: NodeId) -> Option<Self> {
        let step = match graph[node].op {
            Op::Gather(1) => None,
            Op::Slice { axis: 1, step } => Some(step),
            _ => return None,
        };
        let operands = graph.operands(node).into_iter().flatten().collect_vec();
        let tokens = graph[operands[0]].shape.as_ref()?[1].clone();
        let chosen = match step {
            Some(_) => graph[node].types[0].shape.as_ref()?[1].clone(),
            None => Dim::product(graph[operands[1]].shape.as_ref().filter(|shape| shape.len() <= 1)?),
        };
        let [chosen, all] = [&chosen, &tokens].map(|size| size.evaluate(&|_| Some(LONG)));
        let operands = operands[1..].iter().map(|operand| graph[operand.node].op.clone()).collect_vec();
        let is_fixed = operands.iter().all(|op| matches!(op, Op::Constant(_) | Op::Sizes(_)));
        (is_fixed && chosen? <= all? / 2).then_some(Self { step, operands, tokens })
    }

    /// The chosen tokens of `x`, which keep their axis.
    fn of(&self, builder: &mut Builder, x: Value, axis: usize) -> Result<Value> {
        if builder.shape(x)?[axis].is(1) {
            return Ok(x);
        }
        let mut operands = vec![x];
        for op in &self.operands {
            let operand = builder.apply(op.clone(), &[])?;
            let is_scalar = self.step.is_none() && builder.rank(operand)? == 0;
            operands.push(if is_scalar { builder.regroup(operand, std::iter::once(0..0))? } else { operand });
        }
        builder.apply(self.step.map_or(Op::Gather(axis), |step| Op::Slice { axis, step }), &operands)
    }
}

/// A node that computes only the chosen tokens, with their axis in each operand.
type Narrowed = (Choice, Vec<Option<usize>>);

/// `later` is complete for the nodes after `node`.
fn narrowed(graph: &Graph, node: NodeId, later: &[Option<Narrowed>]) -> Option<Narrowed> {
    let axes = graph.token_axes(node).filter(|_| graph.outputs.iter().all(|(_, output)| output.node != node))?;
    let wanted = |(reader, position): (NodeId, usize)| match &later[reader.index()] {
        Some((choice, theirs)) => (theirs[position] == Some(axes.result)).then(|| choice.clone()),
        None => Choice::made_by(graph, reader).filter(|_| position == 0 && axes.result == 1),
    };
    let readers = graph.results(node).into_iter().flat_map(|value| graph.readers(value));
    let choice = readers.map(wanted).all_equal_value().ok()??;
    let size =
        |value: Value, axis: usize| graph[value].shape.as_ref().map_or(Dim::Unknown, |shape| shape[axis].clone());
    let operands = graph.operands(node).into_iter().zip(&axes.operands);
    let mut sizes = operands.filter_map(|(operand, axis)| Some(size(operand?, (*axis)?)));
    let fits = size(graph.results(node)[0], axes.result).same(&choice.tokens);
    (fits && sizes.all(|size| size.is(1) || size.same(&choice.tokens))).then_some((choice, axes.operands))
}

pub(crate) fn eliminate(graph: &Graph, engine: &dyn Engine) -> Result<Graph> {
    let mut nodes = vec![None; graph.nodes().len()];
    for node in graph.nodes().rev() {
        nodes[node.index()] = narrowed(graph, node, &nodes);
    }
    // Above the first product or rotation there is nothing to gain.
    for node in graph.nodes() {
        let follows = graph.operands(node).iter().flatten().any(|operand| nodes[operand.node.index()].is_some());
        if !follows && !matches!(graph[node].op, Op::Linear(_) | Op::Matmul | Op::Attention(_) | Op::Heads(_)) {
            nodes[node.index()] = None;
        }
    }
    Builder::new(engine).rebuild(graph, |builder, node, operands| {
        let (op, sources) = (graph[node].op.clone(), graph.operands(node));
        let is_narrow = |position: usize| sources[position].is_some_and(|source| nodes[source.node.index()].is_some());
        let Some((choice, axes)) = &nodes[node.index()] else {
            if sources.is_empty() || !is_narrow(0) {
                return builder.add(op, operands);
            }
            // The choice itself, of which only the dropping of an axis may be left.
            let x = operands[0].context("it has no operand")?;
            let rank = builder.rank(x)?;
            let drops =
                usize::from(builder.rank(x)? > graph[node].types[0].shape.as_ref().map_or(rank, |shape| shape.len()));
            let runs = std::iter::once(0..1 + drops).chain((1 + drops..rank).map(|axis| axis..axis + 1));
            return Ok([builder.regroup(x, runs)?].into_iter().collect());
        };
        let (origin, mut operands) = (std::mem::take(&mut builder.origin), operands.to_vec());
        builder.origin.rules.insert(DEAD_ROWS.into());
        for (position, operand) in operands.iter_mut().enumerate().filter(|(position, _)| !is_narrow(*position)) {
            if let Some((x, axis)) = operand.zip(axes[position]) {
                *operand = Some(choice.of(builder, x, axis)?);
            }
        }
        builder.origin.absorb(&origin);
        if let (Op::Reshape, Some(x), Some(shape)) = (&op, operands[0], &graph[node].types[0].shape) {
            let parts = [builder.size_of(x, 0..1)?, builder.size_of(x, 1..2)?, builder.sizes(shape[2..].to_vec())?];
            return Ok([builder.reshape(x, &parts)?].into_iter().collect());
        }
        builder.add(op, &operands)
    })
}
