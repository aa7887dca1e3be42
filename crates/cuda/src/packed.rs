//! Leaves out padding, by the proof and the choice of tokens that the CPU uses.
//!
//! The host reads a call's masks and keeps each sequence up to its last needed token. The kept tokens are gathered into
//! one row of `[1, capacity, ..]`, where the capacity is one of a few sizes so that calls can share a replay.

use crate::lower::WIDEST_HEAD;
use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use qfuse_ir::padding::{Packing, Reading, Role};
use qfuse_ir::{Builder, DType, Dim, Flag, Graph, NodeId, Op, Padding, Port, Tensor, TensorView, Type, Value, Values};
use qfuse_runtime::{Cpu, Packer, Session};
use std::collections::HashMap;

const CAPACITIES: usize = 8;
/// Fewer rows than a tile's save nothing.
const GRAIN: usize = 128;

/// Chooses the tokens of each call of one stage.
pub(crate) struct Chooser {
    packing: Packing,
    /// Computes the masks, indices and weights that decide.
    evidence: Session,
    /// For each node with a role, the place of each operand among that session's outputs.
    steps: Vec<(NodeId, Vec<Option<usize>>)>,
    sizes: [Dim; 2],
    packer: Packer,
}

/// What of a choice decides the launches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Choice {
    batch: usize,
    tokens: usize,
    /// `None` if every token is computed.
    capacity: Option<usize>,
    zeroes_padding: bool,
}

/// What an attention over packed tokens needs besides its operands.
#[derive(Clone, Copy)]
pub(crate) struct Sequences {
    pub mask: Value,
    /// Where each starts among the packed tokens, and then their number.
    pub starts: Value,
    pub tokens: usize,
    pub packs_queries: bool,
}

impl Chooser {
    /// `None` if no call can leave anything out.
    pub fn new(graph: &Graph, cpu: Cpu) -> Result<Option<Self>> {
        let Some(packing) = Packing::of(graph).ok().filter(|_| graph.padding != Padding::Keep) else { return Ok(None) };
        if graph.padding == Padding::Exact && graph.outputs.iter().any(|(_, value)| packing.axis(*value).is_some()) {
            return Ok(None);
        }
        let (mut evidence, mut steps, mut sizes) = (vec![], vec![], None);
        for (node, role) in graph.nodes().zip(&packing.roles).filter_map(|(node, role)| Some((node, role.as_ref()?))) {
            let is_attention = matches!(graph[node].op, Op::Attention(_));
            if is_attention && !has_narrow_heads(graph, node) {
                ensure!(graph.padding != Padding::Skip, "on a GPU, heads this wide cannot skip padding");
                return Ok(None);
            }
            let place = |(position, operand): (usize, Option<Value>)| {
                let decides = if is_attention { position == 3 } else { role.needs().next().is_some() };
                let value = operand.filter(|value| decides && packing.decides[value.node.index()])?;
                evidence.extend((!evidence.contains(&value)).then_some(value));
                evidence.iter().position(|&known| known == value)
            };
            steps.push((node, graph.operands(node).into_iter().enumerate().map(place).collect()));
            let shape = role.packed.zip(graph[node].types[0].shape.as_ref());
            sizes = sizes.or(shape.map(|(axis, shape)| [shape[0].clone(), shape[axis].clone()]));
        }
        let deciding = graph.nodes().filter(|&node| packing.decides[node.index()]);
        let nodes = deciding.filter(|&node| !matches!(graph[node].op, Op::Input(_) | Op::Constant(_) | Op::Sizes(_)));
        let one_thread = Cpu { threads: std::num::NonZero::<usize>::MIN, ..cpu };
        let evidence = Session::new(&graph.part(&nodes.collect_vec(), &evidence).graph, one_thread)?;
        Ok(sizes.map(|sizes| Self { packing, evidence, steps, sizes, packer: Packer::of_ends() }))
    }

    /// The choice for a call, with the tables that its graph takes after the stage's own inputs.
    pub fn choose(&mut self, graph: &Graph, inputs: &[TensorView]) -> Result<Option<(Choice, [Tensor; 5])>> {
        let ports = self.evidence.inputs();
        let size = |size: &Dim| size.evaluate(&|name| Some(qfuse_runtime::symbol(ports, inputs, name)?.1 as i64));
        let [batch, tokens] = self.sizes.each_ref().map(|dim| size(dim).unwrap_or(0) as usize);
        let (all, may_zero) = (batch * tokens, graph.padding == Padding::Skip);
        if all == 0 || all <= GRAIN && !may_zero {
            return Ok(None);
        }
        let named = ports.iter().map(|port| port.name.as_str()).zip(inputs.iter().copied()).collect_vec();
        let evidence = self.evidence.run_views(&named, None)?;
        let role = |node: NodeId| self.packing.roles[node.index()].as_ref();
        let steps = self.steps.iter().filter_map(|(node, places)| Some((&graph[*node].op, role(*node)?, &places[..])));
        let outputs = graph.outputs.iter().filter_map(|(_, value)| self.packing.axis(*value));
        let packs = self.packer.choose(steps, outputs, graph.padding, |place| evidence[place].view(), [batch, tokens]);

        let ends = if packs { self.packer.kept().map(|kept| kept.end).collect_vec() } else { vec![tokens; batch] };
        let starts = std::iter::once(&0).chain(&ends).scan(0, |sum, end| Some(*sum + end).inspect(|next| *sum = *next));
        let (starts, real) = (starts.map(|start| start as i32).collect_vec(), self.packer.real_tokens());
        let capacity =
            (starts[batch].max(1) as usize).next_multiple_of(all.div_ceil(CAPACITIES).next_multiple_of(GRAIN));
        let capacity = (capacity < all && tokens > 1).then_some(capacity);
        let choice = Choice { batch, tokens, capacity, zeroes_padding: !real.is_empty() };
        if capacity.is_none() && real.is_empty() {
            return Ok(None);
        }
        let each_token = || (0..batch).cartesian_product(0..tokens);
        let is_kept = |(sequence, token): (usize, usize)| token < ends[sequence];
        let mut origins = each_token().positions(is_kept).map(|at| at as i32).collect_vec();
        // The rows that are left over repeat a token, and nothing reads their results.
        origins.resize(capacity.unwrap_or(0), origins.first().copied().unwrap_or(0));
        let places = each_token().map(|at| if is_kept(at) { starts[at.0] + at.1 as i32 } else { 0 });
        let tables = [
            Tensor::vector(origins),
            Tensor::new(&[batch, tokens], places.collect()),
            Tensor::vector(each_token().map(|at| Flag(is_kept(at).into())).collect()),
            Tensor::vector(real.iter().map(|&is_real| Flag(is_real.into())).collect()),
            Tensor::vector(starts),
        ];
        Ok(Some((choice, tables)))
    }
}

fn has_narrow_heads(graph: &Graph, node: NodeId) -> bool {
    let (Op::Attention(how), operands) = (&graph[node].op, graph.operands(node)) else { return false };
    [0, 2].into_iter().all(|index| {
        let whole = || graph[operands[index]?].shape.as_ref()?.last()?.size();
        how.views[index]
            .heads
            .map(|heads| heads.width)
            .or_else(whole)
            .is_some_and(|width| (1..=WIDEST_HEAD).contains(&width))
    })
}

/// Builds the nodes of a call that has a choice.
pub(crate) struct Packed<'a> {
    packing: &'a Packing,
    choice: Choice,
    /// The token of each packed row; the row of each token; whether it is kept; whether it is real; and the starts.
    pub tables: Vec<Value>,
    pub sequences: HashMap<NodeId, Sequences>,
}

fn shape_of(builder: &Builder, value: Value) -> Result<Vec<usize>> {
    builder[value].fixed_shape().context("its shape is not known before it runs")
}

fn with_shape(builder: &mut Builder, op: Op, value: Value, shape: &[usize]) -> Result<Value> {
    let shape = builder.sizes(shape.iter().copied())?;
    builder.apply(op, &[value, shape])
}

impl<'a> Packed<'a> {
    pub fn new(builder: &mut Builder, chooser: &'a Chooser, choice: Choice, tables: &[TensorView]) -> Result<Self> {
        let input = |(index, table): (usize, &TensorView)| {
            let ty = Type::new(table.dtype, table.shape.iter().copied());
            builder.apply(Op::Input(Port { name: format!("table {index}"), ty }), &[])
        };
        let tables = tables.iter().enumerate().map(input).try_collect()?;
        Ok(Self { packing: &chooser.packing, choice, tables, sequences: HashMap::new() })
    }

    /// A node's role, if this call packs.
    pub fn role(&self, node: NodeId) -> Option<&'a Role> {
        self.choice.capacity.and(self.packing.roles[node.index()].as_ref())
    }

    fn packed_shape(&self, mut shape: Vec<usize>, axis: usize) -> Vec<usize> {
        shape[0] = 1;
        shape[axis] = self.choice.capacity.unwrap_or(0);
        shape
    }

    /// The kept tokens of a whole value, which may broadcast over the batch and the tokens.
    fn pick(&self, builder: &mut Builder, whole: Value, axis: usize) -> Result<Value> {
        let (Choice { batch, tokens, .. }, shape) = (self.choice, shape_of(builder, whole)?);
        let inner = shape[axis + 1..].iter().product();
        let rows = with_shape(builder, Op::Reshape, whole, &[shape[..axis].iter().product(), shape[axis], inner])?;
        let rows = with_shape(builder, Op::Expand, rows, &[batch, tokens, inner])?;
        let rows = with_shape(builder, Op::Reshape, rows, &[batch * tokens, inner])?;
        let picked = builder.apply(Op::Gather(0), &[rows, self.tables[0]])?;
        with_shape(builder, Op::Reshape, picked, &self.packed_shape(shape, axis))
    }

    /// A value with zeros for the tokens that a table does not mark, put back in place first if it is packed.
    fn spread(&self, builder: &mut Builder, mut value: Value, marks: Value) -> Result<Value> {
        let (Choice { batch, tokens, capacity, .. }, shape) = (self.choice, shape_of(builder, value)?);
        if capacity.is_some() {
            let rows = with_shape(builder, Op::Reshape, value, &shape[1..])?;
            value = builder.apply(Op::Gather(0), &[rows, self.tables[1]])?;
        }
        let each = [batch, tokens].into_iter().pad_using(shape.len(), |_| 1).collect_vec();
        let dtype: DType = builder[value].dtype;
        let operands = [with_shape(builder, Op::Reshape, marks, &each)?, value, builder.scalar(dtype, 0.0)?];
        builder.apply(Op::Where, &operands)
    }

    pub fn add(&mut self, builder: &mut Builder, op: &Op, role: &Role, operands: &[Option<Value>]) -> Result<Values> {
        let read = |(&operand, reading): (&Option<Value>, &Reading)| match (operand, *reading) {
            (Some(whole), Reading::Picked(axis)) => self.pick(builder, whole, axis).map(Some),
            (Some(packed), Reading::Spread(_)) => self.spread(builder, packed, self.tables[2]).map(Some),
            _ => Ok(operand),
        };
        let mut operands: Vec<_> = operands.iter().zip(&role.operands).map(read).try_collect()?;
        if let (Op::Reshape, Some(axis)) = (op, role.packed) {
            let target =
                operands[1].and_then(|sizes| builder.constant(sizes)).context("its shape is not known")?.to_i64();
            let mut target = target.into_iter().map(Dim::Fixed).collect_vec();
            (target[0], target[axis]) = (Dim::Fixed(1), self.choice.capacity.unwrap_or(0).into());
            operands[1] = Some(builder.sizes(target)?);
        }
        let Op::Attention(_) = op else { return builder.add(op.clone(), &operands) };
        // The mask stays whole, which no graph can say.
        let (mask, before) = (operands[3].take().context("it has no mask")?, builder.nodes().len());
        let results = builder.add(op.clone(), &operands)?;
        let is_new = results[0].node.index() >= before;
        ensure!(is_new, "it differs from another attention only in its mask; on a GPU, keep the padding");
        let (starts, tokens, packs_queries) = (self.tables[4], self.choice.tokens, role.packed.is_some());
        self.sequences.insert(results[0].node, Sequences { mask, starts, tokens, packs_queries });
        Ok(results)
    }

    /// An output as the caller gets it. `original` is the stage's own.
    pub fn output(&self, builder: &mut Builder, original: Value, value: Value) -> Result<Value> {
        let is_zeroed = self.choice.zeroes_padding && self.packing.axis(original) == Some(1);
        if is_zeroed { self.spread(builder, value, self.tables[3]) } else { Ok(value) }
    }
}
