//! Corrupted files through the real command, under a cap on memory and on processor time.
//! `QFUSE_CORRUPTIONS` sets how many of each kind, and `QFUSE_MODELS` adds models to start from.
#![cfg(target_os = "linux")]

use fastrand::Rng;
use itertools::Itertools;
use qfuse_tests::hostile::{Format, Onnx, Qf, Request, survive};
use std::{fs, path::Path, process::Command};

const CAPS: &str = r#"ulimit -v 4000000; ulimit -t 30; exec "$0" "$@""#;

fn count() -> u64 {
    std::env::var("QFUSE_CORRUPTIONS").map_or(150, |count| count.parse().unwrap())
}

/// Whether it succeeded, or else how it failed to refuse.
fn qfuse(folder: &Path, arguments: &str) -> Result<bool, String> {
    // Cargo builds the command for its own tests, beside the folder of this one.
    let program = std::env::current_exe().unwrap().parent().unwrap().with_file_name("qfuse");
    let mut command = Command::new("sh");
    let done = command.args(["-c", CAPS]).arg(program).args(arguments.split(' ')).current_dir(folder).output().unwrap();
    let message = String::from_utf8_lossy(&done.stderr);
    match done.status.code() {
        Some(0) => Ok(true),
        Some(1) if message.starts_with("error: ") && !message.contains("panicked") => Ok(false),
        _ => Err(format!("{arguments}: {}: {message}", done.status)),
    }
}

/// `attempt` is given a folder with the corrupted `model.EXTENSION`, and inputs for the original in `in.npz`.
fn survives(format: &impl Format, extension: &str, attempt: impl Fn(&Path, u64) -> Result<bool, String>) {
    let largest = format.examples().iter().sorted_by_key(|example| example.len()).rev().take(3).collect_vec();
    let outcome = |seed: u64| {
        let (mut random, folder) = (Rng::with_seed(seed), tempfile::tempdir().unwrap());
        // The largest are whole networks, and the rest single layers.
        let original =
            if seed.is_multiple_of(4) { random.choice(largest.clone()) } else { random.choice(format.examples()) };
        let original = original.unwrap();
        let feed = survive::load(original, extension, &survive::options())
            .and_then(|model| qfuse::examples::generate(&model.graph, &[]));
        qfuse::npz::write(&folder.path().join("in.npz"), &feed.unwrap_or_default()).unwrap();
        fs::write(folder.path().join("model").with_extension(extension), format.corrupt(original, &mut random))
            .unwrap();
        attempt(folder.path(), seed).map_err(|failure| format!("in {}, {failure}", folder.keep().display()))
    };
    let (ran, failures): (Vec<bool>, Vec<String>) = (0..count()).map(outcome).partition_result();
    let refused = ran.iter().filter(|&&ran| !ran).count();
    println!("{extension}: {} ran, {refused} were refused, {} failed", ran.len() - refused, failures.len());
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    // Otherwise the corruptions do not reach the kernels, or are none.
    assert!((ran.len() / 4..ran.len() * 19 / 20).contains(&refused));
}

#[test]
fn a_corrupted_model_runs_or_is_refused() {
    survives(&Onnx::examples_at_hand(), "onnx", |folder, seed| {
        let options = ["", " --quantize int8", "", " --no-fuse", ""][seed as usize % 5];
        Ok(qfuse(folder, &format!("compile model.onnx -o model.qf{options}"))?
            && qfuse(folder, "report model.qf")?.then_some(true).ok_or("what was compiled cannot be read")?
            && qfuse(folder, "run model.qf -i in.npz -o out.npz")?)
    });
}

#[test]
fn a_corrupted_qf_runs_or_is_refused() {
    survives(&Qf::new(&Onnx::examples_at_hand()), "qf", |folder, _| {
        Ok(qfuse(folder, "report model.qf")? && qfuse(folder, "run model.qf -i in.npz -o out.npz")?)
    });
}

#[test]
fn a_corrupted_request_gets_a_reply() {
    let (requests, mut random) = (Request::default(), Rng::with_seed(1));
    assert!(requests.examples().iter().all(|example| requests.answers(example) == 1));
    let corrupted = requests.examples().iter().cycle().take(3000).map(|example| requests.corrupt(example, &mut random));
    assert!((300..2700).contains(&corrupted.map(|request| requests.answers(&request)).sum::<usize>()));
}
