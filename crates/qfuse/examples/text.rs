//! Answers texts with a model and its tokenizer.
//!
//!     cargo run --release -p qfuse --example text -- model.onnx tokenizer.json "a fine film"

use qfuse::{Cause, Options, Sample, TextOptions, Tokenizer};

fn main() -> qfuse::Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [path, tokenizer, texts @ ..] = &arguments[..] else {
        return Err(qfuse::Error::msg("usage: text MODEL tokenizer.json TEXT..."));
    };
    let text = TextOptions { tokenizer: tokenizer.into(), ..TextOptions::default() };
    let options = Options { text: Some(text), ..Options::default() };
    let model = qfuse::load(path, &options).inspect_err(|error| {
        if let Cause::Unsupported(operators) = Cause::of(error) {
            eprintln!("export the model again without {}", operators.join(" and "));
        }
    })?;
    let (session, tokenizer) = (options.session(&model.graph)?, Tokenizer::of(&model.graph, model.text.as_ref())?);
    let samples: Vec<Sample> = texts.iter().map(|text| text.as_str().into()).collect();
    for answer in tokenizer.answer(&session, &samples)? {
        println!("{}", answer.meaning);
    }
    Ok(())
}
