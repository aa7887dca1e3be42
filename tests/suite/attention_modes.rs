use qfuse::report::Report;
use qfuse::{Attention, Cpu, Isa, Options, compile_graph, npz};
use qfuse_tests::{agreement, feed, graph, refusal, run};

const PLAIN: &str = "
    q = input f32[b,2,s,40]
    k = input f32[b,2,s,40]
    v = input f32[b,2,s,24]
    mask = input f32[b,1,s,s]
    kt = transpose([0,1,3,2]) k
    z = matmul q kt
    m = add z mask
    p = softmax m
    o = matmul p v
    output o o";

/// The kernel's precision, and its agreement with the float graph. It must follow its own expansion closely.
fn check(options: &Options) -> anyhow::Result<(String, f64)> {
    let plain = graph(PLAIN);
    let model = compile_graph(&plain, options)?;
    let graph = &model.graph;
    let (feed, expanded) = (feed(&plain, 2, 290), graph.unfused(&Cpu::default())?);
    let wanted = run(&expanded, Cpu::default(), &feed);
    for isa in Isa::available() {
        assert!(agreement(&run(graph, Cpu::new(Some(isa), None), &feed), &wanted) > 65.0, "{isa} {options:?}");
    }
    let [kernel] = &Report::new(&model).kernels[..] else { panic!("not one kernel") };
    Ok((kernel.precision.clone(), agreement(&wanted, &run(&plain, Cpu::default(), &feed))))
}

#[test]
fn each_mode_is_one_kernel_that_follows_its_expansion() {
    let folder = tempfile::tempdir().unwrap();
    npz::write(&folder.path().join("0.npz"), &feed(&graph(PLAIN), 1, 50)).unwrap();
    for mode in [Attention::Fp8, Attention::Fp8Block, Attention::Mxfp8, Attention::Hif8] {
        let calibration = (mode == Attention::Fp8).then(|| folder.path().into());
        let (precision, db) = check(&Options { attention: Some(mode), calibration, ..Options::default() }).unwrap();
        assert!(precision == mode.to_string() && (12.0..35.0).contains(&db), "{mode}: {precision} {db}");
    }
}

#[test]
fn scales_from_a_file() {
    let entry = |scale: &str, shape: &str| {
        format!(
            r#"{{"act_scale": {scale}, "act_scale_shape": {shape}, "act_zp": 0, "act_zp_dtype": "torch.float8_e4m3fnuz"}}"#
        )
    };
    let (one, each) = (entry("0.005", "[]"), entry("[[[[0.005]], [[0.01]]]]", "[1, 2, 1, 1]"));
    let good = format!(r#"{{"out_q": {one}, "out_k": {each}, "out_v": {one}, "output_softmax_quant": {one}}}"#);
    let with = |json: &str| {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, json).unwrap();
        check(&Options {
            attention: Some(Attention::Fp8),
            attention_scales: Some(file.path().into()),
            ..Options::default()
        })
    };
    let (_, db) = with(&good).unwrap();
    assert!(db > 15.0);
    assert_eq!(with(&format!("\u{feff}{{\"p\": {good}}}")).unwrap().1, db);
    for (json, message) in [
        (good.replacen("e4m3fnuz", "e5m2", 1), "entry 'out_q': its act_zp_dtype is \"torch.float8_e5m2\""),
        (good.replace("[1, 2, 1, 1]", "[3]"), "entry 'out_k': its 2 scales do not fill shape [3]"),
        (good.replace("[1, 2, 1, 1]", "[2]"), "'out_k' has shape [2], which does not fit"),
        (good.replace("0.01", "0"), "entry 'out_k': its act_scale holds 0"),
        (good.replace("out_v", "out_w"), "entry 'out_v': it is missing"),
        (format!("{{\"softmax\": {good}}}"), "name 'softmax', which is no node"),
    ] {
        assert!(refusal(with(&json)).contains(message), "{}", refusal(with(&json)));
    }
    assert!(
        refusal(check(&Options { attention: Some(Attention::Fp8), ..Options::default() }))
            .contains("needs calibration")
    );
}
