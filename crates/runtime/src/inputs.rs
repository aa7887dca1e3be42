//! Checks a call's arrays against the model's inputs.

use anyhow::{Context, Result, anyhow, ensure};
use itertools::Itertools;
use qfuse_ir::{Cause, Dim, Port, Shape, TensorView, Type, show_shape};
use smallvec::SmallVec;

pub(crate) type Inputs<'a> = SmallVec<[TensorView<'a>; 8]>;

/// Puts the arrays in the order of `ports`.
pub(crate) fn bind<'a>(ports: &[Port], given: &[(&str, TensorView<'a>)]) -> Result<Inputs<'a>> {
    let expected = || ports.iter().map(|port| &port.name).format("', '");
    if let Some((name, _)) = given.iter().find(|(name, _)| ports.iter().all(|port| port.name != *name)) {
        return Err(
            Cause::Input((*name).into()).tag(anyhow!("the model has no input '{name}'; it takes '{}'", expected()))
        );
    }
    let mut inputs = Inputs::new();
    for port in ports {
        let found = given.iter().find(|(name, _)| *name == port.name);
        let found =
            found.with_context(|| format!("input '{}' is missing; the model takes '{}'", port.name, expected()));
        let checked = found.and_then(|&(_, view)| {
            inputs.push(view);
            check(port, view, ports, &inputs).with_context(|| format!("input '{}'", port.name))
        });
        checked.map_err(|error| Cause::Input(port.name.clone()).tag(error))?;
    }
    Ok(inputs)
}

/// Checks arrays that are in the order of `ports` already.
pub(crate) fn check_all(ports: &[Port], inputs: &[TensorView]) -> Result<()> {
    let check = |(port, view): (&Port, &TensorView)| {
        check(port, *view, ports, inputs).with_context(|| format!("'{}'", port.name))
    };
    ports.iter().zip(inputs).try_for_each(check)
}

/// Whether an array has a type's element type, its rank and its fixed sizes.
pub(crate) fn fits(ty: &Type, view: TensorView) -> bool {
    let has_size = |(dim, &size): (&Dim, &usize)| dim.size().is_none_or(|fixed| fixed == size);
    let has_shape = |shape: &Shape| shape.len() == view.shape.len() && shape.iter().zip(view.shape).all(has_size);
    ty.dtype == view.dtype && ty.shape.as_ref().is_none_or(has_shape)
}

fn check(port: &Port, view: TensorView, ports: &[Port], bound: &[TensorView]) -> Result<()> {
    let (got, wanted) = (view.dtype.onnx_name(), port.ty.dtype.onnx_name());
    ensure!(got == wanted, "it has type {got}, but the model takes {wanted}");
    view.check_size()?;
    ensure!(view.bytes.as_ptr().addr().is_multiple_of(view.dtype.size()), "its data is not aligned for its type");
    let Some(shape) = &port.ty.shape else { return Ok(()) };
    ensure!(fits(&port.ty, view), "it has shape {}, but the model takes {}", show_shape(view.shape), show_shape(shape));
    for (dim, &size) in shape.iter().zip(view.shape) {
        if let Some((first, earlier)) = dim.as_symbol().and_then(|name| symbol(ports, bound, name)) {
            ensure!(
                size == earlier,
                "its axis '{dim}' has size {size}, but in input '{}' it has {earlier}",
                first.name
            );
        }
    }
    Ok(())
}

/// The first input that has an axis of this name, and that axis's size.
pub fn symbol<'a>(ports: &'a [Port], inputs: &[TensorView], name: &str) -> Option<(&'a Port, usize)> {
    ports.iter().zip(inputs).find_map(|(port, view)| {
        let axis =
            port.ty.shape.as_ref()?.iter().position(|dim| dim.as_symbol().is_some_and(|symbol| &**symbol == name))?;
        Some((port, *view.shape.get(axis)?))
    })
}
