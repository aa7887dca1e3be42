//! The shapes of the fused operators.

use super::shape::{
    Known, ONE, agree, agree_all, broadcast, fits_within, is_permutation, joined, matmul, split_last, split_matrix,
};
use crate::fused::{Attention, Form, Norm, View};
use crate::{Dim, NormKind, Shape};
use anyhow::{Context, Result, bail, ensure};

/// With more, the count of repeated heads could overflow, and an unknown size agrees with any other.
const MOST_IN_GROUP: usize = 1 << 16;

/// Checks an operand that has one entry for each position along a last axis of `width`.
pub(super) fn per_column(operand: Option<Known>, width: &Dim, what: &str) -> Result<()> {
    operand.map_or(Ok(()), |operand| agree_all(operand.shape, std::slice::from_ref(width), what))
}

/// Checks an operand that has one entry, or one for each row of `of`.
fn per_row(operand: Option<Known>, of: &[Dim], what: &str) -> Result<()> {
    match operand {
        Some(Known { shape, .. }) if shape.len() > of.len() || shape.iter().any(|size| !size.is(1)) => {
            agree_all(shape, &joined(split_last(of)?.1, [&ONE]), what)
        }
        _ => Ok(()),
    }
}

pub(super) fn lookup(operands: &[Option<Known>]) -> Result<Shape> {
    let [Some(table), indices, scale, zero] = *operands else { bail!("a lookup needs its table") };
    per_row(scale, table.shape, "the table's scale").and(per_row(zero, table.shape, "the table's zero point"))?;
    let Some(indices) = indices else { return Ok(table.shape.into()) };
    let [_, width] = table.shape else { bail!("a table has rank 2") };
    Ok(joined(indices.shape, [width]))
}

pub(super) fn norm(
    terms: impl Iterator<Item = Result<Shape>>,
    weight: Option<Known>,
    shift: Option<Known>,
) -> Result<Shape> {
    let mut sum = Shape::new();
    for term in terms {
        let term = term?;
        let width = split_last(&term)?.0;
        agree(width, sum.last().unwrap_or(width), "the widths of the terms")?;
        per_column(weight, width, "the weight").and(per_column(shift, width, "the shift"))?;
        sum = broadcast(&sum, &term)?;
    }
    Ok(sum)
}

/// The shape of what a norm makes of its sum.
pub(super) fn gated(how: &Norm, mut sum: Shape) -> Result<Shape> {
    if let (NormKind::SiluMul, Some(width)) = (how.kind, sum.last_mut()) {
        *width = width.divided_by(&Dim::Fixed(2)).context("its rows do not have two equal halves")?;
    }
    Ok(sum)
}

fn viewed(view: &View, index: usize, source: &[Dim]) -> Result<Shape> {
    let rank = source.len() + usize::from(view.heads.is_some());
    ensure!(is_permutation(&view.order, rank) && view.is_readable(index), "operand {index} cannot be read by head");
    if let Some(heads) = view.heads {
        let end = &Dim::from(heads.first_column) + &Dim::product(&[heads.count.into(), heads.width.into()]);
        ensure!((split_last(source)?.0 - &end).never_negative(), "operand {index} is too narrow for its heads");
    }
    let mut shape = view.arrange(source, |heads| [heads.count.into(), heads.width.into()]);
    if view.group != 1 {
        ensure!((1..=MOST_IN_GROUP).contains(&view.group), "operand {index} has groups of {} heads", view.group);
        let heads = shape.iter_mut().nth_back(2).context("there are no heads to repeat")?;
        *heads = &*heads * &view.group.into();
    }
    Ok(shape)
}

pub(super) fn attention(
    how: &Attention,
    sources: [&[Dim]; 3],
    mask: Option<Known>,
    scales: &[Option<Known>],
) -> Result<Shape> {
    let [q, k, v] = [0, 1, 2].map(|index| viewed(&how.views[index], index, sources[index]));
    let (q, k, v) = (q?, k?, v?);
    let mut scores = matmul(&q, &k)?;
    if let Some(mask) = mask {
        let masked = broadcast(&scores, mask.shape)?;
        agree_all(&masked[masked.len() - 2..], &scores[scores.len() - 2..], "a masked head of scores")?;
        scores = masked;
    }
    for (scale, tensor) in scales.iter().zip([&q, &k, &v, &scores]) {
        scale.map_or(Ok(()), |scale| fits_within(scale.shape, tensor, "a scaled tensor"))?;
    }
    let out = matmul(&scores, &v)?;
    match &out[..] {
        [batch @ .., heads, queries, width] if how.merge_heads => Ok(joined(batch, [queries, &(heads * width)])),
        _ if how.merge_heads => bail!("there are no heads to merge"),
        _ => Ok(out),
    }
}

/// The shape of something with one entry for each image of a batch.
pub(super) fn per_image(images: &[Dim]) -> Shape {
    images.iter().enumerate().map(|(axis, size)| if axis == 0 { size.clone() } else { ONE }).collect()
}

pub(super) fn linear(form: Form, x: &[Dim], weights: &[Dim], operands: &[Option<Known>]) -> Result<Shape> {
    let each = |indices: [usize; 2], check: &dyn Fn(Known) -> Result<()>| {
        indices.iter().filter_map(|&index| operands[index]).try_for_each(check)
    };
    let shape = match (form, weights) {
        (Form::Matrix, _) => matmul(x, weights)?,
        (Form::Nibbles, [depth, columns]) => {
            let groups = depth.divided_by(&crate::NIBBLE_GROUP.into()).context("its rows are not whole groups")?;
            operands[7].map_or(Ok(()), |multipliers| {
                agree_all(multipliers.shape, &[groups, columns.clone()], "the multipliers")
            })?;
            matmul(x, weights)?
        }
        (Form::Transposed, [columns, depth]) => matmul(x, &[depth.clone(), columns.clone()])?,
        (Form::Convolution(how), _) => how.over(x, weights)?,
        (Form::Blocks, [blocks, _, columns]) if blocks.size() > Some(0) => {
            let (tokens, own_blocks, size) = split_matrix(x)?;
            agree_all(&[own_blocks.clone(), size.clone()], &weights[..2], "a row of blocks")?;
            each([4, 5], &|scales| {
                agree_all(scales.shape, &joined(tokens, [blocks, &ONE]), "the scale of the blocks")
            })?;
            each([6, 7], &|scales| {
                agree_all(scales.shape, &[blocks.clone(), ONE, columns.clone()], "the scale of the blocks")
            })?;
            joined(tokens, [columns])
        }
        _ => bail!("its weights do not have the rank of its form"),
    };
    let (columns, rows) = split_last(&shape)?;
    if form != Form::Blocks {
        let rows = if let Form::Convolution(_) = form { per_image(x) } else { joined(rows, [&ONE]) };
        each([4, 5], &|scales| fits_within(scales.shape, &rows, "an activation scale"))?;
        each([6, if form == Form::Nibbles { 6 } else { 7 }], &|scales| {
            per_column(Some(scales), columns, "a weight scale")
        })?;
    }
    per_column(operands[2], columns, "the bias")?;
    operands[3].map_or(Ok(()), |residual| agree_all(residual.shape, &shape, "the residual"))?;
    Ok(shape)
}

pub(super) fn heads(view: &View, source: &[Dim], operands: &[Option<Known>]) -> Result<Shape> {
    let new = viewed(view, 0, source)?;
    let (batch, tokens, width) = split_matrix(&new)?;
    for factors in operands[1..3].iter().flatten() {
        ensure!(width.divided_by(&Dim::Fixed(2)).is_some(), "its heads do not have two equal halves");
        agree(split_last(factors.shape)?.0, width, "the widths of heads and angles").and(fits_within(
            factors.shape,
            &new,
            "the rotated heads",
        ))?;
    }
    let Some(past) = operands[3] else { return Ok(new) };
    let before = split_matrix(past.shape)?.1;
    agree_all(past.shape, &joined(batch, [before, width]), "the past")?;
    Ok(joined(batch, [&(before + tokens), width]))
}
