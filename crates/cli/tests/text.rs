//! Text, JSON and the long-lived mode, through an executable.

use qfuse::{Cpu, Options, Tensor, compile_graph, npz, qf};
use serde_json::{Value, json};
use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Output, Stdio};
use std::{fs, path::Path};
use tempfile::TempDir;

/// Its logits are the sums of the words' rows, and those of a second text count twice.
const CLASSIFIER: &str = "
    input_ids = input i64[batch,tokens]
    attention_mask = input i32[batch,tokens]
    token_type_ids = input i64[batch,tokens]
    table = constant f32[8,2]
    rows = gather(0) table input_ids
    mask = cast(\"f32\") attention_mask
    types = cast(\"f32\") token_type_ids
    both = add mask types
    weights = reshape both [batch,1,tokens]
    sums = matmul weights rows
    logits = reshape sums [batch,2]
    output logits logits";
const WORDS: [(&str, [f32; 2]); 8] = [
    ("[PAD]", [100.0, 0.0]),
    ("[UNK]", [0.0, 0.0]),
    ("[CLS]", [0.0, 0.0]),
    ("[SEP]", [0.0, 0.0]),
    ("fine", [0.0, 1.0]),
    ("dull", [1.0, 0.0]),
    ("café", [0.0, 3.0]),
    ("_", [0.0, 5.0]),
];

fn call(program: impl AsRef<Path>, folder: &TempDir, arguments: &[&str]) -> Result<String, String> {
    let Output { status, stdout, stderr } =
        Command::new(program.as_ref()).args(arguments).current_dir(folder).env_clear().output().unwrap();
    assert!(matches!(status.code(), Some(0 | 1)), "{status}: {}", String::from_utf8_lossy(&stderr));
    if status.success() { Ok(String::from_utf8(stdout).unwrap()) } else { Err(String::from_utf8(stderr).unwrap()) }
}

fn qfuse(folder: &TempDir, arguments: &str) -> Result<String, String> {
    call(env!("CARGO_BIN_EXE_qfuse"), folder, &arguments.split(' ').collect::<Vec<_>>())
}

fn run(folder: &TempDir, arguments: &[&str]) -> Result<String, String> {
    call(folder.path().join("program"), folder, &[&["run"], arguments].concat())
}

fn write(folder: &TempDir, name: &str, contents: impl AsRef<[u8]>) {
    fs::write(folder.path().join(name), contents).unwrap();
}

/// A folder with the classifier as `model.qf` and as `program`, its tokenizer's files, and `encoder.onnx`.
fn folder() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let table = |_: &_| Tensor::new(&[8, 2], WORDS.iter().flat_map(|(_, row)| *row).collect());
    let model = compile_graph(&qfuse_ir::text::parse(CLASSIFIER, &Cpu::default(), table).unwrap(), &Options::default());
    qf::save(&model.unwrap(), &folder.path().join("model.qf")).unwrap();
    let vocabulary: Value = WORDS.iter().enumerate().map(|(id, (word, _))| (*word, id)).collect();
    let tokenizer = json!({
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " _ "},
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3]},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "[UNK]"},
    });
    write(&folder, "tokenizer.json", tokenizer.to_string());
    write(&folder, "tokenizer_config.json", r#"{"model_max_length": 6, "pad_token": "[PAD]"}"#);
    write(&folder, "config.json", r#"{"id2label": {"1": "GOOD", "0": "BAD"}}"#);
    write(&folder, "encoder.onnx", include_bytes!("../../../models/encoder.onnx"));
    qfuse(&folder, "compile model.qf -o program --executable --tokenizer tokenizer.json").unwrap();
    folder
}

/// What is printed where GOOD's logit is this much above BAD's.
fn line(lead: f32) -> String {
    let (score, [first, second]) =
        (1.0 / (1.0 + (-lead.abs()).exp()), if lead > 0.0 { ["GOOD", "BAD"] } else { ["BAD", "GOOD"] });
    format!("{first}\t{score:.4}\t{second}\t{:.4}\n", 1.0 - score)
}

#[test]
fn an_executable_labels_texts_and_pairs() {
    let folder = folder();
    fs::remove_file(folder.path().join("tokenizer.json")).unwrap();
    let printed = |arguments: &[&str]| run(&folder, arguments).unwrap();
    assert_eq!(printed(&["--text", "fine", "--text", "-a dull dull film"]), line(1.0) + &line(-2.0));
    assert_eq!(printed(&["--text", "fine", "--pair", "dull", "--pair", "fine"]), line(-1.0) + &line(3.0));
    assert_eq!(printed(&["--text", &"fine ".repeat(9)]), line(4.0));
    for spaces in [2, 3, 4, 7, 1000] {
        assert_eq!(printed(&["--text", &format!("dull{}fine", " ".repeat(spaces))]), line(5.0));
    }
    let program = |arguments: &[&str]| call(folder.path().join("program"), &folder, arguments).unwrap();
    assert!(program(&["--help"]).contains("attention_mask  i32[batch,tokens]"));
    assert!(program(&["report"]).contains("3 kernels (0 quantized) cover 5 ONNX nodes"));
    assert_eq!(program(&["report", "--format", "graph"]), qfuse(&folder, "report program --format graph").unwrap());
    write(&folder, "texts.txt", "fine\n".repeat(33));
    assert!(program(&["bench", "-i", "texts.txt"]).contains("input_ids i64[32,3]"));
}

#[test]
fn files_of_text_are_read_as_people_save_them() {
    let folder = folder();
    let utf16 = "\u{feff}café\r\ndull".encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    for (name, contents) in [
        ("plain.txt", "café\ndull\n".as_bytes()),
        ("windows.TXT", "\u{feff}café\r\n\r\ndull\r\n \r\n".as_bytes()),
        ("wide.txt", &utf16),
        ("rows.jsonl", b"{\"text\": \"caf\\u00e9\", \"label\": 1}\n\"dull\"\n"),
        ("pairs.jsonl", b"[\"fine\", \"fine\"]\n{\"text\": \"fine\", \"pair\": \"dull\"}"),
    ] {
        write(&folder, name, contents);
        assert_eq!(run(&folder, &["-i", name]), Ok(line(3.0) + &line(-1.0)), "{name}");
    }
    for (name, contents, message) in [
        ("latin.txt", &b"fine\ncaf\xe9\n"[..], "latin.txt: line 2 is not UTF-8"),
        ("empty.txt", b"\n", "empty.txt: it holds no text"),
        ("other.jsonl", b"\"fine\"\n\n{\"sentence\": \"fine\"}", "other.jsonl: line 3: it has no field 'text'"),
        ("number.jsonl", b"{\"text\": 1.50}", "line 1: 1.5 is not a string"),
    ] {
        write(&folder, name, contents);
        assert!(run(&folder, &["-i", name]).unwrap_err().contains(message), "{name}");
    }
}

#[test]
fn an_encoder_is_calibrated_on_text_and_gives_pooled_vectors() {
    let folder = folder();
    write(&folder, "texts.txt", "fine\ndull fine café\n");
    let compile =
        "compile encoder.onnx -o encoder.qf --tokenizer . --pooling mean --quantize int8 --calibration texts.txt";
    assert!(qfuse(&folder, compile).unwrap().contains("measured on calibration data"));
    let verified = qfuse(&folder, "verify encoder.qf --reference encoder.onnx -i texts.txt --min-cosine 0.99");
    assert!(verified.unwrap().contains("2 of their inputs were also calibration data"));

    qfuse(&folder, "run encoder.onnx --tokenizer . --pooling mean -i texts.txt -o out.npz").unwrap();
    let got = npz::read(&folder.path().join("out.npz")).unwrap().remove(0).1;
    let feed = [("input_ids", vec![2i64, 4, 3]), ("attention_mask", vec![1; 3])]
        .map(|(name, values)| (name.into(), Tensor::new(&[1, 3], values)));
    let hidden =
        qfuse::open(folder.path().join("encoder.onnx"), &Options::default()).unwrap().run(&feed).unwrap()[0].1.to_f64();
    let sums: Vec<f64> = (0..64).map(|at| hidden[at] + hidden[64 + at] + hidden[128 + at]).collect();
    let length = sums.iter().map(|sum| sum * sum).sum::<f64>().sqrt();
    assert_eq!(got.shape(), [2, 64]);
    assert!(got.to_f64().iter().zip(sums).all(|(got, sum)| (got - sum / length).abs() < 1e-5));
}

#[test]
fn mistaken_files_are_named_for_what_they_are() {
    let folder = folder();
    write(&folder, "pointer.onnx", "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n");
    write(&folder, "model.pt", b"PK\x03\x04archive");
    write(&folder, "model.safetensors", b"\x02\0\0\0\0\0\0\0{}");
    write(&folder, "arctangent.onnx", include_bytes!("../../../models/arctangent.onnx"));
    for (arguments, message) in [
        ("report pointer.onnx", "pointer.onnx: it is a Git LFS pointer"),
        ("run model.qf -i pointer.onnx", "it is a Git LFS pointer"),
        ("report model.pt", "PyTorch checkpoint; export"),
        ("report model.safetensors", "it is a safetensors file"),
        ("run model.qf --text fine", "compile it with --tokenizer"),
        ("report model.qf --tokenizer config.json", "config.json: it is not a tokenizer.json"),
        ("report model.qf --tokenizer . --pooling mean", "nothing to pool"),
        ("report model.qf --tokenizer . --max-tokens 2", "leaves no room"),
        ("report arctangent.onnx --tokenizer .", "cannot fill the model's input 'x'"),
    ] {
        let error = qfuse(&folder, arguments).unwrap_err();
        assert!(error.contains(message), "{arguments}: {error}");
    }
}

#[test]
fn the_long_lived_mode_answers_each_line_before_the_next_and_outlives_bad_ones() {
    let folder = folder();
    let mut command = Command::new(folder.path().join("program"));
    command.args(["serve", "--max-request", "300"]).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut server = command.spawn().unwrap();
    let (mut requests, mut replies) =
        (server.stdin.take().unwrap(), BufReader::new(server.stdout.take().unwrap()).lines());
    let ready: Value = serde_json::from_str(&replies.next().unwrap().unwrap()).unwrap();
    assert_eq!((&ready["ready"], &ready["inputs"][0]["shape"]), (&json!(true), &json!(["batch", "tokens"])));
    let mut ask = |request: &[u8]| {
        requests.write_all(&[request, b"\r\n"].concat()).unwrap();
        replies.next().unwrap().unwrap()
    };
    let arrays = |ids: &str| {
        let rest = r#""attention_mask": [[true, 1.0]], "token_type_ids": {"shape": [1, 2], "data": [0, 1]}"#;
        format!(r#"{{"id": 123456789012345678901234567890, "inputs": {{"input_ids": {ids}, {rest}}}}}"#)
    };
    for (request, message) in [
        (&b"{\"id\": 1, \"text\""[..], r#"{"id":null,"error":"line 1: it is not a JSON object"#),
        (b"\xff", "it is not a JSON object"),
        (&[b'x'; 5000], "longer than --max-request"),
        (br#"{"id": "a", "text": 5}"#, r#"{"id":"a","error":"line 7: 'text' must be a string"#),
        (br#"{"text": "fine", "pairs": "dull"}"#, "'pairs' is unexpected"),
        (br#"{"text": ["a", "b"], "pair": ["c"]}"#, "2 texts, but 1"),
        (arrays("[[4], [5, 6]]").as_bytes(), "input 'input_ids': its rows are not all of one length"),
        (arrays("[[4, 5.5]]").as_bytes(), "5.5, at position 1, does not fit int64"),
        (arrays("[[4, 8]]").as_bytes(), "index 8"),
    ] {
        let reply = ask(request);
        assert!(reply.contains(message), "{reply}");
        let answer = r#"{"id":123456789012345678901234567890,"outputs":{"logits":[[2.0,1.0]]}}"#;
        assert_eq!(ask(arrays("[[4, 5]]").as_bytes()), answer);
    }
    let reply: Value = serde_json::from_str(&ask(br#"{"text": ["dull", "fine fine fine fine dull"]}"#)).unwrap();
    let seen =
        [0, 1].map(|row| (reply["results"][row]["label"].as_str(), reply["results"][row]["truncated"].as_bool()));
    assert_eq!(seen, [(Some("BAD"), None), (Some("GOOD"), Some(true))]);
    drop(requests);
    assert!(replies.next().is_none() && server.wait().unwrap().success());
}
