//! Builds graphs that are simple from the start: constants and shape arithmetic are folded, identities vanish, and
//! equal nodes are shared.

use crate::allowance::Allowance;
use crate::op::{Bodies, Sizes};
use crate::{DType, Dim, Element, Graph, NodeId, Op, Operands, Origin, Shape, Tensor, Type};
use crate::{Value, Values, fold, with_element};
use anyhow::{Context, Result};
use itertools::Itertools;
use smallvec::smallvec;
use std::{cell::RefCell, collections::HashMap, rc::Rc};

/// Folding may make a constant this much larger than its operands. Anything more is computed in each call.
const MOST_FOLDED_GROWTH: usize = 1 << 20;

/// A graph ready to be called on its inputs, by name.
pub type Prepared<'a> = Box<dyn Fn(&[(String, Tensor)]) -> Result<Vec<Tensor>> + 'a>;

/// Runs graphs for the stages that need values, which therefore do not depend on any back end.
pub trait Engine {
    fn prepare(&self, graph: &Graph) -> Result<Prepared<'_>>;
}

pub struct Builder<'a> {
    graph: Graph,
    engine: &'a dyn Engine,
    shared: HashMap<(Op, Operands), Values>,
    allowance: Rc<RefCell<Allowance>>,
    /// For images that are a transpose away from having their channels last, that form.
    pub(crate) sources: HashMap<Value, Value>,
    /// Given to the nodes that are added.
    pub origin: Origin,
    /// Off until fusion is over, so that rules can still reach the codes of quantized weights.
    pub folds_dequantize: bool,
}

impl std::ops::Deref for Builder<'_> {
    type Target = Graph;

    fn deref(&self) -> &Graph {
        &self.graph
    }
}

impl<'a> Builder<'a> {
    pub fn new(engine: &'a dyn Engine) -> Self {
        Self {
            graph: Graph::default(),
            engine,
            shared: HashMap::new(),
            allowance: Rc::default(),
            sources: HashMap::new(),
            origin: Origin::default(),
            folds_dequantize: false,
        }
    }

    /// A builder for a graph inside this one. The two share one limit on folding.
    pub fn nested(&self) -> Self {
        Self { allowance: self.allowance.clone(), ..Self::new(self.engine) }
    }

    pub fn finish(mut self, outputs: Vec<(String, Value)>) -> Graph {
        self.graph.outputs = outputs;
        self.graph.pruned()
    }

    /// Adds a node, or finds something simpler with the same results. Operands left off at the end are absent.
    pub fn add(&mut self, op: Op, operands: &[Option<Value>]) -> Result<Values> {
        let operands: Operands = operands.iter().copied().pad_using(op.arity().unwrap_or(0), |_| None).collect();
        let key = (op, operands);
        if let Some(values) = self.shared.get(&key).cloned() {
            if self.graph[values[0].node].op.is_kernel() && self.graph[values[0].node].op == key.0 {
                self.graph.origin_mut(values[0].node).absorb(&self.origin);
            }
            return Ok(values);
        }
        let values = self.simplified(&key.0, &key.1)?;
        self.shared.insert(key, values.clone());
        Ok(values)
    }

    fn simplified(&mut self, op: &Op, operands: &Operands) -> Result<Values> {
        let mut types = self.graph.infer(op, operands)?;
        let present = operands.iter().flatten().copied().collect_vec();
        let Some(&first) = present.first() else {
            if let Op::Constant(tensor) = op {
                self.allowance.borrow_mut().earn(tensor);
            }
            let origin = if op.is_kernel() { self.origin.clone() } else { Origin::default() };
            return Ok(self.graph.append(op.clone(), operands, types, origin));
        };
        let result = &types[0];
        let is_identity = match op {
            Op::Reshape | Op::Expand | Op::Slice { step: 1, .. } => result.same_shape(&self[first]),
            Op::Cast(to) => *to == self[first].dtype,
            Op::Transpose(order) => order.is_sorted(),
            Op::Concat(_) => present.len() == 1,
            Op::Reduce { axes, .. } => axes.is_empty(),
            _ => false,
        };
        if is_identity {
            return Ok(smallvec![first]);
        }
        if let Some(values) = self.before_transpose(op, operands)? {
            return Ok(values);
        }
        if let Some(values) = self.folded(op, operands, &types)? {
            return Ok(values);
        }
        let elements = fold::elements(op, &present.iter().map(|&value| &self[value]).collect_vec(), result);
        if let Some(elements) = elements.as_ref().filter(|elements| elements.iter().all(Dim::is_known)) {
            let scalar = result.shape.as_ref().is_some_and(Shape::is_empty);
            return Ok(smallvec![self.integers(Sizes { dtype: result.dtype, scalar, elements: elements.clone() })?]);
        }
        if let (Op::Reshape, Some(shape)) =
            (op, result.known_shape().filter(|shape| shape.iter().all(Dim::never_negative)))
        {
            // Spelling the target out lets a reshape skip the one before it, and equal reshapes be shared.
            let source = if self[first.node].op == Op::Reshape { self.operands(first.node)[0] } else { Some(first) };
            let plain = [source, Some(self.sizes(shape.to_vec())?)];
            if plain != operands[..] {
                return self.add(Op::Reshape, &plain);
            }
        }
        types[0].elements = elements;
        Ok(self.graph.append(op.clone(), operands, types, self.origin.clone()))
    }

    /// Evaluates a node whose operands are all constants.
    fn folded(&mut self, op: &Op, operands: &Operands, types: &[Type]) -> Result<Option<Values>> {
        let constants: Option<Vec<&Tensor>> = operands.iter().flatten().map(|&value| self.constant(value)).collect();
        let (Some(constants), Some(shape)) = (constants, types[0].fixed_shape()) else { return Ok(None) };
        let most = constants.iter().map(|tensor| tensor.count()).sum::<usize>() + MOST_FOLDED_GROWTH;
        let taps = if let Op::Pool { window, .. } = op { window.taps() } else { 1 };
        let work = shape.iter().product::<usize>().saturating_mul(taps);
        if work > most || *op == Op::Dequantize && !self.folds_dequantize || !op.bodies().is_empty() {
            return Ok(None);
        }
        let tensors = if *op == Op::Reshape {
            vec![constants[0].reshaped(&shape)?]
        } else {
            self.allowance.borrow_mut().spend(work)?;
            let mut alone = Graph::default();
            let mut copy =
                |node: NodeId| alone.add(self[node].op.clone(), &[], Origin::default()).map(|values| values[0]);
            let copies: Operands =
                operands.iter().map(|value| value.map(|value| copy(value.node)).transpose()).try_collect()?;
            let results = alone.append(op.clone(), &copies, types.to_vec(), Origin::default());
            alone.outputs = results.into_iter().map(|value| (String::new(), value)).collect();
            let results = self.engine.prepare(&alone)?(&[])?;
            constants.into_iter().for_each(Tensor::release_pages);
            results
        };
        tensors.into_iter().map(|tensor| self.made(0, || Ok(tensor))).collect::<Result<_>>().map(Some)
    }

    /// Adds a constant that the model does not hold, if the limit on folding has room for this many elements.
    pub fn made(&mut self, elements: usize, make: impl FnOnce() -> Result<Tensor>) -> Result<Value> {
        self.allowance.borrow_mut().spend(elements)?;
        let tensor = make()?;
        self.allowance.borrow_mut().note(&tensor);
        self.tensor(tensor)
    }

    /// Adds a node with all its operands present, and gives its first result.
    pub fn apply(&mut self, op: Op, operands: &[Value]) -> Result<Value> {
        Ok(self.add(op, &operands.iter().copied().map(Some).collect::<Operands>())?[0])
    }

    pub fn tensor(&mut self, tensor: Tensor) -> Result<Value> {
        self.apply(Op::Constant(tensor), &[])
    }

    pub fn scalar(&mut self, dtype: DType, value: f64) -> Result<Value> {
        self.tensor(with_element!(dtype, |T| Tensor::scalar(T::from_f64(value))))
    }

    /// A constant, if every size is a number.
    pub fn integers(&mut self, sizes: Sizes) -> Result<Value> {
        let Some(fixed) = sizes.elements.iter().map(Dim::fixed).collect::<Option<Vec<i64>>>() else {
            return self.apply(Op::Sizes(sizes), &[]);
        };
        let shape = if sizes.scalar { vec![] } else { vec![fixed.len()] };
        self.tensor(with_element!(sizes.dtype, |T| Tensor::new(&shape, fixed.into_iter().map(T::from_i64).collect())))
    }

    /// A vector of known sizes.
    pub fn sizes(&mut self, elements: impl IntoIterator<Item = impl Into<Dim>>) -> Result<Value> {
        self.integers(Sizes {
            dtype: DType::I64,
            scalar: false,
            elements: elements.into_iter().map(Into::into).collect(),
        })
    }

    /// Copies `graph` node by node, and gives the copies of its outputs.
    /// `replace` is given each old node with its new operands, and builds its results.
    pub fn copy(
        &mut self,
        graph: &Graph,
        mut replace: impl FnMut(&mut Self, NodeId, &[Option<Value>]) -> Result<Values>,
    ) -> Result<Vec<(String, Value)>> {
        let mut results: Vec<Values> = vec![];
        for node in graph.nodes() {
            let moved = |value: Value| results[value.node.index()][value.result];
            let operands: Operands = graph.operands(node).into_iter().map(|operand| operand.map(moved)).collect();
            self.origin = graph[node].origin.clone();
            results.push(replace(self, node, &operands).with_context(|| graph[node].origin.describe(&graph[node].op))?);
        }
        Ok(graph
            .outputs
            .iter()
            .map(|(name, value)| (name.clone(), results[value.node.index()][value.result]))
            .collect())
    }

    /// A [`Self::copy`] as a graph of its own.
    pub fn rebuild(
        mut self,
        graph: &Graph,
        replace: impl FnMut(&mut Self, NodeId, &[Option<Value>]) -> Result<Values>,
    ) -> Result<Graph> {
        let outputs = self.copy(graph, replace)?;
        Ok(self.finish(outputs))
    }
}

impl Op {
    /// This operator with `pass` applied to the graphs inside it, if it has any.
    pub fn map_graphs(&self, pass: impl FnMut(&Graph) -> Result<Graph>) -> Result<Self> {
        let mut op = self.clone();
        if let Self::If(bodies) | Self::Loop { body: bodies, .. } = &mut op {
            *bodies = Bodies(bodies.0.iter().map(pass).try_collect()?);
        }
        Ok(op)
    }
}

impl Graph {
    /// Folds what was left for fusion to see: dequantized constants that no integer kernel took.
    pub fn finished(&self, engine: &dyn Engine) -> Result<Self> {
        let builder = Builder { folds_dequantize: true, ..Builder::new(engine) };
        builder.rebuild(self, |builder, node, operands| {
            builder.add(self[node].op.map_graphs(|graph| graph.finished(engine))?, operands)
        })
    }
}
