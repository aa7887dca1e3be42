//! What `If` and `Loop` do with their bodies.

use anyhow::{Context, Result, ensure};
use qfuse_ir::{Dim, Flag, Op, Tensor, TensorView, Type, show_shape};

fn number(view: TensorView) -> Result<i64> {
    ensure!(view.bytes.len() == view.dtype.size(), "a condition or count has shape {}", show_shape(view.shape));
    Ok(view.to_tensor().to_i64()[0])
}

/// `call` runs the body with some index on some inputs.
pub(crate) fn run(
    op: &Op,
    operands: &[Option<TensorView>],
    results: &[Type],
    mut call: impl FnMut(usize, &[TensorView]) -> Result<Vec<Tensor>>,
) -> Result<Vec<Tensor>> {
    let from = |first: usize| operands[first..].iter().flatten().copied();
    let Op::Loop { carried, .. } = *op else {
        let holds = number(operands[0].context("it has no condition")?)? != 0;
        return call(usize::from(!holds), &from(1).collect::<Vec<_>>());
    };
    let trips = operands[0].map_or(Ok(i64::MAX), number)?;
    let mut going = operands[1].map_or(Ok(1), number)? != 0;
    ensure!(
        operands[..2].iter().any(Option::is_some),
        "it has neither a trip count nor a condition, and would never end"
    );
    let mut state: Vec<Tensor> = from(2).take(carried).map(|view| view.to_tensor()).collect();
    let mut scans = vec![vec![]; results.len() - carried];
    for turn in 0..trips {
        if !going {
            break;
        }
        let control = [Tensor::scalar(turn), Tensor::scalar(Flag(1))];
        let mut inputs: Vec<_> = control.iter().chain(&state).map(Tensor::view).collect();
        from(2 + carried).for_each(|capture| inputs.push(capture));
        let mut outputs = call(0, &inputs)?.into_iter();
        // Without a condition operand, the body's is ignored.
        going = number(outputs.next().context("its body gives no condition")?.view())? != 0 || operands[1].is_none();
        state = outputs.by_ref().take(carried).collect();
        scans.iter_mut().zip(outputs).for_each(|(scan, element)| scan.push(element));
    }
    let stacked = scans.iter().zip(&results[carried..]).map(|(elements, ty)| stack(elements, ty));
    state.into_iter().map(Ok).chain(stacked).collect()
}

fn stack(elements: &[Tensor], ty: &Type) -> Result<Tensor> {
    let declared = || ty.shape.iter().flatten().skip(1).map(|size| Dim::size(size).unwrap_or(0)).collect();
    let shape: Vec<usize> = elements.first().map_or_else(declared, |first| first.shape().to_vec());
    ensure!(elements.iter().all(|element| element.shape() == shape), "a scan output changes its shape");
    let bytes = elements.iter().flat_map(Tensor::bytes).copied().collect();
    Tensor::from_bytes(ty.dtype, &[&[elements.len()], &shape[..]].concat(), bytes)
}
