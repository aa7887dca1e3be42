use qfuse::{Cpu, Isa, Options, Quantize, Session, Tensor, load};
use qfuse_tests::{ENCODER, agreement, feed, graph, refusal, run};
use std::num::NonZero;

fn encoders() -> [qfuse_ir::Graph; 2] {
    [None, Some(Quantize::Int8)]
        .map(|quantize| load(ENCODER, &Options { quantize, ..Options::default() }).unwrap().graph)
}

#[test]
fn no_result_depends_on_the_thread_count() {
    for graph in encoders() {
        for (batch, length) in [(1, 5), (1, 300), (9, 33), (40, 7)] {
            let feed = feed(&graph, batch, length);
            let [one, rest @ ..] = [1, 2, 3, 7]
                .map(|threads| run(&graph, Cpu { threads: NonZero::new(threads).unwrap(), ..Cpu::default() }, &feed));
            assert!(rest.iter().all(|many| agreement(many, &one) == f64::INFINITY), "{batch}x{length}");
        }
    }
}

#[test]
fn instruction_sets_agree() {
    for (graph, least) in encoders().iter().zip([110.0, 35.0]) {
        let feed = feed(graph, 2, 37);
        let wanted = run(graph, Cpu::default(), &feed);
        assert!(Isa::available().all(|isa| agreement(&run(graph, Cpu::new(Some(isa), None), &feed), &wanted) > least));
    }
}

#[test]
fn one_session_serves_concurrent_callers_with_changing_shapes() {
    let [_, graph] = encoders();
    let session = Session::new(&graph, Cpu::new(None, NonZero::new(3))).unwrap();
    let feeds = [(1, 9), (4, 60), (2, 1)].map(|(batch, length)| feed(&graph, batch, length));
    let wanted = feeds.each_ref().map(|feed| run(&graph, Cpu::default(), feed));
    std::thread::scope(|scope| {
        for caller in 0..4 {
            let (session, feeds, wanted) = (&session, &feeds, &wanted);
            scope.spawn(move || {
                for case in (caller..caller + 60).map(|turn| turn / 2 % 3) {
                    assert_eq!(agreement(&session.run(&feeds[case]).unwrap(), &wanted[case]), f64::INFINITY);
                }
            });
        }
    });
}

const TWO_OUTPUTS: &str = "
    x = input f32[n]
    ids = input i64[n]
    table = constant f32[3] 10 20 30
    picked = gather(0) table ids
    doubled = add x x
    output picked picked
    output doubled doubled";

#[test]
fn work_for_outputs_that_are_not_asked_for_is_skipped() {
    let session = Session::new(&graph(TWO_OUTPUTS), Cpu::default()).unwrap();
    let (x, ids) = (Tensor::vector(vec![1.5f32]), Tensor::vector(vec![3i64]));
    let inputs = [("x", x.view()), ("ids", ids.view())];
    assert_eq!(session.run_views(&inputs, Some(&["doubled"])).unwrap(), [Tensor::vector(vec![3f32])]);
    assert_eq!(
        refusal(session.run_views(&inputs, None)),
        "node 'picked': index 3, at position 0, is outside a table of 3 entries"
    );
    assert!(refusal(session.run_views(&inputs, Some(&["tripled"]))).contains("no output 'tripled'"));
}

#[test]
fn wrong_inputs_are_named() {
    let session = Session::new(&graph(TWO_OUTPUTS), Cpu::default()).unwrap();
    let x = ("x".to_string(), Tensor::vector(vec![1f32, 2.0]));
    let with = |name: &str, tensor| refusal(session.run(&[x.clone(), (name.into(), tensor)]));
    assert!(refusal(session.run(std::slice::from_ref(&x))).contains("input 'ids' is missing"));
    assert!(with("idz", Tensor::vector(vec![0i64; 2])).contains("no input 'idz'"));
    assert!(with("ids", Tensor::vector(vec![0i32; 2])).contains("'ids': it has type int32, but the model takes int64"));
    assert!(with("ids", Tensor::new(&[1, 2], vec![0i64; 2])).contains("shape [1,2], but the model takes [n]"));
    assert!(with("ids", Tensor::vector(vec![0i64; 3])).contains("axis 'n' has size 3, but in input 'x' it has 2"));
}

#[test]
fn a_sequence_longer_than_the_position_table_is_refused() {
    for graph in encoders() {
        let session = Session::new(&graph, Cpu::default()).unwrap();
        assert!(refusal(session.run(&feed(&graph, 1, 513))).contains("[1,513,64] and [512,64] do not broadcast"));
        assert!(session.run(&feed(&graph, 1, 512)).is_ok());
    }
}

#[test]
fn sizes_and_ranks_may_come_from_data() {
    let graph = graph("x = input f32[n]\n shape = input i64[rank]\n y = reshape x shape\n z = relu y\n output z z");
    let session =
        Session::new(&qfuse::compile_graph(&graph, &Options::default()).unwrap().graph, Cpu::default()).unwrap();
    let run = |shape: &[i64]| {
        session.run(&[("x".into(), Tensor::vector(vec![1f32; 6])), ("shape".into(), Tensor::vector(shape.to_vec()))])
    };
    for (shape, wanted) in [(&[2, -1][..], &[2, 3][..]), (&[3, 2], &[3, 2]), (&[1, 6, 1], &[1, 6, 1])] {
        assert_eq!(run(shape).unwrap()[0].1.shape(), wanted);
    }
    assert!(refusal(run(&[4, -1])).contains("cannot reshape [6] to [4,-1]"));
}

#[test]
fn no_more_threads_are_started_than_can_run() {
    assert_eq!(Cpu::new(None, NonZero::new(1000)).threads, std::thread::available_parallelism().unwrap());
    assert_eq!(Cpu::new(None, NonZero::new(1)).threads.get(), 1);
}

#[test]
fn threads_that_share_one_long_token_give_the_codes_of_one_thread() {
    let graph = qfuse_tests::graph("x = input f32[b,s]\nc = quantize-tokens x\noutput c c\noutput s c.1\noutput z c.2");
    let feed = feed(&graph, 2, 100_003);
    let [one, many] =
        [1, 3].map(|threads| run(&graph, Cpu { threads: NonZero::new(threads).unwrap(), ..Cpu::default() }, &feed));
    assert_eq!(qfuse_tests::agreement(&one, &many), f64::INFINITY);
}
