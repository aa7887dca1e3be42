//! Translates tract's typed models, and the NNEF archives that tract writes, into plain qfuse operators.

mod einsum;
mod elementwise;
mod nnef;
mod node;
mod operators;
mod queries;
mod types;
mod view;

pub(crate) use nnef::{import_nnef, is_nnef};
pub use tract_nnef::prelude::TypedModel;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use node::Node;
use qfuse_fallback::contained;
use qfuse_ir::{Builder, Engine, Graph, Op, Origin, Port, Type};
use std::collections::{BTreeMap, HashMap};
use tract_nnef::prelude::{OutletId, TypedNode};
use view::View;

fn input(builder: &mut Builder, node: &TypedNode) -> Result<View> {
    let fact = &node.outputs[0].fact;
    let ty = Type::new(types::dtype(fact.datum_type)?, types::dims(&fact.shape)?);
    let value = builder.apply(Op::Input(Port { name: node.name.clone(), ty }), &[])?;
    View::whole(builder, value)
}

/// The model's symbols stay symbols. Its inputs are named as their nodes, and its outputs by their labels.
pub fn import(model: &TypedModel, engine: &dyn Engine) -> Result<Graph> {
    // Decluttering leaves far fewer operators to translate.
    let model = contained(|| model.clone().into_decluttered()).context("tract cannot simplify it")?;
    let (mut steps, mut unsupported) = (vec![], BTreeMap::<String, Vec<String>>::new());
    for node in model.eval_order()?.into_iter().filter(|&id| !model.inputs.contains(&id.into())) {
        let node = model.node(node);
        match operators::find(node) {
            Some(translate) => steps.push((node, translate)),
            None => unsupported.entry(node.op.name().into()).or_default().push(node.name.clone()),
        }
    }
    crate::refuse_unsupported(&unsupported)?;

    let (mut builder, mut views) = (Builder::new(engine), HashMap::<OutletId, View>::new());
    for &outlet in &model.inputs {
        let node = model.node(outlet.node);
        views.insert(outlet, input(&mut builder, node).with_context(|| format!("input '{}'", node.name))?);
    }
    for (position, (source, translate)) in (0..).zip(steps) {
        builder.origin = Origin { nodes: [(position, source.name.as_str().into())].into(), ..Origin::default() };
        let inputs = source.inputs.iter().map(|outlet| views[outlet].clone()).collect();
        let mut node = Node { builder: &mut builder, source, inputs };
        let view = translate(&mut node).and_then(|view| node.cast_to_declared(view));
        views.insert(source.id.into(), view.with_context(|| format!("node '{}' ({})", source.name, source.op.name()))?);
    }
    ensure!(!model.outputs.is_empty(), "it has no outputs");
    let output = |&outlet: &OutletId| {
        let name = model.outlet_label(outlet).unwrap_or(&model.node(outlet.node).name);
        views[&outlet].plain(&mut builder).map(|value| (name.to_string(), value))
    };
    let outputs: Vec<_> = model.outputs.iter().unique().map(output).try_collect()?;
    Ok(builder.finish(outputs))
}
