//! Element-wise operators, which work in the layout that their largest operand has.

use super::node::{Node, Translation};
use super::view::View;
use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use qfuse_ir::{Binary, Builder, DType, Op, Unary, Value};
use tract_nnef::tract_core::ops::element_wise::{ElementWiseMiniOp, ElementWiseOp};
use tract_nnef::tract_core::ops::{math::PowConst, nn::GeluApproximate};

pub(super) const OPERATORS: &[(&str, Translation)] = &[
    ("Abs", |n| unary(n, &[Unary::Abs])),
    ("Add", |n| binary(n, Binary::Add)),
    ("And", |n| binary(n, Binary::And)),
    ("BitAnd", |n| binary(n, Binary::And)),
    ("BitNot", |n| unary(n, &[Unary::Not])),
    ("BitOr", |n| binary(n, Binary::Or)),
    ("Ceil", |n| unary(n, &[Unary::Ceil])),
    ("Cos", |n| unary(n, &[Unary::Cos])),
    ("Div", |n| binary(n, Binary::Div)),
    ("DivF", |n| reversed(n, Binary::Div)),
    ("Eq", |n| binary(n, Binary::Equal)),
    ("Erf", |n| unary(n, &[Unary::Erf])),
    ("Exp", |n| unary(n, &[Unary::Exp])),
    ("Floor", |n| unary(n, &[Unary::Floor])),
    ("GT", |n| reversed(n, Binary::Less)),
    ("GTE", |n| reversed(n, Binary::LessOrEqual)),
    ("GeluApproximate", gelu_tanh),
    ("GeluExact", |n| unary(n, &[Unary::Gelu])),
    ("Iff", select),
    ("IsNan", |n| unary(n, &[Unary::IsNan])),
    ("LT", |n| binary(n, Binary::Less)),
    ("LTE", |n| binary(n, Binary::LessOrEqual)),
    ("Ln", |n| unary(n, &[Unary::Log])),
    ("Max", |n| binary(n, Binary::Max)),
    ("Min", |n| binary(n, Binary::Min)),
    ("Mul", |n| binary(n, Binary::Mul)),
    ("NE", not_equal),
    ("Neg", |n| unary(n, &[Unary::Neg])),
    ("Not", |n| unary(n, &[Unary::Not])),
    ("Or", |n| binary(n, Binary::Or)),
    ("Pow", |n| binary(n, Binary::Pow)),
    ("PowConst", power),
    ("Recip", |n| unary(n, &[Unary::Reciprocal])),
    ("RoundHalfToEven", |n| unary(n, &[Unary::Round])),
    ("Rsqrt", |n| unary(n, &[Unary::Sqrt, Unary::Reciprocal])),
    ("Sigmoid", |n| unary(n, &[Unary::Sigmoid])),
    ("Silu", |n| unary(n, &[Unary::Silu])),
    ("Sin", |n| unary(n, &[Unary::Sin])),
    ("Sqrt", |n| unary(n, &[Unary::Sqrt])),
    ("Square", |n| map(n, |builder, x| builder.binary(Binary::Mul, x, x))),
    ("Sub", |n| binary(n, Binary::Sub)),
    ("SubF", |n| reversed(n, Binary::Sub)),
    ("Tanh", |n| unary(n, &[Unary::Tanh])),
];

fn map(n: &mut Node, function: impl FnOnce(&mut Builder, Value) -> Result<Value>) -> Result<View> {
    let x = n.input(0)?;
    Ok(x.holding(function(n.builder, x.value)?))
}

fn unary(n: &mut Node, steps: &[Unary]) -> Result<View> {
    map(n, |builder, x| steps.iter().try_fold(x, |x, &step| builder.unary(step, x)))
}

fn function<'a, T: ElementWiseMiniOp>(n: &Node<'a, '_>) -> Result<&'a T> {
    n.op::<ElementWiseOp>()?.0.downcast_ref().context("it is not the function that its name says")
}

fn gelu_tanh(n: &mut Node) -> Result<View> {
    ensure!(!function::<GeluApproximate>(n)?.fast_impl, "its fast form is not supported");
    unary(n, &[Unary::GeluTanh])
}

fn power(n: &mut Node) -> Result<View> {
    let exponent = function::<PowConst>(n)?.exponent;
    map(n, |builder, x| builder.with_number(Binary::Pow, x, exponent))
}

/// The inputs in one layout, and a view that has it.
fn aligned(n: &mut Node) -> Result<(Vec<Value>, View)> {
    let shapes: Vec<_> = n.inputs.iter().map(|input| input.shape(n.builder)).try_collect()?;
    let covers = |own: &[_]| {
        shapes.iter().all(|other| {
            other.len() == own.len() && other.iter().zip(own).all(|(other, own)| other.is(1) || other.same(own))
        })
    };
    let candidates = n.inputs.iter().zip(&shapes).filter(|(_, shape)| covers(shape)).map(|(input, _)| input);
    let preference = |view: &&View| (n.builder.constant(view.value).is_none(), view.axes.concat().len());
    let Some(leader) = candidates.max_by_key(preference).cloned() else {
        let values: Vec<Value> = (0..n.inputs.len()).map(|index| n.plain(index)).try_collect()?;
        ensure!(shapes.iter().map(Vec::len).all_equal(), "its inputs differ in rank");
        let layout = View::whole(n.builder, values[0])?;
        return Ok((values, layout));
    };
    let follow = |input: &View| {
        let is_aligned = input.axes == leader.axes && n.builder[input.value].same_shape(&n.builder[leader.value]);
        if is_aligned { Ok(input.value) } else { input.following(n.builder, &leader) }
    };
    Ok((n.inputs.iter().map(follow).try_collect()?, leader))
}

fn binary(n: &mut Node, op: Binary) -> Result<View> {
    let (values, layout) = aligned(n)?;
    let (mut a, mut b) = values.into_iter().collect_tuple().context("it needs two inputs")?;
    if !op.gives_bool() {
        let dtype = n.declared_type()?;
        (a, b) = (n.builder.cast(a, dtype)?, n.builder.cast(b, dtype)?);
    }
    // tract has no ReLU, and a layer's epilogue no maximum.
    let is_zero = |x: Value| n.builder.constant(x).is_some_and(|x| x.count() == 1 && x.to_f64() == [0.0]);
    let rectified = [(a, b), (b, a)].into_iter().find(|&(_, bound)| op == Binary::Max && is_zero(bound));
    Ok(layout.holding(match rectified.filter(|&(x, _)| n.builder[x].dtype == DType::F32) {
        Some((x, _)) => n.builder.unary(Unary::Relu, x)?,
        None => n.builder.binary(op, a, b)?,
    }))
}

fn reversed(n: &mut Node, op: Binary) -> Result<View> {
    n.inputs.reverse();
    binary(n, op)
}

fn not_equal(n: &mut Node) -> Result<View> {
    n.inputs = vec![binary(n, Binary::Equal)?];
    unary(n, &[Unary::Not])
}

fn select(n: &mut Node) -> Result<View> {
    let (values, layout) = aligned(n)?;
    Ok(layout.holding(n.builder.apply(Op::Where, &values)?))
}
