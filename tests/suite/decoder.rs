use itertools::iproduct;
use qfuse::{Cpu, Decoder, Feed, Isa, Options, Quantize, Session, Tensor, compile_graph};
use qfuse_ir::{Graph, Op};
use qfuse_tests::{agreement, feed, graph, refusal, run};
use std::sync::Arc;

const LAYER: &str = "
    x = input f32[b,s,16]
    past_keys = input f32[b,2,past,8]
    past_values = input f32[b,2,past,8]
    split = reshape x [b,s,2,8]
    h = transpose([0,2,1,3]) split
    v = tanh h
    keys = concat(2) past_keys h
    values = concat(2) past_values v
    kt = transpose([0,1,3,2]) keys
    z = matmul h kt
    p = softmax z
    o = matmul p values
    output keys keys
    output o o
    output values values";

fn decoder(text: &str) -> anyhow::Result<Decoder> {
    Decoder::new(Arc::new(Session::new(&compile_graph(&graph(text), &Options::default())?.graph, Cpu::default())?))
}

#[test]
fn a_cache_inside_gives_what_passing_it_does() {
    let (plain, mut decoder) = (graph(LAYER), decoder(LAYER).unwrap());
    assert_eq!((decoder.inputs().len(), decoder.outputs().len()), (1, 1));
    for batch in [1, 3] {
        let mut past: Feed = feed(&plain, batch, 0).split_off(1);
        // Across two growths of the cache.
        for tokens in [250, 1, 7, 1, 300, 1] {
            let x = feed(&plain, batch, tokens).swap_remove(0);
            let [keys, o, values] = run(&plain, Cpu::default(), &[vec![x.clone()], past].concat()).try_into().unwrap();
            past = vec![("past_keys".into(), keys.1), ("past_values".into(), values.1)];
            // Neither a step that is taken back nor one that fails leaves a trace.
            let before = decoder.tokens();
            decoder.step(&[("x", feed(&plain, batch, 2)[0].1.view())]).unwrap();
            assert!(refusal(decoder.step(&[("x", feed(&plain, 2, 1)[0].1.view())])).contains("batch size differs"));
            decoder.truncate(before);
            let got = decoder.step(&[("x", x.1.view())]).unwrap().remove(0);
            assert!(agreement(&vec![("o".into(), got)], &vec![o]) > 110.0);
        }
        assert_eq!(decoder.tokens(), 560);
        decoder.truncate(0);
    }
}

#[test]
fn threads_that_share_one_head_append_what_one_thread_does() {
    let plain = graph(&LAYER.replace("2,past,8", "1,past,16").replace("s,2,8", "s,1,16"));
    let fused = compile_graph(&plain, &Options::default()).unwrap().graph;
    assert!(fused.nodes().any(|node| matches!(fused[node].op, Op::Heads(_))));
    let three = Cpu { threads: 3.try_into().unwrap(), ..Cpu::default() };
    for (past, tokens) in [(3001, 1), (700, 1500), (0, 2001)] {
        let feed = [&feed(&plain, 1, tokens)[..1], &feed(&plain, 1, past)[1..]].concat();
        assert!(agreement(&run(&fused, three, &feed), &run(&plain, Cpu::default(), &feed)) > 100.0);
    }
}

#[test]
fn heads_that_share_keys_read_them_from_the_past_and_still_return_them() {
    let layer = |heads: usize, past: usize| {
        let all = past + 1;
        graph(&format!(
            "x = input f32[1,1,180]\n new = input f32[1,1,60]\n mask = input f32[1,{heads},1,{all}]
            past_keys = input f32[1,3,{past},20]\n past_values = input f32[1,3,{past},20]
            split = reshape x [1,1,9,20]\n q = transpose([0,2,1,3]) split
            cut = reshape new [1,1,3,20]\n k = transpose([0,2,1,3]) cut\n v = tanh k
            keys = concat(2) past_keys k\n values = concat(2) past_values v
            k5 = reshape keys [1,3,1,{all},20]\n ke = expand k5 [1,3,3,{all},20]\n k9 = reshape ke [1,9,{all},20]
            v5 = reshape values [1,3,1,{all},20]\n ve = expand v5 [1,3,3,{all},20]\n v9 = reshape ve [1,9,{all},20]
            kt = transpose([0,1,3,2]) k9\n z = matmul q kt\n masked = add z mask\n p = softmax masked
            o = matmul p v9\n merged = transpose([0,2,1,3]) o\n y = reshape merged [1,1,180]
            output y y\n output keys keys\n output values values"
        ))
    };
    // A mask for each head keeps the heads apart.
    for (heads, past, threads) in iproduct!([1, 9], [5, 701], [1, 2, 3]) {
        let plain = layer(heads, past);
        let fused = compile_graph(&plain, &Options::default()).unwrap().graph;
        assert!(
            fused.nodes().any(
                |node| matches!(&fused[node].op, Op::Attention(how) if how.views[1].group == 3 && how.merge_heads)
            )
        );
        let (feed, cpu) = (feed(&plain, 1, 1), Cpu { threads: threads.try_into().unwrap(), ..Cpu::default() });
        assert!(agreement(&run(&fused, cpu, &feed), &run(&plain, Cpu::default(), &feed)) > 100.0);
    }
}

#[test]
fn a_past_with_another_reader_is_no_cache() {
    let text = format!("{LAYER}\n sum = add past_keys past_values\n output sum sum");
    assert!(refusal(decoder(&text)).contains("no KV cache"));
}

#[test]
fn a_table_and_its_transposed_copy_are_stored_once() {
    let matrices = |graph: &Graph| {
        graph
            .nodes()
            .filter(|&node| matches!(&graph[node].op, Op::Constant(tensor) if tensor.count() == 70 * 18))
            .count()
    };
    let tied = "ids = input i64[s]\n table = constant f32[70,18]\n w = transpose([1,0]) table
                x = gather(0) table ids\n y = matmul x w\n output y y";
    let ids = vec![("ids".into(), Tensor::vector(vec![69i64, 0, 33]))];
    for (quantize, least) in [(None, 120.0), (Some(Quantize::Int8), 38.0)] {
        let options = Options { quantize, ..Options::default() };
        let (plain, apart) = (graph(tied), graph(&tied.replace("transpose([1,0]) table", "constant f32[18,70]")));
        let fused = compile_graph(&plain, &options).unwrap().graph;
        assert_eq!([&plain, &fused, &compile_graph(&apart, &options).unwrap().graph].map(matrices), [2, 1, 2]);
        // The rows are then looked up in the packed weights, whose layout depends on the instruction set.
        for isa in Isa::available() {
            assert!(
                agreement(&run(&fused, Cpu { isa, ..Cpu::default() }, &ids), &run(&plain, Cpu::default(), &ids))
                    > least
            );
        }
    }
}
