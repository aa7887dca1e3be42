use qfuse::report::Report;
use qfuse::{Cpu, Feed, Options, Quantize, Tensor, compile_graph, load, npz};
use qfuse_tests::{ENCODER, agreement, feed, graph, refusal, run};

fn int8() -> Options {
    Options { quantize: Some(Quantize::Int8), ..Options::default() }
}

#[test]
fn the_int8_encoder_has_seven_kernels_a_layer_and_follows_its_definition() {
    let [float, fused, unfused] = [Options::default(), int8(), Options { no_fuse: true, ..int8() }]
        .map(|options| load(ENCODER, &options).unwrap());
    let report = Report::new(&fused);
    let first_layer =
        report.kernels.iter().filter(|kernel| kernel.nodes.iter().any(|node| node.starts_with("layer0/")));
    assert_eq!(
        first_layer.map(|kernel| kernel.op.as_str()).collect::<Vec<_>>().join(" "),
        "linear qop-attention-int8 linear residual-norm-int8 linear-gelu-int8 linear residual-norm-int8"
    );
    assert!(report.not_fused.is_empty() && Report::new(&unfused).rules.is_empty());
    let feed = feed(&float.graph, 3, 50);
    let [float, fused, unfused] = [float, fused, unfused].map(|model| run(&model.graph, Cpu::default(), &feed));
    assert!((33.0..60.0).contains(&agreement(&fused, &float)) && agreement(&unfused, &float) > 33.0);
}

#[test]
fn int8_attention_is_its_expansion() {
    let plain = graph(
        "q = input f32[b,s,16]\n k = input f32[b,16,s]\n v = input f32[b,s,8]\n shown = input bool[b,1,s]
         z = matmul q k\n m = where shown z -inf\n p = softmax m\n o = matmul p v\n output o o",
    );
    let (fused, feed) = (compile_graph(&plain, &int8()).unwrap().graph, feed(&plain, 3, 70));
    let [plain, expanded, fused] =
        [plain, fused.unfused(&Cpu::default()).unwrap(), fused].map(|graph| run(&graph, Cpu::default(), &feed));
    assert!(agreement(&fused, &expanded) > 55.0 && agreement(&fused, &plain) < 50.0);
}

#[test]
fn a_sequence_does_not_feel_its_padding_or_its_neighbours() {
    let graph = load(ENCODER, &int8()).unwrap().graph;
    let first_rows = |ids: Vec<i64>, mask: Vec<i64>, batch: usize| {
        let shape = [batch, ids.len() / batch];
        let feed =
            vec![("input_ids".into(), Tensor::new(&shape, ids)), ("attention_mask".into(), Tensor::new(&shape, mask))];
        run(&graph, Cpu::default(), &feed)[0].1.to_f64()[..3 * 64].to_vec()
    };
    let padded = first_rows(vec![5, 6, 7, 99, 0, 1, 2, 3, 4, 200], vec![1, 1, 1, 0, 0, 1, 1, 1, 1, 1], 2);
    assert_eq!(padded, first_rows(vec![5, 6, 7], vec![1; 3], 1));
}

const LAYER: &str = "x = input f32[s,32]\n w = constant f32[32,32]\n y = matmul x w\n output y y";

/// Inputs in which `change` has been given each value and its channel.
fn shaped(change: impl Fn(usize, f32) -> f32) -> Feed {
    let values = feed(&graph(LAYER), 1, 64)[0].1.values::<f32>().unwrap().to_vec();
    vec![(
        "x".into(),
        Tensor::new(&[64, 32], values.into_iter().enumerate().map(|(at, x)| change(at % 32, x)).collect()),
    )]
}

/// The layer's accuracy on `feed`, calibrated on `calibration` if there is any.
fn accuracy(plain: &qfuse_ir::Graph, calibration: Option<&Feed>, feed: &Feed) -> anyhow::Result<f64> {
    let folder = tempfile::tempdir()?;
    calibration.map(|batch| npz::write(&folder.path().join("batch.npz"), batch)).transpose()?;
    let quantized =
        compile_graph(plain, &Options { calibration: calibration.map(|_| folder.path().into()), ..int8() })?.graph;
    Ok(agreement(&run(&quantized, Cpu::default(), feed), &run(plain, Cpu::default(), feed)))
}

#[test]
fn calibration_tames_a_loud_channel_that_the_weights_barely_read() {
    let damping = format!("d = constant f32[32,1] 0.01{}\n v = mul w d\n y = matmul x v", " 1".repeat(31));
    let (plain, loud) = (
        graph(&LAYER.replace("y = matmul x w", &damping)),
        shaped(|channel, x| if channel == 0 { 100.0 * x } else { x }),
    );
    assert!(accuracy(&plain, None, &loud).unwrap() < 30.0 && accuracy(&plain, Some(&loud), &loud).unwrap() > 40.0);
}

#[test]
fn a_channel_that_calibration_found_silent_does_not_drown_the_others() {
    let silent = shaped(|channel, x| if channel == 0 { 1e-9 * x } else { x });
    assert!(accuracy(&graph(LAYER), Some(&silent), &shaped(|_, x| x)).unwrap() > 38.0);
}

#[test]
fn bad_calibration_data_is_named() {
    let (plain, good) = (graph(LAYER), shaped(|_, x| x));
    let message = refusal(accuracy(&plain, Some(&shaped(|_, _| f32::NAN)), &good));
    assert!(message.contains("batch.npz") && message.contains("NaN"), "{message}");
    assert!(refusal(accuracy(&plain, Some(&vec![]), &good)).contains("batch.npz: input 'x' is missing"));
    let empty = tempfile::tempdir().unwrap();
    assert!(
        refusal(compile_graph(&plain, &Options { calibration: Some(empty.path().into()), ..int8() }))
            .contains("holds no .npz")
    );
}
