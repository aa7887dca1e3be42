//! Calls that leave out padding, against the same graph computing every token.

use itertools::Itertools;
use qfuse::report::Report;
use qfuse::{Cpu, Feed, Options, Padding, Quantize, Session, Tensor, compile_graph};
use qfuse_cuda::{Card, Cuda};
use qfuse_ir::Graph;
use qfuse_tests::{agreement, graph, refusal, run};

const TOKENS: usize = 20;
const KEY_MASK: &str = "
    hidden = sub 1.0 mask
    row = mul hidden -3.4e38
    bias = reshape row [b,1,1,s]";
const CAUSAL_MASK: &str = "
    positions = range i64:0 [s] i64:1
    column = reshape positions [s,1]
    causal = less-or-equal positions column
    real = cast(\"bool\") mask
    keys = reshape real [b,1,1,s]
    shown = and causal keys
    bias = where shown 0.0 -3.4e38";
const MEAN: &str = "
    weights = reshape mask [b,s,1]
    weighted = mul x2 weights
    y = reduce({\"axes\":{\"start\":1,\"end\":2},\"reduction\":\"sum\"}) weighted
    output y y";
const MAXIMUM: &str = "
    is_real = cast(\"bool\") mask
    each = reshape is_real [b,s,1]
    filled = where each x2 -1e9
    y = reduce({\"axes\":{\"start\":1,\"end\":2},\"reduction\":\"max\"}) filled
    output y y";
const PRODUCT: &str = "weights = reshape mask [b,1,s]\ny = matmul weights x2\noutput y y";
const FIRST: &str = "y = gather(1) x2 i64:0\noutput y y";
const LAST_TWO: &str = "y = slice({\"axis\":1,\"step\":1}) x2 [-2] [9223372036854775807]\noutput y y";
const ROWS: &str = "output rows x2";

/// Two encoder layers, the second with rotary embedding, that give `x2`.
fn encoder(mask: &str, head: &str) -> Graph {
    let layer = |index: usize| {
        let rotated = |name: &str| match index {
            0 => format!("{name}r = reshape {name}h [b,2,s,16]"),
            _ => format!("{name}r = heads({{\"heads\":null,\"order\":[0,1,2,3],\"group\":1}}) {name}h angles angles"),
        };
        let project = |name: &str| {
            format!(
                "{name}w = constant f32[32,32]
                {name} = matmul x{index} {name}w
                {name}s = reshape {name} [b,s,2,16]
                {name}h = transpose([0,2,1,3]) {name}s"
            )
        };
        let (projections, next) = (["q", "k", "v"].map(project).join("\n"), index + 1);
        format!(
            "{projections}\n{}\n{}
            kt = transpose([0,1,3,2]) kr
            scores = matmul qr kt
            scaled = mul scores 0.03
            masked = add scaled bias
            p = softmax masked
            a = matmul p vh
            at = transpose([0,2,1,3]) a
            merged = reshape at [b,s,32]
            ow = constant f32[32,32]
            o = matmul merged ow
            sum = add o x{index}
            x{next} = normalize({{\"kind\":\"layer\",\"epsilon\":1e-5}}) sum",
            rotated("q"),
            rotated("k")
        )
    };
    graph(&format!(
        "ids = input i64[b,s]
        mask = input f32[b,s]
        angles = input f32[s,16]
        table = constant f32[50,32]
        x0 = gather(0) table ids
        {mask}\n{}\n{}\n{head}",
        layer(0),
        layer(1)
    ))
}

fn compiled(plain: &Graph, quantize: Option<Quantize>, padding: Padding) -> Graph {
    let options = Options { quantize, min_snr: quantize.map(|_| 0.0), padding: Some(padding), ..Options::default() };
    compile_graph(plain, &options).unwrap().graph
}

/// Padding on the right, on the left and in holes, and rows that are empty, full, single and neither 0 nor 1.
fn masks() -> Vec<[f32; TOKENS]> {
    let rows: [fn(usize) -> f32; 8] = [
        |at| (at < 7).into(),
        |at| (at >= 11).into(),
        |at| (at % 5 == 2).into(),
        |_| 0.0,
        |_| 1.0,
        |at| (at == 4).into(),
        |at| [0.0, 0.5, 1.0, 0.5, 0.0][at / 4],
        |at| [0.0, 0.25, 0.0, -1e-3, 0.0][at / 4],
    ];
    rows.map(std::array::from_fn).into()
}

/// `padding_id` is the token wherever the mask is zero.
fn inputs(masks: &[[f32; TOKENS]], padding_id: i64) -> Feed {
    let (mask, shape) = (masks.concat(), [masks.len(), TOKENS]);
    let ids = mask.iter().enumerate().map(|(at, &shown)| if shown == 0.0 { padding_id } else { at as i64 * 7 % 50 });
    let angles = (0..TOKENS * 16).map(|at| (at as f32).cos()).collect();
    vec![
        ("ids".into(), Tensor::new(&shape, ids.collect())),
        ("mask".into(), Tensor::new(&shape, mask)),
        ("angles".into(), Tensor::new(&[TOKENS, 16], angles)),
    ]
}

/// Whether a call reads its padding tokens, which shows when they lie outside the table.
fn reads_padding(graph: &Graph, mask: [f32; TOKENS], outputs: Option<&[&str]>) -> bool {
    let (session, feed) = (Session::new(graph, Cpu::default()).unwrap(), inputs(&[mask], 999));
    session.run_views(&feed.iter().map(|(name, tensor)| (&**name, tensor.view())).collect_vec(), outputs).is_err()
}

#[test]
fn every_mask_gives_the_answers_of_the_plain_graph() {
    let heads = [MEAN, MAXIMUM, PRODUCT, FIRST, LAST_TWO, ROWS];
    for (mask, head) in [KEY_MASK, CAUSAL_MASK].into_iter().cartesian_product(heads) {
        let plain = encoder(mask, head);
        let session = Session::new(&compiled(&plain, None, Padding::Exact), Cpu::default()).unwrap();
        // One session, so that what a call leaves in memory is there for the next.
        for masks in [masks(), masks()[..2].into()].into_iter().chain(masks().into_iter().map(|mask| vec![mask])) {
            let feed = inputs(&masks, 0);
            let db = agreement(&session.run(&feed).unwrap(), &run(&plain, Cpu::default(), &feed));
            assert!(db > 95.0, "{db} dB for {masks:?} with {mask} and {head}");
        }
    }
}

#[test]
fn rows_whose_softmax_is_undefined_stay_so() {
    let plain = encoder(&CAUSAL_MASK.replace("-3.4e38", "-inf"), MEAN);
    let [packed, whole] = [Padding::Exact, Padding::Keep]
        .map(|how| run(&compiled(&plain, None, how), Cpu::default(), &inputs(&masks(), 0)));
    assert!(agreement(&packed, &whole) > 95.0 && whole[0].1.to_f64().iter().any(|value| value.is_nan()));
}

#[test]
fn quantized_models_give_the_same_with_and_without_their_padding() {
    let with_residual = format!("w = constant f32[32,32]\n p = matmul x2 w\n x2 = add p x2\n{MEAN}");
    for head in [MEAN, FIRST, &with_residual] {
        let graphs =
            [Padding::Exact, Padding::Keep].map(|how| compiled(&encoder(KEY_MASK, head), Some(Quantize::Int8), how));
        assert!(!reads_padding(&graphs[0], masks()[0], None));
        let [packed, whole] = graphs.map(|graph| run(&graph, Cpu::default(), &inputs(&masks()[..5], 0)));
        assert!(agreement(&packed, &whole) > 90.0);
    }
}

#[test]
fn padding_is_left_out_only_where_it_cannot_reach_an_output() {
    let [right, left] = [masks()[0], masks()[1]];
    let reads =
        |mask, head: &str, padding, row| reads_padding(&compiled(&encoder(mask, head), None, padding), row, None);
    for head in [MEAN, MAXIMUM, PRODUCT, FIRST] {
        assert!(!reads(KEY_MASK, head, Padding::Exact, right) && !reads(CAUSAL_MASK, head, Padding::Exact, right));
        assert!(reads(KEY_MASK, head, Padding::Keep, right));
    }
    assert!(!reads(KEY_MASK, LAST_TWO, Padding::Exact, left) && reads(KEY_MASK, LAST_TWO, Padding::Exact, right));
    assert!(reads(KEY_MASK, FIRST, Padding::Exact, left) && reads(KEY_MASK, ROWS, Padding::Exact, right));
    assert!(reads(&KEY_MASK.replace("-3.4e38", "-20.0"), MEAN, Padding::Exact, right), "a soft mask hides nothing");

    let both = compiled(&encoder(KEY_MASK, &format!("{MEAN}\n{ROWS}")), None, Padding::Exact);
    assert!(reads_padding(&both, right, None) && !reads_padding(&both, right, Some(&["y"])));
}

#[test]
fn readers_that_mix_all_tokens_are_named() {
    for (head, culprit) in [
        (MEAN.replace("weighted\n", "x2\n"), "reduce of 'y'"),
        (format!("c = dynamic-quantize x2\nx2 = dequantize c c.1 c.2\n{MEAN}"), "takes all tokens"),
    ] {
        let plain = encoder(KEY_MASK, &head);
        let saving = Report::new(&compile_graph(&plain, &Options::default()).unwrap()).padding;
        assert!(saving.kernels == 0 && saving.note.contains(culprit), "{saving:?}");
        let skipping = Options { padding: Some(Padding::Skip), ..Options::default() };
        assert!(refusal(compile_graph(&plain, &skipping)).contains(culprit));
    }
}

#[test]
fn the_report_and_the_count_of_products_show_what_is_saved() {
    let model = compile_graph(&encoder(KEY_MASK, FIRST), &Options::default()).unwrap();
    // Of two layers with four square matrices each, the last one runs on one token.
    let Report { padding, dead_rows, .. } = Report::new(&model);
    assert_eq!((padding.share, dead_rows.share), (7.0 / 8.0, 1.0 / 8.0));
    let nodes = Session::new(&model.graph, Cpu::default()).unwrap().multiply_adds(&inputs(&masks()[..1], 0)).unwrap();
    assert_eq!(nodes.iter().sum::<u64>(), (7 * 7 + 1) * 32 * 32 + (7 * 7 + 7) * 2 * 32);
}

#[test]
fn skipping_zeroes_the_padded_rows_and_keeps_the_rest() {
    let plain = encoder(KEY_MASK, &format!("{ROWS}\n{FIRST}"));
    let skipping = compiled(&plain, None, Padding::Skip);
    assert!(!reads_padding(&skipping, masks()[0], None));
    for masks in [&masks()[..6], &masks()[4..5], &[std::array::from_fn(|at| (at != 3).into())]] {
        let feed = inputs(masks, 0);
        let mut wanted = run(&plain, Cpu::default(), &feed);
        let (rows, shown) = (wanted[0].1.to_f64(), masks.concat());
        let zeroed = rows.iter().enumerate().map(|(at, &value)| value as f32 * shown[at / 32]).collect();
        wanted[0].1 = Tensor::new(wanted[0].1.shape(), zeroed);
        assert!(agreement(&run(&skipping, Cpu::default(), &feed), &wanted) > 95.0, "{masks:?}");
    }
}

#[test]
fn a_refusal_gives_the_position_that_the_caller_knows() {
    let session = Session::new(&compiled(&encoder(KEY_MASK, MEAN), None, Padding::Exact), Cpu::default()).unwrap();
    let mut feed = inputs(&masks()[..2], 0);
    feed[0].1 = Tensor::new(&[2, TOKENS], (0..2 * TOKENS).map(|at| if at == 33 { 77i64 } else { 1 }).collect());
    assert!(refusal(session.run(&feed)).contains("index 77, at position 33"));
}

/// Enough sequences for a GPU to pack, most of them short.
fn large_batch(kinds: usize) -> Vec<[f32; TOKENS]> {
    masks().into_iter().take(kinds).chain([masks()[0]; 40]).collect()
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "needs NVRTC")]
fn a_gpu_packs_the_calls_that_it_may_and_their_kernels_compile() {
    let packs = |head: &str, padding, masks: &[[f32; TOKENS]]| {
        let (graph, card) =
            (compiled(&encoder(KEY_MASK, head), None, padding), Card { capability: 80, multiprocessors: 8 });
        let kernels = Cuda::default().kernels(&graph, &inputs(masks, 0), card).unwrap();
        let packed = kernels.iter().filter(|kernel| kernel.source.contains("i32* starts"));
        packed.filter(|kernel| !qfuse_cuda::compile(kernel, card.capability).unwrap().is_empty()).count() == 2
    };
    assert!(packs(MEAN, Padding::Exact, &large_batch(8)) && packs(ROWS, Padding::Skip, &large_batch(8)));
    assert!(!packs(MEAN, Padding::Keep, &large_batch(8)) && !packs(ROWS, Padding::Exact, &large_batch(8)));
    assert!(!packs(MEAN, Padding::Exact, &[masks()[4]; 40]));
}

#[test]
#[ignore = "needs a GPU"]
fn on_a_card_every_mask_gives_the_answers_of_the_cpu() {
    let heads = [MEAN, MAXIMUM, PRODUCT, FIRST, LAST_TWO, ROWS];
    let undefined = CAUSAL_MASK.replace("-3.4e38", "-inf");
    for (mask, head) in [KEY_MASK, CAUSAL_MASK].into_iter().cartesian_product(heads).chain([(&*undefined, MEAN)]) {
        for (quantize, padding, least) in
            [(None, Padding::Exact, 95.0), (None, Padding::Skip, 95.0), (Some(Quantize::Int8), Padding::Exact, 20.0)]
        {
            let graph = compiled(&encoder(mask, head), quantize, padding);
            let session = Cuda::default().open(&graph, Cpu::default()).unwrap();
            for masks in [large_batch(8), large_batch(0), masks()[..3].into()] {
                let feed = inputs(&masks, 0);
                let db = agreement(&session.run(&feed).unwrap(), &run(&graph, Cpu::default(), &feed));
                assert!(
                    db > least,
                    "{db} dB for {} masks, {quantize:?} and {padding:?} with {mask} and {head}",
                    masks.len()
                );
            }
        }
    }
}
