//! Activations that are formulas over the plain element-wise operators.

use super::Results;
use super::elementwise::{formula, gelu};
use crate::node::Node;
use crate::term::{Term, term};
use qfuse_ir::{DType, Unary};

/// A formula of the input and of float attributes, which are given with their defaults.
fn with<const N: usize>(n: &mut Node, defaults: [(&str, f32); N], body: fn(Term, [f32; N]) -> Term) -> Results {
    let mut values = [0.0; N];
    for (value, (name, default)) in values.iter_mut().zip(defaults) {
        *value = n.float(name)?.unwrap_or(default);
    }
    formula(n, |x| body(x, values))
}

fn exponential_below_zero(x: &Term, alpha: f32) -> Term {
    x.below(0).select(x.expm1() * alpha, x)
}

pub(super) fn elu(n: &mut Node) -> Results {
    with(n, [("alpha", 1.0)], |x, [alpha]| exponential_below_zero(&x, alpha))
}

pub(super) fn selu(n: &mut Node) -> Results {
    let defaults = [("alpha", 1.673_263_2), ("gamma", 1.050_701)];
    with(n, defaults, |x, [alpha, gamma]| exponential_below_zero(&x, alpha) * gamma)
}

pub(super) fn celu(n: &mut Node) -> Results {
    with(n, [("alpha", 1.0)], |x, [alpha]| x.below(0).select((&x / alpha).expm1() * alpha, &x))
}

pub(super) fn leaky_relu(n: &mut Node) -> Results {
    with(n, [("alpha", 0.01)], |x, [alpha]| x.below(0).select(&x * alpha, &x))
}

pub(super) fn prelu(n: &mut Node) -> Results {
    let (x, slope) = (term(n.input(0)?), n.input(1)?);
    Ok(vec![x.below(0).select(&x * slope, &x).build(n)?])
}

pub(super) fn thresholded_relu(n: &mut Node) -> Results {
    with(n, [("alpha", 1.0)], |x, [alpha]| x.above(alpha).select(&x, 0))
}

pub(super) fn shrink(n: &mut Node) -> Results {
    let (x, bias, bound) = (n.input(0)?, n.float("bias")?.unwrap_or(0.0), n.float("lambd")?.unwrap_or(0.5));
    // Integers are compared with bounds that need not be whole.
    let wide = if n[x].dtype.is_float() { term(x) } else { term(x).cast(DType::F64) };
    let y = wide.below(-bound).select(&wide + bias, wide.above(bound).select(&wide - bias, 0));
    Ok(vec![y.cast(n[x].dtype).build(n)?])
}

fn ramp(x: &Term, slope: f32, offset: f32) -> Term {
    (x * slope + offset).min(1).max(0)
}

pub(super) fn hard_sigmoid(n: &mut Node) -> Results {
    with(n, [("alpha", 0.2), ("beta", 0.5)], |x, [alpha, beta]| ramp(&x, alpha, beta))
}

pub(super) fn hard_swish(x: Term) -> Term {
    ramp(&x, 1.0 / 6.0, 0.5) * x
}

pub(super) fn softplus(x: Term) -> Term {
    x.max(0) + x.abs().negated().exp().log1p()
}

pub(super) fn mish(x: Term) -> Term {
    softplus(x.clone()).unary(Unary::Tanh) * x
}

pub(super) fn swish(n: &mut Node) -> Results {
    with(n, [("alpha", 1.0)], |x, [alpha]| match alpha {
        1.0 => x.unary(Unary::Silu),
        _ => (&x * alpha).unary(Unary::Sigmoid) * x,
    })
}

/// The second input, times an activation of the first.
fn gated(n: &mut Node, activation: fn(&mut Node) -> Results) -> Results {
    n.in_f32(|n| {
        let linear = n.input(1)?;
        n.inputs.truncate(1);
        Ok(vec![(term(activation(n)?[0]) * linear).build(n)?])
    })
}

pub(super) fn swiglu(n: &mut Node) -> Results {
    gated(n, swish)
}

pub(super) fn geglu(n: &mut Node) -> Results {
    gated(n, gelu)
}
