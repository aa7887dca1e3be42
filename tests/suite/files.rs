use prost::Message;
use qfuse::report::Report;
use qfuse::{Cpu, Options, Quantize, compile, compile_graph, load, qf};
use qfuse_tests::{ENCODER, agreement, feed, graph, refusal, run, try_graph};
use serde_json::json;
use std::fs;
use tract_onnx::pb::NodeProto;

#[test]
fn a_qf_holds_the_whole_model_and_is_the_same_each_time() {
    let (folder, options) =
        (tempfile::tempdir().unwrap(), Options { quantize: Some(Quantize::Int8), ..Options::default() });
    let [first, second] = ["first.qf", "second"].map(|name| folder.path().join(name));
    let compiled = compile(ENCODER, &first, &options).unwrap();
    compile(ENCODER, &second, &options).unwrap();
    assert!(fs::read(&first).unwrap() == fs::read(&second).unwrap());
    let (loaded, feed) = (load(&second, &Options::default()).unwrap(), feed(&compiled.graph, 2, 9));
    assert_eq!(Report::new(&loaded).to_string(), Report::new(&compiled).to_string());
    assert_eq!(
        agreement(&run(&loaded.graph, Cpu::default(), &feed), &run(&compiled.graph, Cpu::default(), &feed)),
        f64::INFINITY
    );
    assert!(refusal(load(&first, &options)).contains("compiled already"));
}

#[test]
fn damaged_and_newer_files_are_refused() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.qf");
    compile(ENCODER, &path, &Options::default()).unwrap();
    let whole = fs::read(&path).unwrap();
    let refused = |bytes: &[u8]| {
        fs::write(&path, bytes).unwrap();
        refusal(qf::load(&path))
    };
    assert!(refused(&whole[..whole.len() - 1]).contains("model.qf: it is truncated"));
    assert!(refused(b"").contains("not a .qf"));
    let digit = whole.windows(9).position(|window| window == br#"version\""#).unwrap() + 10;
    assert!(
        refused(&[&whole[..digit], b"9", &whole[digit + 1..]].concat())
            .contains("version 9, and this qfuse reads up to version 2")
    );
    let mut flipped = whole.clone();
    flipped[whole.len() / 2] ^= 1;
    assert!(refused(&flipped).contains("its checksum does not match"));
    assert!(refused(&[&whole[..digit], b"1", &whole[digit + 1..]].concat()).contains("its checksum does not match"));
}

#[test]
fn a_qf_is_held_to_the_terms_of_import() {
    let (folder, heads) =
        (tempfile::tempdir().unwrap(), r#"{"heads":null,"order":[0,1,2],"group":4611686018427387904}"#);
    let repeated = try_graph(&format!("x = input f32[3,4,8]\n y = heads({heads}) x\n output y y"));
    assert!(refusal(repeated).contains("groups of 4611686018427387904 heads"));

    // tract would run these: an operator that is not on the list, and one that takes all memory at this rank.
    for (operator, message) in [("Abs", "tract is not known to have it"), ("DFT", "fewer than two axes")] {
        let node = NodeProto {
            op_type: operator.into(),
            input: vec!["x".into()],
            output: vec!["y".into()],
            ..Default::default()
        };
        let definition = [&[0x0a], &node.encode_length_delimited_to_vec()[..], &[0x10, 20]].concat();
        let foreign = json!({"operator": "Tan", "definition": definition, "results": [{"dtype": "f32", "shape": []}]});
        let crafted = graph(&format!("x = input f32[]\n y = foreign({foreign}) x\n output y y"));
        let path = folder.path().join("crafted.qf");
        qf::save(&compile_graph(&crafted, &Options::default()).unwrap(), &path).unwrap();
        assert!(refusal(qfuse::open(&path, &Options::default()).unwrap().run(&feed(&crafted, 1, 1))).contains(message));
    }
}

#[test]
fn the_text_form_reads_back() {
    let text =
        load(ENCODER, &Options { quantize: Some(Quantize::Int8), ..Options::default() }).unwrap().graph.to_string();
    let kernels = |text: &str| -> Vec<String> {
        text.lines()
            .filter_map(|line| Some(format!("{} {}", line.split(' ').nth(2)?, line.split_once(" : ")?.1)))
            .collect()
    };
    assert!(kernels(&text).len() > 20);
    assert_eq!(kernels(&graph(&text).to_string()), kernels(&text));
}

#[test]
fn released_files_still_give_their_answers() {
    let folder = std::path::Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/released"));
    let feed = qfuse::npz::read(&folder.join("inputs.npz")).unwrap();
    for name in ["v1-int8", "v1-int4", "v2-fp8"] {
        let model = qf::load(&folder.join(name).with_extension("qf")).unwrap();
        let wanted = qfuse::npz::read(&folder.join(name).with_extension("npz")).unwrap();
        // Another instruction set may round a few codes the other way.
        assert!(agreement(&run(&model.graph, Cpu::default(), &feed), &wanted) > 40.0, "{name}");
        assert_eq!(model.accuracy.unwrap().snr.len(), wanted.len());
    }
}
