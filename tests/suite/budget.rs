//! The error budget and the narrow precisions.

use itertools::Itertools;
use qfuse::report::Report;
use qfuse::{Calibration, Cpu, Isa, Model, Options, Quantize, compile_graph};
use qfuse_tests::{agreement, feed, graph, refusal, run};

/// Two layers side by side. A loud channel that `hard` does not read drowns all that it does.
fn with_outlier() -> qfuse_ir::Graph {
    graph(&format!(
        "x = input f32[s,32]\n w = constant f32[32,32]\n v = constant f32[32,32]
         loud = constant f32[32] 1000{ones}\n deaf = constant f32[32,1] 0{ones}
         u = mul v deaf\n z = mul x loud\n easy = matmul x w\n hard = matmul z u
         output easy easy\n output hard hard",
        ones = " 1".repeat(31)
    ))
}

fn precisions(model: &Model) -> Vec<String> {
    let kernels = Report::new(model).kernels.into_iter().filter(|kernel| kernel.op.starts_with("linear"));
    kernels.map(|kernel| kernel.precision).sorted().collect()
}

#[test]
fn only_the_layer_that_breaks_the_budget_goes_back_to_float() {
    let (plain, int8) = (with_outlier(), Options { quantize: Some(Quantize::Int8), ..Options::default() });
    let feed = feed(&plain, 1, 50);
    let check = |options: Options, wanted: [&str; 2]| {
        let model = compile_graph(&plain, &options).unwrap();
        assert_eq!(precisions(&model), wanted, "{options:?}");
        let stated = model.accuracy.unwrap().snr.into_iter().map(|(_, db)| db).fold(f64::INFINITY, f64::min);
        (stated, agreement(&run(&model.graph, Cpu::default(), &feed), &run(&plain, Cpu::default(), &feed)))
    };
    let (stated, real) = check(int8.clone(), ["f32", "int8"]);
    assert!(real > 35.0 && (stated - real).abs() < 3.0, "{stated} {real}");
    let (stated, real) = check(Options { min_snr: Some(-50.0), ..int8.clone() }, ["int8"; 2]);
    assert!(real < 15.0 && stated < 15.0, "{stated} {real}");
    check(Options { min_snr: Some(90.0), ..int8.clone() }, ["f32"; 2]);
    // With data, smoothing saves it.
    let calibration = Some(Calibration::from_feeds(vec![feed.clone()]));
    assert!(check(Options { calibration, ..int8 }, ["int8"; 2]).1 > 30.0);
}

#[test]
fn narrow_layers_follow_their_definition_on_every_instruction_set() {
    let plain = graph(
        "x = input f32[s,256]\n w = constant f32[256,128]\n b = constant f32[128]\n v = constant f32[128,83]
         p = matmul x w\n q = add p b\n r = relu q\n y = matmul r v\n output y y",
    );
    let kinds = [(Quantize::Int8, "int8", 34.0), (Quantize::Int4, "int4", 14.0), (Quantize::Fp8, "fp8", 21.0)];
    for (quantize, precision, least) in kinds {
        let options = Options { quantize: Some(quantize), min_snr: Some(0.0), ..Options::default() };
        let model = compile_graph(&plain, &options).unwrap();
        assert!(precisions(&model).iter().all(|own| own.contains(precision)), "{:?}", precisions(&model));
        let expanded = model.graph.unfused(&Cpu::default()).unwrap();
        for (isa, rows) in Isa::available().cartesian_product([1, 2, 7, 70]) {
            let feed = feed(&plain, 1, rows);
            let [got, defined, exact] =
                [&model.graph, &expanded, &plain].map(|graph| run(graph, Cpu::new(Some(isa), None), &feed));
            let figures = [agreement(&got, &defined), agreement(&got, &exact)];
            assert!(
                figures[0] > 55.0 && (least..least + 14.0).contains(&figures[1]),
                "{quantize} {isa} {rows}: {figures:?}"
            );
        }
    }
}

#[test]
fn a_pattern_keeps_nodes_in_float_and_must_match_one() {
    let floats = |pattern: &str| {
        let options =
            Options { quantize: Some(Quantize::Int8), keep_float: vec![pattern.into()], ..Options::default() };
        qfuse::load(qfuse_tests::ENCODER, &options).map(|model| {
            let layers = Report::new(&model).kernels.into_iter().filter(|kernel| kernel.op.starts_with("linear"));
            layers.filter(|kernel| kernel.precision == "f32").map(|kernel| kernel.nodes[0].clone()).collect_vec()
        })
    };
    let kept = floats("layer1/*").unwrap();
    assert!(kept.len() == 4 && kept.iter().all(|node| node.starts_with("layer1/")), "{kept:?}");
    assert!(refusal(floats("layer9")).contains("no node or module matches the pattern 'layer9'"));
}
