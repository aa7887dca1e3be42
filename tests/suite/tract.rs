//! tract's models and NNEF archives.

use flate2::{Compression, write::GzEncoder};
use qfuse::{Cpu, Feed, Model, Options, Tensor};
use qfuse_tests::{ENCODER, agreement, feed, refusal, run};
use std::fs::{self, File};
use tract_onnx::prelude::{self as tract, Framework, InferenceModelExt, IntoRunnable, TypedModel, tvec};

fn typed_encoder() -> TypedModel {
    tract::onnx().model_for_path(ENCODER).unwrap().into_typed().unwrap()
}

/// Batches of several shapes with what the ONNX file gives for them.
fn answers(onnx: &Model) -> [(Feed, Feed); 2] {
    [(1, 5), (3, 17)].map(|(batch, length)| {
        let inputs = feed(&onnx.graph, batch, length);
        let outputs = run(&onnx.graph, Cpu::default(), &inputs);
        (inputs, outputs)
    })
}

fn count(model: &Model, kernels: &[&str]) -> usize {
    model.graph.nodes().filter(|&node| kernels.contains(&model.graph[node].op.name())).count()
}

#[test]
fn a_typed_model_gives_the_answers_of_its_onnx_file() {
    let options = Options::default();
    let session = qfuse::from_tract(&typed_encoder(), &options).unwrap();
    for (inputs, wanted) in answers(&qfuse::load(ENCODER, &options).unwrap()) {
        assert!(agreement(&session.run(&inputs).unwrap(), &wanted) > 100.0);
    }
}

#[test]
fn nnef_compiles_to_the_kernels_of_its_onnx_file() {
    let (folder, options, nnef) = (tempfile::tempdir().unwrap(), Options::default(), tract_nnef::nnef());
    let [tar, tgz, unpacked] = ["a.nnef.tar", "b.nnef.tgz", "c"].map(|name| folder.path().join(name));
    let model = typed_encoder().into_decluttered().unwrap();
    nnef.write(&model, File::create(&tar).unwrap()).unwrap();
    nnef.write(&model, GzEncoder::new(File::create(&tgz).unwrap(), Compression::fast())).unwrap();
    nnef.write_to_dir(&model, &unpacked).unwrap();

    let onnx = qfuse::load(ENCODER, &options).unwrap();
    for path in [tar, tgz, unpacked] {
        let compiled = qfuse::load(path, &options).unwrap();
        for kernels in [&["attention"][..], &["norm", "embed"], &["linear"], &["softmax", "matmul", "transpose"]] {
            assert_eq!(count(&compiled, kernels), count(&onnx, kernels), "{kernels:?} in\n{}", compiled.graph);
        }
        for (inputs, wanted) in answers(&onnx) {
            assert!(agreement(&run(&compiled.graph, Cpu::default(), &inputs), &wanted) > 100.0);
        }
    }
}

/// A folder whose graph computes `y` from `x`, of shape `[2, 3, 4]`.
fn nnef_folder(body: &str) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    let header = "version 1.0; extension tract_registry tract_core;";
    let graph = format!("{header} graph g(x) -> (y) {{ x = external<scalar>(shape = [2, 3, 4]); {body} }}");
    fs::write(folder.path().join("graph.nnef"), graph).unwrap();
    folder
}

#[test]
fn operators_give_what_tract_gives_in_any_layout() {
    let values: Vec<f32> = (0..24).map(|index| (index as f32 * 0.7).sin()).collect();
    let turned = "t = transpose(x, axes = [2, 0, 1]);";
    for body in [
        "y = softmax(t, axes = [1]);",
        "y = add(reshape(t, shape = [8, 3]), reshape(x, shape = [8, 3]));",
        "y = mul(reshape(t, shape = [2, 3, 4]), sum_reduce(x, axes = [1]));",
        "y = max_reduce(reshape(t, shape = [8, 3]), axes = [0]);",
        "y = sub(mean_reduce(t, axes = [0]), min_reduce(t, axes = [1, 2]));",
        "y = select(gt(t, 0.1), relu(sub(0.5, t)), rsqrt(add(sqr(t), 1.0)));",
        "y = concat([slice(t, axes = [0], begin = [1], end = [3]), t], axis = 0);",
        "y = slice(t, axes = [0], begin = [1], end = [4], stride = [2]);",
        "y = slice(softmax(add(matmul(x, x, transposeB = true), 1.0), axes = [2]), axes = [1], begin = [1], end = [3]);",
        "y = matmul(x, exp(x), transposeA = true);",
        "y = matmul(t, sum_reduce(t, axes = [0]), transposeB = true);",
        "y = tract_core_einsum([t, tanh(x)], expr = \"kab,cbk->ca\", acc = \"f32\", output = \"\");",
    ] {
        let folder = nnef_folder(&format!("{turned} {body}"));
        let plan = tract_nnef::nnef().model_for_path(&folder).unwrap().into_runnable().unwrap();
        let wanted = plan.run(tvec![tract::Tensor::from_shape(&[2, 3, 4], &values).unwrap().into()]).unwrap();
        let elements = wanted[0].try_as_plain_ram().unwrap().as_slice::<f32>().unwrap().to_vec();
        let wanted = vec![("y".into(), Tensor::new(wanted[0].shape(), elements))];

        let session = qfuse::open(&folder, &Options::default()).unwrap_or_else(|error| panic!("{body}: {error:#}"));
        let got = session.run(&[("x".into(), Tensor::new(&[2, 3, 4], values.clone()))]).unwrap();
        assert!(agreement(&got, &wanted) > 100.0, "{body}");
    }
}

#[test]
fn an_attention_of_which_one_token_is_read_still_fuses() {
    let scores = "s = mul(matmul(x, exp(x), transposeB = true), 0.5);";
    let token = "y = slice(matmul(softmax(s, axes = [2]), x), axes = [1], begin = [1], end = [2]);";
    let model = qfuse::load(nnef_folder(&format!("{scores} {token}")), &Options::default()).unwrap();
    assert_eq!(count(&model, &["attention"]), 1, "{}", model.graph);
}

#[test]
fn unknown_operators_are_refused_together() {
    let message = refusal(qfuse::load(nnef_folder("y = add(atan(x), sign(x));"), &Options::default()));
    assert!(message.contains("unsupported operators: Atan (node") && message.contains(", Sign (node"), "{message}");
    let optimized = typed_encoder().into_optimized().unwrap();
    assert!(refusal(qfuse::from_tract(&optimized, &Options::default())).contains("unsupported operators"));
}

#[test]
fn damaged_archives_are_refused() {
    let folder = nnef_folder("y = ");
    let archive = folder.path().join("cut.nnef.tgz");
    fs::write(&archive, [0x1f, 0x8b, 8]).unwrap();
    for path in [folder.path(), &archive] {
        assert!(refusal(qfuse::load(path, &Options::default())).contains("cannot read it as NNEF"));
    }
}
