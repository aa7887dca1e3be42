//! The combinations on which tract fails or is wrong, by operator.

use crate::rule::Candidate;
use anyhow::{Result, ensure};
use itertools::Itertools;

pub(crate) fn modulo(node: &Candidate) -> Result<()> {
    ensure!(node.is_set("fmod"), "it rounds its quotient down");
    Ok(())
}

pub(crate) fn einsum(node: &Candidate) -> Result<()> {
    let terms = node.text("equation").split(|&byte| byte == b',' || byte == b'>');
    let has_diagonal =
        terms.into_iter().any(|term| !term.iter().filter(|byte| byte.is_ascii_alphabetic()).all_unique());
    ensure!(!has_diagonal || node.operand(1).is_none(), "it takes a diagonal and has several operands");
    Ok(())
}

/// The default axis moved from 1 to -2 in opset 20.
pub(crate) fn dft(node: &Candidate) -> Result<()> {
    ensure!(node.shape(0).is_none_or(|shape| shape.len() >= 2), "its input has fewer than two axes");
    let has_axis = node.attribute("axis").is_some() || node.operand(2).is_some();
    ensure!(has_axis || node.shape(0).is_some_and(|shape| shape.len() == 3), "it names no axis");
    Ok(())
}

pub(crate) fn grid_sample(node: &Candidate) -> Result<()> {
    let is_cubic = node.text("mode").ends_with(b"cubic");
    ensure!(!is_cubic || node.text("padding_mode") != b"border", "it is cubic with border padding");
    Ok(())
}

pub(crate) fn non_max_suppression(node: &Candidate) -> Result<()> {
    let is_scalar = |index| node.shape(index).is_some_and(|shape| shape.is_empty());
    ensure!(!(2..5).any(is_scalar), "its limits are scalars, not vectors of one element");
    Ok(())
}

pub(crate) fn average_pool(node: &Candidate) -> Result<()> {
    let is_dilated = node.ints("dilations").iter().any(|&dilation| dilation != 1);
    let is_miscounted = is_dilated && node.is_set("ceil_mode") && node.is_set("count_include_pad");
    ensure!(!is_miscounted, "it has dilations, ceil_mode and count_include_pad together");
    Ok(())
}

/// tract crops to an `output_shape` from other sides than the specification does.
pub(crate) fn conv_transpose(node: &Candidate) -> Result<()> {
    let has = |name| node.ints(name).iter().any(|&entry| entry != 0);
    ensure!(
        !(has("output_padding") && node.text("auto_pad").starts_with(b"SAME")),
        "it has output_padding and auto_pad"
    );
    ensure!(!(has("output_shape") && has("pads")), "it has output_shape and pads");
    for (axis, &wanted) in node.ints("output_shape").iter().enumerate() {
        let size = |operand| i128::try_from(node.shape(operand)?.get(2 + axis)?.size()?).ok();
        let at = |name, default| i128::from(node.ints(name).get(axis).copied().unwrap_or(default));
        let reach =
            |(input, kernel): (i128, i128)| (input - 1) * at("strides", 1) + (kernel - 1) * at("dilations", 1) + 1;
        let full = size(0).zip(size(1)).map(|sizes| reach(sizes) + at("output_padding", 0));
        ensure!(full.is_some_and(|full| full <= wanted.into()), "its output_shape may crop the result");
    }
    Ok(())
}
