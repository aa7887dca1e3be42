use super::json::Parts;
use super::{Format, survive};
use crate::graph;
use fastrand::Rng;
use itertools::Itertools;
use qfuse::{Model, Options, TextOptions, compile_graph};
use qfuse_runner::Server;
use serde_json::{Value, json};

const TEXT_MODEL: &str = r#"
    input_ids = input i64[batch,tokens]
    attention_mask = input i32[batch,tokens]
    table = constant f32[8,2]
    rows = gather(0) table input_ids
    mask = cast("f32") attention_mask
    weights = reshape mask [batch,1,tokens]
    sums = matmul weights rows
    logits = reshape sums [batch,2]
    output logits logits
    output rows rows"#;

const ARRAY_MODEL: &str = "
    x = input f16[batch,2]
    flags = input bool[batch]
    codes = input u64[]
    y = neg x
    output y y
    output flags flags
    output codes codes";

/// A classifier with its tokenizer.
pub fn text_model() -> Model {
    let words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "fine", "dull", "##r", "café"];
    let vocabulary: Value = words.into_iter().zip(0..).collect();
    let tokenizer = json!({
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {"type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": true, "lowercase": true,
            "strip_accents": null},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3]},
        "model": {"type": "WordPiece", "vocab": vocabulary, "unk_token": "[UNK]", "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100},
    });
    let config = json!({"pad_token_id": 0, "id2label": {"0": "bad", "1": "good"}});
    let folder = tempfile::tempdir().unwrap();
    for (name, contents) in [("tokenizer.json", tokenizer), ("config.json", config)] {
        std::fs::write(folder.path().join(name), contents.to_string()).unwrap();
    }
    let text = TextOptions { tokenizer: folder.path().into(), max_tokens: Some(8), pooling: None };
    compile_graph(&graph(TEXT_MODEL), &Options { text: Some(text), ..survive::options() }).unwrap()
}

/// Lines for `serve`, and two models that the examples suit.
pub struct Request {
    examples: Vec<Vec<u8>>,
    parts: Parts,
    servers: [Server; 2],
}

impl Default for Request {
    fn default() -> Self {
        let examples = [
            json!({"id": 1, "text": "a finer Café, 電影"}),
            json!({"id": [null, {}], "text": "fine", "pair": ["dull", "fine fine fine dull dull dull dull"]}),
            json!({"text": ["fine", ""], "pair": null}),
            json!({"inputs": {"input_ids": [[2, 4, 3]], "attention_mask": [[1, 1, 0]]}, "outputs": ["rows"]}),
            json!({"inputs": {"input_ids": {"shape": [3, 0], "data": []}, "attention_mask": [[], [], []]}}),
            json!({"inputs": {"x": {"shape": [1, 2], "data": [0.5, 7]}, "flags": [true], "codes": u64::MAX}}),
        ];
        let (mut parts, arrays) = (Parts::default(), compile_graph(&graph(ARRAY_MODEL), &survive::options()).unwrap());
        examples.iter().for_each(|example| parts.learn(example));
        Self {
            examples: examples.iter().map(|example| example.to_string().into()).collect_vec(),
            parts,
            servers: [text_model(), arrays].map(|model| Server::new(&model, (&survive::options()).into()).unwrap()),
        }
    }
}

impl Request {
    /// How many of the two models answer. The others must reply with an error.
    pub fn answers(&self, request: &[u8]) -> usize {
        let answers = |server: &&Server| {
            let reply = server.reply(request, 1).unwrap();
            let fields: std::collections::BTreeMap<&str, &serde_json::value::RawValue> =
                serde_json::from_str(&reply).unwrap();
            assert!(fields.len() == 2 && fields.contains_key("id"), "{reply}");
            !fields.contains_key("error")
        };
        self.servers.iter().filter(answers).count()
    }
}

impl Format for Request {
    fn examples(&self) -> &[Vec<u8>] {
        &self.examples
    }

    fn rewrite(&self, input: &[u8], random: &mut Rng) -> Option<Vec<u8>> {
        let mut request = serde_json::from_slice(input).ok()?;
        self.parts.rewrite(&mut request, random);
        Some(request.to_string().into())
    }
}
