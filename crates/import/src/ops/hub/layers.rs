//! ONNX Runtime's activations, and its products with their neighbours fused in.

use crate::node::Node;
use crate::ops::{Results, matrix};
use crate::ops::{activation::leaky_relu, elementwise::unary};
use anyhow::{bail, ensure};
use itertools::Itertools;
use qfuse_ir::{Binary, Op, Unary};

pub(super) fn biased(n: &mut Node, activation: Unary) -> Results {
    let sum = n.builder.maybe(Binary::Add, n.input(0)?, n.optional(1))?;
    Ok(vec![n.unary(activation, sum)?])
}

pub(super) fn quick_gelu(n: &mut Node) -> Results {
    let (x, slope) = (n.input(0)?, n.float("alpha")?.unwrap_or(1.702));
    let steep = matrix::scaled(n, x, slope)?;
    let gate = n.unary(Unary::Sigmoid, steep)?;
    Ok(vec![n.binary(Binary::Mul, x, gate)?])
}

pub(super) fn fused_matmul(n: &mut Node) -> Results {
    for (input, name) in ["A", "B"].into_iter().enumerate() {
        let (x, moves_rows) = (n.input(input)?, n.flag(&format!("transBatch{name}"), false)?);
        let rank = n.rank(x)?;
        let mut order = (0..rank).collect_vec();
        if moves_rows {
            ensure!(rank > 2, "transBatch{name} needs a rank of 3 or more");
            order[..rank - 1].rotate_left(1);
        }
        if n.flag(&format!("trans{name}"), false)? && rank > 1 {
            order.swap(rank - 2, rank - 1);
        }
        n.inputs[input] = Some(n.apply(Op::Transpose(order), &[x])?);
    }
    let (product, factor) = (matrix::matmul(n, Op::Matmul)?[0], n.float("alpha")?.unwrap_or(1.0));
    Ok(vec![matrix::scaled(n, product, factor)?])
}

pub(super) fn fused_gemm(n: &mut Node) -> Results {
    n.inputs = vec![Some(matrix::gemm(n)?[0])];
    let activation = n.string("activation")?.unwrap_or_default();
    for attribute in &mut n.attributes {
        attribute.name = attribute.name.trim_start_matches("activation_").into();
    }
    match activation.as_str() {
        "LeakyRelu" => leaky_relu(n),
        "Relu" => unary(n, Unary::Relu),
        "Sigmoid" => unary(n, Unary::Sigmoid),
        "Tanh" => unary(n, Unary::Tanh),
        other => bail!("the activation '{other}' is not supported"),
    }
}
