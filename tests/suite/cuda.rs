//! The CUDA back end as far as it goes without a GPU: lowering, placement, and compiling what it generates.
//! `cargo test -p qfuse-tests -- --ignored on_a_card` adds the tests that need a card.

use itertools::Itertools;
use qfuse::report::Report;
use qfuse::{Attention, Cpu, Feed, Options, Quantize, Target, Tensor, compile_graph, load};
use qfuse_cuda::{Card, Cuda, Kernel};
use qfuse_ir::Graph;
use qfuse_tests::{ENCODER, agreement, feed, graph, refusal, rule_cases, run};
use rayon::prelude::*;

const AMPERE: Card = Card { capability: 80, multiprocessors: 108 };
const HOPPER: Card = Card { capability: 90, multiprocessors: 132 };

fn fused(text: &str, options: Options) -> Graph {
    compile_graph(&graph(text), &options).unwrap().graph
}

fn encoder(quantize: Option<Quantize>, attention: Option<Attention>) -> Graph {
    load(ENCODER, &Options { quantize, attention, min_snr: quantize.map(|_| 0.0), ..Options::default() }).unwrap().graph
}

fn kernels(graph: &Graph, (batch, length): (i64, i64), card: Card) -> Vec<Kernel> {
    Cuda::default().kernels(graph, &feed(graph, batch, length), card).unwrap()
}

fn names(kernels: &[Kernel]) -> String {
    kernels.iter().map(|kernel| kernel.name).join(" ")
}

fn on_gpu(graph: &Graph) -> qfuse::Session {
    Cuda::default().open(graph, Cpu::default()).unwrap()
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "needs NVRTC")]
fn every_generated_kernel_compiles_for_ampere_and_hopper() {
    let mut calls = rule_cases().iter().map(|case| (fused(case, Options::default()), (2, 19), false)).collect_vec();
    for quantize in [None, Some(Quantize::Int8), Some(Quantize::Int4), Some(Quantize::Fp8)] {
        calls.extend([(1, 7), (300, 64)].map(|sizes| (encoder(quantize, None), sizes, quantize.is_none())));
    }
    calls.extend([Attention::Mxfp8, Attention::Hif8].map(|mode| (encoder(None, Some(mode)), (2, 9), false)));
    let lowered = calls.iter().cartesian_product([AMPERE, HOPPER]).flat_map(|((graph, (batch, length), f16), card)| {
        let kernels = Cuda { f16: *f16, portable: false }.kernels(graph, &feed(graph, *batch, *length), card);
        kernels
            .unwrap_or_else(|error| panic!("{error:#}\n{graph}"))
            .into_iter()
            .map(move |kernel| (kernel, card.capability))
    });
    let all = lowered.unique().collect_vec();
    let templates = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../crates/cuda/kernels")).unwrap();
    for file in templates.map(|entry| entry.unwrap().file_name().into_string().unwrap()) {
        let is_used = |name| all.iter().any(|(kernel, _)| kernel.name == name);
        assert!(file.strip_suffix(".cu").is_none_or(is_used), "no case reaches {file}");
    }
    all.par_iter().for_each(|(kernel, capability)| match qfuse_cuda::compile(kernel, *capability) {
        Ok(binary) => assert!(binary.starts_with(b"\x7fELF")),
        Err(error) => panic!("{error:#}\n{}", kernel.source),
    });
}

#[test]
fn an_int8_layer_is_nine_launches_and_the_mask_is_read_once() {
    let graph = encoder(Some(Quantize::Int8), None);
    let launched = names(&kernels(&graph, (2, 16), HOPPER));
    let layer = "hopper_product attention rows hopper_product rows hopper_product rows hopper_product rows";
    assert!(launched.ends_with(layer), "{launched}");
    assert_eq!(launched.matches("visits").count(), 1);
    assert!(!names(&kernels(&graph, (2, 16), AMPERE)).contains("hopper"));
}

#[test]
fn an_fp8_layer_needs_no_launch_to_quantize() {
    let launched = |attention| names(&kernels(&encoder(Some(Quantize::Fp8), attention), (2, 16), HOPPER));
    let rest = "hopper_product rows hopper_product hopper_product rows";
    assert!(launched(None).ends_with(&format!("hopper_product hopper_codes hopper_attention {rest}")));
    assert!(launched(Some(Attention::Int8)).ends_with(&format!("hopper_product attention {rest}")));
}

#[test]
fn nearby_shapes_share_their_kernels() {
    let graph = encoder(Some(Quantize::Int8), None);
    assert_eq!(kernels(&graph, (2, 17), HOPPER), kernels(&graph, (3, 29), HOPPER));
}

#[test]
fn nothing_is_stored_in_16_bits_unless_it_was_asked_for() {
    let is_narrow = |kernel: &Kernel| kernel.source.contains("f16*");
    let (graph, half) = (encoder(None, None), Cuda { f16: true, portable: false });
    assert!(!kernels(&graph, (2, 16), HOPPER).iter().any(is_narrow));
    assert!(half.kernels(&graph, &feed(&graph, 2, 16), HOPPER).unwrap().iter().any(is_narrow));
    assert!(refusal(qfuse::open(ENCODER, &Options { f16: true, ..Options::default() })).contains("CUDA target"));
}

#[test]
fn shape_arithmetic_needs_no_launch_and_names_stay_out_of_the_source() {
    let graph = graph(
        "evil*/ = input f32[b,s]\nn = shape evil*/\nc = cast(\"f32\") n\nm = reduce({\"reduction\":\"sum\",\"axes\":{\"start\":0,\"end\":1}}) c\ny = mul evil*/ m\noutput y y",
    );
    let kernels = kernels(&graph, (2, 3), HOPPER);
    assert_eq!(names(&kernels), "map");
    assert!(!kernels[0].source.contains("evil"));
}

#[test]
fn a_tensor_too_large_for_the_kernels_is_refused() {
    let graph = graph("x = input f32[b,1]\nwide = expand x [b,2000000000]\noutput y wide");
    let message = refusal(Cuda::default().kernels(&graph, &feed(&graph, 2, 1), HOPPER));
    assert!(message.contains("'wide'") && message.contains("too large for a GPU"), "{message}");
}

fn copies(model: &qfuse::Model) -> (Vec<&'static str>, String) {
    let report = Report::for_target(model, &Options { target: Target::Cuda, ..Options::default() });
    let copies = report.copies.iter().map(|copy| format!("{}>{}", copy.value, copy.to)).join(" ");
    (report.kernels.iter().map(|kernel| kernel.device).collect(), copies)
}

const SIZED_BY_DATA: &str =
    "x = input f32[b,s]\nn = input i64[1]\nend = abs n\ny = slice({\"axis\":1,\"step\":1}) x [0] end\noutput y y";

#[test]
fn the_report_shows_where_each_kernel_runs_and_what_is_copied() {
    let foreign = load(concat!(env!("CARGO_MANIFEST_DIR"), "/../models/arctangent.onnx"), &Options::default()).unwrap();
    assert!(copies(&foreign).0.contains(&"cpu"));
    // The slice's end must be back on the host before its size can be fixed.
    let sized = compile_graph(&graph(SIZED_BY_DATA), &Options::default()).unwrap();
    assert_eq!(copies(&sized), (vec!["cuda"; 2], "n>cuda end>cpu x>cuda y>cpu".into()));
    assert!(Report::new(&sized).copies.is_empty());
}

#[test]
#[ignore = "needs a GPU"]
fn on_a_card_every_rule_case_agrees_with_the_cpu() {
    let failure = |case: &String| {
        let graph = fused(case, Options::default());
        let session = on_gpu(&graph);
        let least = if case.contains("# db:") { 25.0 } else { 90.0 };
        [(2, 19), (1, 1), (3, 0), (2, 19)].into_iter().find_map(|(batch, length)| {
            let feed = feed(&graph, batch, length);
            let db = session.run(&feed).map(|got| agreement(&got, &run(&graph, Cpu::default(), &feed)));
            (!db.as_ref().is_ok_and(|&db| db >= least))
                .then(|| format!("{} at {batch}x{length}: {db:?}", case.lines().next().unwrap()))
        })
    };
    let failures: Vec<String> = rule_cases().par_iter().filter_map(failure).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
#[ignore = "needs a GPU"]
fn on_a_card_one_session_serves_many_shapes_and_threads() {
    let graph = encoder(None, None);
    let session = on_gpu(&graph);
    // More shapes than there are replays, and each of them twice.
    (0..600).into_par_iter().for_each(|call| {
        let feed = feed(&graph, 1 + call % 300 / 50, 1 + call % 50);
        assert!(agreement(&session.run(&feed).unwrap(), &run(&graph, Cpu::default(), &feed)) > 90.0);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn on_a_card_bad_calls_are_refused_and_the_next_is_served() {
    let text =
        "i = input i64[1]\nd = input i64[1]\nt = constant i64[3] 10 20 30\ng = gather(0) t i\nq = div g d\noutput q q";
    let session = on_gpu(&graph(text));
    let call = |index: i64, divisor: i64| {
        let feed: Feed = vec![("i".into(), Tensor::vector(vec![index])), ("d".into(), Tensor::vector(vec![divisor]))];
        session.run(&feed).map(|outputs| outputs[0].1.to_i64())
    };
    assert_eq!(refusal(call(3, 1)), "node 'g': index 3 is outside a table of 3 entries");
    assert_eq!(refusal(call(0, 0)), "node 'q': it divides an integer by zero");
    assert_eq!(call(-1, 4).unwrap(), [7]);

    let sized = graph(SIZED_BY_DATA);
    let (session, mut inputs) = (on_gpu(&sized), feed(&sized, 2, 9));
    for end in [-4, 7, -4] {
        inputs[1].1 = Tensor::vector(vec![end as i64]);
        assert_eq!(agreement(&session.run(&inputs).unwrap(), &run(&sized, Cpu::default(), &inputs)), f64::INFINITY);
    }

    let mut huge = "x = input f32[b,1]\ny0 = expand x [b,1000000000]\n".to_string();
    huge += &(1..40).map(|n| format!("y{n} = neg y{}\noutput y{n} y{n}\n", n - 1)).join("");
    let huge = graph(&huge);
    assert!(refusal(on_gpu(&huge).run(&feed(&huge, 2, 1))).contains("too little memory"));
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "needs NVRTC")]
fn every_tiling_of_a_product_compiles() {
    for (rows, depth, columns, ending, marks) in [
        (128, 1536, 768, "y = cast(\"f32\") p", "SPLITS = 4"),
        (4096, 384, 3072, "y = gelu p", "RESIDENT = 6"),
        (8192, 2048, 2048, "y = cast(\"f32\") p", "PAIRS = 2"),
        (4096, 384, 2304, "y = cast(\"f32\") p", "TEAMS = 2"),
    ] {
        let text = format!(
            "x = input f32[b,{depth}]\nw = constant f32[{depth},{columns}]\np = matmul x w\n{ending}\noutput y y"
        );
        let graph = fused(&text, Options::default());
        let kernels = Cuda { f16: true, portable: false }.kernels(&graph, &feed(&graph, rows, 1), HOPPER).unwrap();
        let product = kernels.iter().find(|kernel| kernel.name == "hopper_product").unwrap();
        assert!(product.source.contains(marks), "{}", product.source);
        qfuse_cuda::compile(product, HOPPER.capability).unwrap();
    }
}
