//! tract's `EinSum` of two operands as a matrix product: `[batch.., rows.., depth]` times `[batch.., depth, columns]`.

use super::node::Node;
use super::queries::are_probabilities;
use super::view::{View, runs, with_shape};
use anyhow::{Result, bail, ensure};
use itertools::Itertools;
use qfuse_ir::{Dim, Op};
use tract_nnef::tract_core::ops::einsum::EinSum;

/// One letter of the expression.
struct Letter {
    /// Its place in the left and in the right operand, unless it has size 1 there.
    places: [Option<usize>; 2],
    output: Option<usize>,
    /// The sizes that are merged in it.
    factors: Vec<Dim>,
    role: Role,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Role {
    Batch,
    Row,
    Depth,
    Column,
}

/// Whether to swap the operands. The rules expect weights on the right, probabilities on the left, and keys in the
/// columns of the scores, which is the output's last axis.
fn swaps(n: &Node, op: &EinSum) -> bool {
    let last = op.axes.iter_all_axes().max_by_key(|axis| axis.outputs[0].first());
    let leftness = |side: usize| {
        let value = n.inputs[side].value;
        let has_columns = last.is_some_and(|axis| !axis.inputs[side].is_empty());
        (n.builder.constant(value).is_none(), are_probabilities(n.builder, value), !has_columns)
    };
    leftness(1) > leftness(0)
}

/// The letters in the order of their roles, without those of size 1.
fn letters(n: &Node, op: &EinSum, sides: [usize; 2]) -> Result<Vec<Letter>> {
    let factors = [n.inputs[sides[0]].factors(n.builder)?, n.inputs[sides[1]].factors(n.builder)?];
    let mut letters = vec![];
    for axis in op.axes.iter_all_axes() {
        ensure!(axis.inputs.iter().chain(&axis.outputs).all(|at| at.len() < 2), "diagonals are not supported");
        let sizes = |side: usize, at: usize| &factors[side][at];
        let place = |side: usize| axis.inputs[sides[side]].first().filter(|&&at| !Dim::product(sizes(side, at)).is(1));
        let (places, output) = ([place(0).copied(), place(1).copied()], axis.outputs[0].first().copied());
        let finest = (0..2).filter_map(|side| Some(sizes(side, places[side]?))).max_by_key(|sizes| sizes.len());
        let Some(factors) = finest.cloned() else { continue };
        let role = match (places, output) {
            ([Some(_), Some(_)], Some(_)) => Role::Batch,
            ([Some(_), Some(_)], None) => Role::Depth,
            ([Some(_), None], Some(_)) => Role::Row,
            (_, Some(_)) => Role::Column,
            _ => bail!("a sum over one operand's axis alone is not supported"),
        };
        letters.push(Letter { places, output, factors, role });
    }
    // Within a role, the order in which an operand holds them needs no transposing.
    let held = |letter: &Letter| (0..2).find_map(|side| n.inputs[sides[side]].axes[letter.places[side]?].first());
    letters.sort_by_key(|letter| (letter.role, held(letter).copied()));
    Ok(letters)
}

pub(super) fn einsum(n: &mut Node) -> Result<View> {
    let op = n.op::<EinSum>()?;
    let sides = if swaps(n, op) { [1, 0] } else { [0, 1] };
    let letters = letters(n, op, sides)?;
    let sizes = |role| {
        letters.iter().filter(|letter| letter.role == role).flat_map(|letter| letter.factors.clone()).collect_vec()
    };
    let (batch, mut rows) = (sizes(Role::Batch), sizes(Role::Row));
    let (depth, columns) = (Dim::product(&sizes(Role::Depth)), Dim::product(&sizes(Role::Column)));
    if rows.is_empty() {
        rows.push(Dim::Fixed(1));
    }
    // All but the last of the rows' axes broadcast.
    let spread = vec![Dim::Fixed(1); if batch.is_empty() { 0 } else { rows.len() - 1 }];
    let shapes = [[batch.clone(), rows, vec![depth.clone()]].concat(), [batch, spread, vec![depth, columns]].concat()];
    let mut operands = vec![];
    for (side, shape) in shapes.into_iter().enumerate() {
        let order = letters.iter().filter_map(|letter| letter.places[side]);
        operands.push(n.widened(sides[side])?.arranged(n.builder, order, shape)?);
    }
    let product = n.builder.apply(Op::Matmul, &operands)?;

    let kept = letters.iter().filter_map(|letter| Some((letter.output?, &letter.factors))).collect_vec();
    let mut axes = vec![vec![]; n.source.outputs[0].fact.rank()];
    for ((output, _), run) in kept.iter().zip(runs(kept.iter().map(|(_, factors)| factors.len()))) {
        axes[*output] = run;
    }
    let shape = kept.into_iter().flat_map(|(_, factors)| factors.clone()).collect();
    Ok(View { value: with_shape(n.builder, product, shape)?, axes })
}
