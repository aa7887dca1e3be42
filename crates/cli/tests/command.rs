use qfuse::{Options, Quantize, Tensor, npz};
use serde_json::Value;
use std::{fs, path::Path, process::Command};
use tempfile::TempDir;

/// A folder with `model.onnx` and `in.npz`.
fn folder(token: i64) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    fs::copy(concat!(env!("CARGO_MANIFEST_DIR"), "/../../models/encoder.onnx"), folder.path().join("model.onnx"))
        .unwrap();
    let feed = [("input_ids", vec![5, token, 7]), ("attention_mask", vec![1; 3])];
    npz::write(&folder.path().join("in.npz"), &feed.map(|(name, values)| (name.into(), Tensor::new(&[1, 3], values))))
        .unwrap();
    folder
}

/// The exit status, with standard output on success and standard error otherwise.
fn call(program: impl AsRef<Path>, folder: &TempDir, arguments: &str) -> (i32, String) {
    let done =
        Command::new(program.as_ref()).args(arguments.split(' ')).current_dir(folder).env_clear().output().unwrap();
    (
        done.status.code().unwrap(),
        String::from_utf8(if done.status.success() { done.stdout } else { done.stderr }).unwrap(),
    )
}

fn qfuse(folder: &TempDir, arguments: &str) -> (i32, String) {
    call(env!("CARGO_BIN_EXE_qfuse"), folder, arguments)
}

fn json(folder: &TempDir, arguments: &str) -> Value {
    serde_json::from_str(&qfuse(folder, &format!("{arguments} --format json")).1).unwrap()
}

#[test]
fn the_command_and_an_executable_give_the_librarys_answer() {
    let (home, elsewhere) = (folder(6), folder(6));
    let options = Options { quantize: Some(Quantize::Int8), ..Options::default() };
    let feed = npz::read(&home.path().join("in.npz")).unwrap();
    let wanted = qfuse::open(home.path().join("model.onnx"), &options).unwrap().run(&feed).unwrap();
    assert_eq!(qfuse(&home, "compile model.onnx -o model.qf --quantize int8").0, 0);
    assert_eq!(qfuse(&home, "run model.qf --input in.npz --output out.npz").0, 0);
    assert_eq!(qfuse(&home, "compile model.qf -o program --executable").0, 0);
    fs::rename(home.path().join("program"), elsewhere.path().join("program")).unwrap();
    fs::remove_file(elsewhere.path().join("model.onnx")).unwrap();
    assert_eq!(call(elsewhere.path().join("program"), &elsewhere, "run --input in.npz --output out.npz").0, 0);
    for folder in [home, elsewhere] {
        assert_eq!(npz::read(&folder.path().join("out.npz")).unwrap()[0].1.to_f64(), wanted[0].1.to_f64());
    }
}

#[test]
fn an_executable_brings_tract_for_a_model_that_needs_it() {
    let folder = folder(6);
    fs::copy(concat!(env!("CARGO_MANIFEST_DIR"), "/../../models/arctangent.onnx"), folder.path().join("model.onnx"))
        .unwrap();
    npz::write(&folder.path().join("in.npz"), &[("x".into(), Tensor::vector(vec![0f32, 1.0]))]).unwrap();
    assert_eq!(json(&folder, "report model.onnx")["kernels"][0]["op"], "tract:Atan");
    assert_eq!(qfuse(&folder, "compile model.onnx -o program --executable").0, 0);
    assert_eq!(call(folder.path().join("program"), &folder, "run --input in.npz --output out.npz").0, 0);
    let angles = npz::read(&folder.path().join("out.npz")).unwrap()[0].1.to_f64();
    assert_eq!(angles, [0.0, f64::from(std::f32::consts::FRAC_PI_4)]);
}

#[test]
fn the_report_follows_the_switches() {
    let folder = folder(6);
    let count = |arguments: &str, op: &str| {
        json(&folder, arguments)["kernels"].as_array().unwrap().iter().filter(|kernel| kernel["op"] == op).count()
    };
    assert_eq!(count("report model.onnx", "attention"), 3);
    assert_eq!(count("report model.onnx --attention int8", "qop-attention"), 3);
    assert_eq!(count("report model.onnx --disable-rule attention", "softmax"), 3);
    assert_eq!(count("report model.onnx --no-fuse", "erf"), 3);
    qfuse(&folder, "compile model.onnx -o model.qf");
    assert_eq!(count("report model.qf --no-fuse", "softmax"), 3);
}

#[test]
fn bench_compares_four_variants() {
    let results = json(&folder(6), "bench model.onnx --quantize int8 --dim batch=2 --dim sequence=5");
    let names: Vec<_> =
        results["variants"].as_array().unwrap().iter().map(|variant| variant["name"].as_str().unwrap()).collect();
    assert_eq!(names, ["unfused f32", "fused f32", "unfused int8", "fused int8"]);
    assert_eq!(results["inputs"][0], "input_ids i64[2,5]");
    assert!(results["variants"][1]["snr_db"].as_f64().unwrap() > 100.0);
}

#[test]
fn pages_charts_and_differences_are_written() {
    let folder = folder(6);
    let read = |name: &str| fs::read_to_string(folder.path().join(name)).unwrap();
    assert_eq!(qfuse(&folder, "report model.onnx -i in.npz -o page.html --require-fused attention,norm,gelu").0, 0);
    assert!(read("page.html").starts_with("<!doctype html>") && read("page.html").contains("Time, ms"));
    assert!(qfuse(&folder, "report model.onnx --format html").1.starts_with("<!doctype html>"));

    qfuse(&folder, "compile model.onnx -o old.qf");
    qfuse(&folder, "compile model.onnx -o new.qf --disable-rule attention");
    assert_eq!(qfuse(&folder, "bench old.qf -i in.npz --chart chart.svg").0, 0);
    assert!(read("chart.svg").starts_with("<svg"));
    let missed = &json(&folder, "diff old.qf new.qf -i in.npz")["newly_missed"][0];
    assert!(missed["reason"] == "the rule is disabled" && missed["new"] == 3, "{missed}");
}

#[test]
fn refusals_name_their_cause_and_lose_nothing() {
    let folder = folder(256);
    let model = fs::read(folder.path().join("model.onnx")).unwrap();
    fs::write(folder.path().join("cut.onnx"), &model[..model.len() / 2]).unwrap();
    for name in ["old", "config.json", "graph.nnef"] {
        fs::write(folder.path().join(name), "kept").unwrap();
    }
    for (arguments, status, message) in [
        ("report missing.onnx", 1, "missing.onnx: No such file"),
        ("compile cut.onnx -o old", 1, "cut.onnx: it is truncated"),
        ("compile model.onnx -o model.onnx", 1, "model.onnx is also an input"),
        ("compile model.onnx -o nowhere/model.qf", 1, "cannot write nowhere/model.qf"),
        ("run model.onnx --input in.npz --output old", 1, "index 256, at position 1, is outside a table of 256"),
        ("run model.onnx --input cut.onnx --output old", 1, "cannot read cut.onnx as an .npz"),
        ("report model.onnx --disable-rule gelato", 1, "no rule 'gelato'"),
        ("compile model.onnx -o old --disable-rule gelu --require-fused gelu", 1, "fails in 3 places"),
        ("report model.onnx -i in.npz -o in.npz", 1, "in.npz is also an input"),
        ("run model.onnx -i . -o in.npz", 1, "in.npz is also an input"),
        ("run model.onnx --tokenizer old --text x -o old", 1, "old is also an input"),
        ("report model.onnx --tokenizer . -o config.json", 1, "config.json is also an input"),
        ("report . -o graph.nnef", 1, "graph.nnef is also an input"),
        ("report model.onnx -i in.npz -o old", 1, "index 256"),
        ("bench model.onnx --chart old", 1, "old must end in .svg"),
        ("diff model.onnx cut.onnx", 1, "cut.onnx: it is truncated"),
        ("diff model.onnx model.onnx --dim length=4", 1, "no open axis 'length'"),
        ("report model.onnx --isa mmx", 1, "no instruction set 'mmx'"),
        ("bench model.onnx --dim length=4", 1, "no open axis 'length'; it has 'batch', 'sequence'"),
        ("report model.onnx --quantize int3", 2, "int3"),
        ("report model.onnx --threads 0", 2, "--threads"),
    ] {
        let (got, text) = qfuse(&folder, arguments);
        assert!(got == status && text.contains(message), "{arguments}: {got} {text}");
    }
    assert_eq!(fs::read(folder.path().join("old")).unwrap(), b"kept");
    assert!(fs::read(folder.path().join("model.onnx")).unwrap() == model);
}
