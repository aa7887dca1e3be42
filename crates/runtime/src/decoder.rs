//! Decoding with a KV cache that stays inside and grows in place.

use crate::host::Host;
use crate::plan::Plan;
use crate::program::Program;
use crate::workspace::Workspace;
use crate::{Output, Session, inputs};
use anyhow::{Context, Result, ensure};
use qfuse_ir::{Dim, Op, Port, Tensor, TensorView};
use std::sync::Arc;

/// A past that the model takes, lengthens, shows only to attentions, and gives back.
struct Cache {
    input: usize,
    output: usize,
    step: usize,
}

fn caches(program: &Program) -> Vec<Cache> {
    let mut readers = vec![vec![]; program.types.len()];
    for step in &program.steps {
        let operands = step.operands.iter().enumerate().filter_map(|(position, value)| Some((position, (*value)?)));
        operands.for_each(|(position, value)| readers[value].push((&step.op, position)));
    }
    let inputs = &program.input_values;
    let reads_by_stride = |&(op, position): &(&Op, usize)| matches!((op, position), (Op::Attention(how), 1 | 2) if how.views[position].heads.is_none());
    let cache = |index: usize| {
        let step = Some(&program.steps[index]).filter(|step| matches!(step.op, Op::Heads(_)))?;
        let (past, present) = (step.operands[3]?, step.results.start);
        let is_private = readers[past].len() == 1
            && readers[present].iter().all(reads_by_stride)
            && !program.output_values.contains(&past);
        let output = program.output_values.iter().position(|&value| value == present).filter(|_| is_private)?;
        Some(Cache { input: inputs.iter().position(|&value| value == past)?, output, step: index })
    };
    (0..program.steps.len()).filter_map(cache).collect()
}

/// One stream of decoding. It takes the model's inputs less its past, and gives its outputs less its present.
pub struct Decoder {
    session: Arc<Session>,
    workspace: Workspace,
    plan: Arc<Plan>,
    caches: Vec<Cache>,
    inputs: Vec<Port>,
    outputs: Vec<Port>,
    /// The shape of each cache. Empty until the first step.
    shapes: Vec<Vec<usize>>,
}

impl Decoder {
    pub fn new(session: Arc<Session>) -> Result<Self> {
        let Host { program, threads, .. } = session.host()?;
        let caches = caches(program);
        ensure!(
            !caches.is_empty(),
            "the model has no KV cache that goes from an input straight to fused attentions and an output"
        );
        let inputs = (0..program.inputs.len()).filter(|&input| caches.iter().all(|cache| cache.input != input));
        let is_cached = |output: usize| {
            caches.iter().any(|cache| program.output_values[cache.output] == program.output_values[output])
        };
        let outputs: Vec<usize> = (0..program.outputs.len()).filter(|&output| !is_cached(output)).collect();
        Ok(Self {
            workspace: Workspace::new(program, threads),
            plan: Arc::new(Plan::with_caches(
                program,
                &outputs,
                &caches.iter().map(|cache| cache.step).collect::<Vec<_>>(),
            )),
            inputs: inputs.map(|input| program.inputs[input].clone()).collect(),
            outputs: outputs.into_iter().map(|output| program.outputs[output].clone()).collect(),
            shapes: vec![],
            caches,
            session,
        })
    }

    pub fn inputs(&self) -> &[Port] {
        &self.inputs
    }

    pub fn outputs(&self) -> &[Port] {
        &self.outputs
    }

    /// How many tokens the cache holds.
    pub fn tokens(&self) -> usize {
        self.shapes.first().map_or(0, |shape| shape[shape.len() - 2])
    }

    /// Forgets all but the first `tokens`. After 0, the next step may have another batch size.
    pub fn truncate(&mut self, tokens: usize) {
        let lengths = self.shapes.iter_mut().filter_map(|shape| shape.iter_mut().nth_back(1));
        lengths.for_each(|length| *length = tokens.min(*length));
        self.shapes.retain(|_| tokens > 0);
    }

    /// Runs the model on new tokens and keeps their keys and values. A step that fails leaves the cache as it was.
    pub fn step(&mut self, inputs: &[(&str, TensorView)]) -> Result<Vec<Tensor>> {
        let mut tensors = vec![];
        self.step_with(inputs, |output| tensors.push(output.into_tensor()))?;
        Ok(tensors)
    }

    /// Like [`Self::step`], but passes each output to `take`.
    pub fn step_with(&mut self, inputs: &[(&str, TensorView)], take: impl FnMut(Output)) -> Result<()> {
        let (program, given) = (&self.session.host()?.program, inputs::bind(&self.inputs, inputs)?);
        let past_shape = |(index, cache): (usize, &Cache)| {
            let Port { name, ty } = &program.inputs[cache.input];
            let (declared, held) = (ty.shape.as_deref().unwrap_or_default(), self.shapes.get(index));
            let size = |(axis, size): (usize, &Dim)| match axis + 2 == declared.len() {
                true => Some(held.map_or(0, |held| held[axis])),
                false => size.size().or_else(|| Some(inputs::symbol(&self.inputs, &given, size.as_symbol()?)?.1)),
            };
            let shape: Option<Vec<usize>> = declared.iter().enumerate().map(size).collect();
            let shape = shape.with_context(|| format!("the other inputs do not give the shape of '{name}'"))?;
            ensure!(
                held.is_none_or(|held| *held == shape),
                "the batch size differs from the cache's; truncate it to 0 first"
            );
            Ok(shape)
        };
        let pasts = self.caches.iter().enumerate().map(past_shape).collect::<Result<Vec<_>>>()?;
        let mut given = given.into_iter();
        let view = |(input, port): (usize, &Port)| match self.caches.iter().position(|cache| cache.input == input) {
            Some(cache) => Some(TensorView { dtype: port.ty.dtype, shape: &pasts[cache], bytes: &[] }),
            None => given.next(),
        };
        let all: Vec<TensorView> = program.inputs.iter().enumerate().filter_map(view).collect();
        self.workspace.run(program, &self.plan, &all, None, take)?;
        self.shapes = self
            .caches
            .iter()
            .map(|cache| self.workspace.shape(program.steps[cache.step].results.start).to_vec())
            .collect();
        Ok(())
    }
}
