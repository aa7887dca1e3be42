use super::json::Parts;
use super::{Format, Onnx, pick_mut, refit, survive, text_model};
use crate::{graph, rule_cases};
use fastrand::Rng;
use itertools::Itertools;
use qfuse::{Attention, Model, Options, Quantize, compile_graph, qf};
use serde_json::{Value, json};

pub struct Qf {
    examples: Vec<Vec<u8>>,
    parts: Parts,
}

/// The file with the checksum that it should have, as someone who changed it on purpose would leave it.
pub fn sealed(file: &[u8]) -> Vec<u8> {
    let body = &file[..file.len().saturating_sub(4)];
    [body, &crc32fast::hash(body).to_le_bytes()].concat()
}

type Tensors = Vec<(String, Vec<u8>)>;

/// The graph, and the tensors by name.
fn unpack(file: &[u8]) -> Option<(Value, Tensors)> {
    let (length, rest) = file.split_first_chunk()?;
    let (header, data) = rest.split_at_checked(usize::from_le_bytes(*length))?;
    let mut header: serde_json::Map<String, Value> = serde_json::from_slice(header).ok()?;
    let graph = serde_json::from_str(header.remove("__metadata__")?["qfuse"].as_str()?).ok()?;
    header.remove("checksum");
    let tensor = |(name, info): (String, Value)| {
        let [from, to] = serde_json::from_value::<[usize; 2]>(info["data_offsets"].clone()).ok()?;
        Some((name, data.get(from..to)?.to_vec()))
    };
    Some((graph, header.into_iter().map(tensor).collect::<Option<_>>()?))
}

fn pack(graph: &Value, mut tensors: Tensors) -> Vec<u8> {
    tensors.push(("checksum".into(), vec![0; 4]));
    let mut data = vec![];
    let infos = tensors.into_iter().map(|(name, bytes)| {
        let offsets = [data.len(), data.len() + bytes.len()];
        data.extend(&bytes);
        format!("{}:{}", json!(name), json!({"dtype": "U8", "shape": [bytes.len()], "data_offsets": offsets}))
    });
    let header = format!(r#"{{"__metadata__":{},{}}}"#, json!({"qfuse": graph.to_string()}), { infos }.join(","));
    sealed(&[&header.len().to_le_bytes(), header.as_bytes(), &data].concat())
}

fn refit_constants(graph: &Value, tensors: &mut [(String, Vec<u8>)]) {
    for node in graph["nodes"].as_array().into_iter().flatten() {
        if let Ok((name, dtype, shape)) = serde_json::from_value::<(String, _, Vec<usize>)>(node[0]["constant"].clone())
        {
            tensors.iter_mut().filter(|(own, _)| *own == name).for_each(|(_, bytes)| refit(bytes, dtype, &shape));
        }
    }
}

impl Qf {
    /// The examples are the rules' cases, as they are and approximated in turn, and `models`.
    pub fn new(models: &Onnx) -> Self {
        let quantized = [Quantize::Int8, Quantize::Int4, Quantize::Fp8].map(|quantize| Options {
            quantize: Some(quantize),
            min_snr: Some(-99.0),
            ..survive::options()
        });
        let attentions = [Attention::Int8, Attention::Mxfp8, Attention::Fp8Block, Attention::Hif8]
            .map(|attention| Options { attention: Some(attention), ..survive::options() });
        let mut compiled: Vec<Model> = vec![text_model()];
        for (index, graph) in rule_cases().iter().map(|case| graph(case)).enumerate() {
            let all = [&survive::options(), &quantized[index % 3], &attentions[index % 4]];
            compiled.extend(all.into_iter().flat_map(|options| compile_graph(&graph, options)));
        }
        for options in [&survive::options()].into_iter().chain(&quantized[..2]) {
            let models = models.examples().iter().filter(|model| options.quantize.is_none() || model.len() > 1 << 16);
            compiled.extend(models.flat_map(|model| survive::load(model, "onnx", options)));
        }
        let write = |model: &Model| {
            let mut file = vec![];
            qf::write(model, &mut file).ok().map(|()| file)
        };
        let (examples, mut parts) = (compiled.iter().flat_map(write).unique().collect_vec(), Parts::default());
        examples.iter().for_each(|file| parts.learn(&unpack(file).unwrap().0["model"]));
        Self { examples, parts }
    }
}

impl Format for Qf {
    fn examples(&self) -> &[Vec<u8>] {
        &self.examples
    }

    fn rewrite(&self, input: &[u8], random: &mut Rng) -> Option<Vec<u8>> {
        let (mut header, mut tensors) = unpack(input)?;
        match pick_mut(random, &mut tensors).filter(|_| random.u8(..8) == 0) {
            Some((_, bytes)) if random.bool() => bytes.fill(random.choice([0, 0x7f, 0x80, 0xff])?),
            Some((_, bytes)) => *pick_mut(random, bytes)? = random.u8(..),
            None => _ = self.parts.rewrite(header.get_mut("model")?, random),
        }
        refit_constants(&header["model"]["graph"], &mut tensors);
        Some(pack(&header, tensors))
    }
}
