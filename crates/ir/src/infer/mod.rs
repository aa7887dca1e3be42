//! Type inference, which is also the verifier. The runtime calls [`shapes`] again with the sizes of each call, so a
//! kernel never meets operands that do not fit, whatever was assumed about symbols.

mod dtype;
mod fused;
mod shape;

pub use shape::{Known, Shapes, broadcast, shapes, slice_bounds};

use crate::{Dim, Graph, Op, Shape, Type};
use anyhow::{Result, ensure};
use itertools::Itertools;

/// The types of a node's results.
pub fn types(op: &Op, operands: &[Option<&Type>]) -> Result<Vec<Type>> {
    ensure!(op.arity().is_none_or(|arity| arity == operands.len()), "it has {} operands", operands.len());
    let dtypes = dtype::dtypes(op, &operands.iter().map(|operand| operand.map(|ty| ty.dtype)).collect_vec())?;
    let types = match op {
        Op::Input(port) => vec![Type { elements: None, ..port.ty.clone() }],
        Op::Constant(tensor) => vec![Type::of(tensor)],
        Op::Sizes(sizes) => {
            ensure!(!sizes.scalar || sizes.elements.len() == 1, "a scalar has one element");
            let shape = (!sizes.scalar).then_some(sizes.elements.len());
            vec![Type { elements: Some(sizes.elements.clone()), ..Type::new(sizes.dtype, shape) }]
        }
        Op::If(bodies) => {
            let outputs = output_types(&bodies.0[0]).zip(output_types(&bodies.0[1]));
            outputs.map(|(then, otherwise)| either(then, otherwise)).collect()
        }
        Op::Loop { body, carried } => {
            let result = |(index, ty): (usize, &Type)| match operands.get(2 + index).copied().flatten() {
                Some(initial) if index < *carried => either(initial, ty),
                _ => {
                    let stacked = |shape: Shape| [Dim::Unknown].into_iter().chain(shape).collect();
                    Type { dtype: ty.dtype, shape: either(ty, ty).shape.map(stacked), elements: None }
                }
            };
            output_types(&body.0[0]).skip(1).enumerate().map(result).collect()
        }
        Op::Foreign(foreign) => foreign.results.clone(),
        _ => {
            let known = operands.iter().map(|operand| match operand {
                Some(ty) => Some(Some(Known { shape: ty.shape.as_ref()?, elements: ty.elements.as_deref() })),
                None => Some(None),
            });
            let shapes = known.collect::<Option<Vec<_>>>().map(|known| shapes(op, &known)).transpose()?.flatten();
            let shape = |index: usize| shapes.as_ref().map(|shapes| shapes[index].clone());
            dtypes
                .iter()
                .enumerate()
                .map(|(index, &dtype)| Type { dtype, shape: shape(index), elements: None })
                .collect()
        }
    };
    ensure!(!types.is_empty(), "it has no results");
    types.iter().try_for_each(Type::check)?;
    Ok(types)
}

/// What holds for a value that has one of two types. A branch's symbols mean nothing outside it.
fn either(a: &Type, b: &Type) -> Type {
    let common = |(a, b): (&Dim, &Dim)| if a == b && a.fixed().is_some() { a.clone() } else { Dim::Unknown };
    let shapes = a.shape.as_ref().zip(b.shape.as_ref()).filter(|(a, b)| a.len() == b.len());
    Type { dtype: a.dtype, shape: shapes.map(|(a, b)| a.iter().zip(b).map(common).collect()), elements: None }
}

fn output_types(graph: &Graph) -> impl Iterator<Item = &Type> {
    graph.outputs.iter().map(|(_, value)| &graph[*value])
}
