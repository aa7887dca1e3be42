//! The scales that `--quantize fp8` gives activations.

use itertools::Itertools;
use qfuse::{Cpu, DType, Feed, Isa, Options, Quantize, Tensor, compile_graph, load};
use qfuse_ir::{Graph, Op};
use qfuse_tests::{ENCODER, agreement, feed, graph, run};

const BLOCK: &str = r#"x = input f32[b,64]
    weight = constant f32[64]
    shift = constant f32[64]
    up = constant f32[64,32]
    down = constant f32[32,16]
    n = normalize({"kind":"rms","epsilon":0}) x weight shift
    h = matmul n up
    g = relu h
    y = matmul g down
    output y y"#;

fn fp8() -> Options {
    Options { quantize: Some(Quantize::Fp8), min_snr: Some(-99.0), ..Options::default() }
}

/// For each layer, the scale of its input if that is fixed.
fn fixed_scales(graph: &Graph) -> Vec<Option<f64>> {
    let layers = graph.nodes().filter(|&node| matches!(graph[node].op, Op::Linear(_)));
    layers.map(|node| Some(graph.constant(graph.operands(node)[4]?)?.to_f64()[0])).collect()
}

fn are_fixed(graph: &Graph) -> Vec<bool> {
    fixed_scales(graph).iter().map(Option::is_some).collect()
}

#[test]
fn attentions_and_hidden_layers_get_fixed_scales_and_norms_do_not() {
    let [float, coded] = [Options::default(), fp8()].map(|options| load(ENCODER, &options).unwrap().graph);
    assert_eq!(are_fixed(&coded)[..4], [false, true, false, true]);
    let feed = feed(&float, 3, 50);
    assert!(agreement(&run(&coded, Cpu::default(), &feed), &run(&float, Cpu::default(), &feed)) > 22.0);
}

#[test]
fn the_input_that_excites_a_column_most_stays_within_its_fixed_scale() {
    let plain = graph(BLOCK);
    let scale = fixed_scales(&compile_graph(&plain, &fp8()).unwrap().graph)[1].unwrap();
    let constant = |shape: &[usize]| {
        let mut constants = plain.nodes().filter_map(|node| plain.constant(plain.results(node)[0]));
        constants.find(|tensor| tensor.shape() == shape).unwrap().to_f64()
    };
    let (weight, up) = (constant(&[64]), constant(&[64, 32]));
    let places = [1.0, -1.0].into_iter().cartesian_product(0..32).cartesian_product(0..64);
    let rows = places.map(|((sign, column), row)| (sign * weight[row] * up[32 * row + column]) as f32);
    let worst: Feed = vec![("x".into(), Tensor::new(&[64, 64], rows.collect()))];
    let hidden = run(&graph(&BLOCK.replace("output y y", "output h h")), Cpu::default(), &worst)[0].1.to_f64();
    let largest = hidden.into_iter().fold(0.0, |most, x| x.abs().max(most));
    assert!((224.0..=448.0).contains(&(largest / scale)), "{largest} under a scale of {scale}");
}

#[test]
fn what_has_no_bound_or_only_a_loose_one_is_scaled_by_token() {
    let loud = format!("gains = constant f32[32] 1000{}\n loud = mul up gains\n h = matmul n loud", " 1".repeat(31));
    for (old, new) in [
        ("h = matmul n up", "h = matmul x up"),
        ("h = matmul n up", &loud),
        ("g = relu h", "g = exp h"),
        ("g = relu h", "r = input f32[b,32]\n g = add h r"),
        ("weight = constant", "weight = input"),
    ] {
        let coded = compile_graph(&graph(&BLOCK.replace(old, new)), &fp8()).unwrap().graph;
        assert_eq!(are_fixed(&coded), [false; 2], "{new}");
    }
}

#[test]
fn a_token_maps_its_largest_magnitude_to_the_largest_code() {
    let coder = graph("x = input f32[b,3]\n q = quantize-fp8 x\n output codes q\n output scales q.1");
    let rows = vec![-896.0, 2.0, 35.0, 0.0, 0.0, 0.0, 1.0, f32::NAN, 3.0];
    for isa in Isa::available() {
        let got = run(&coder, Cpu::new(Some(isa), None), &vec![("x".into(), Tensor::new(&[3, 3], rows.clone()))]);
        let (codes, scales) = (got[0].1.to_f64(), got[1].1.to_f64());
        assert_eq!((got[0].1.dtype(), &codes[..6]), (DType::E4M3, &[-448.0, 1.0, 18.0, 0.0, 0.0, 0.0][..]));
        assert!(scales[0] == 2.0 && scales[1] > 0.0 && scales[2].is_nan());
    }
}
