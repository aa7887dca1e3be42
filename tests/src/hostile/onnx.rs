use super::{Format, disturb, other_number, pick, pick_mut, refit};
use fastrand::Rng;
use itertools::Itertools;
use prost::Message;
use std::path::Path;
use tract_onnx::pb::tensor_shape_proto::{Dimension, dimension::Value as Size};
use tract_onnx::pb::{AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, type_proto};

pub struct Onnx {
    examples: Vec<Vec<u8>>,
    /// Those of the examples, to borrow operators and attributes from.
    nodes: Vec<NodeProto>,
    operators: Vec<&'static str>,
}

fn declared(input: &mut ValueInfoProto) -> Option<&mut type_proto::Tensor> {
    let type_proto::Value::TensorType(tensor) = input.r#type.as_mut()?.value.as_mut()?;
    Some(tensor)
}

fn fill(tensor: &mut TensorProto) -> Option<()> {
    let shape: Vec<usize> = tensor.dims.iter().map(|&size| size.try_into()).try_collect().ok()?;
    refit(&mut tensor.raw_data, qfuse_ir::proto::dtype(tensor.data_type.into()).ok()?, &shape);
    (tensor.float_data, tensor.int32_data, tensor.int64_data) = Default::default();
    Some(())
}

fn change_list(list: &mut Vec<i64>, random: &mut Rng) -> Option<()> {
    match random.u8(..4) {
        0 => disturb(list, random)?,
        1 => list.push(other_number(1, random)),
        _ => pick_mut(random, list).map(|number| *number = other_number(*number, random))?,
    }
    Some(())
}

fn change_tensor(tensor: &mut TensorProto, random: &mut Rng) -> Option<()> {
    match random.u8(..6) {
        0 => tensor.data_type = random.i32(0..26),
        1 | 2 => change_list(&mut tensor.dims, random)?,
        _ if !tensor.int64_data.is_empty() => return change_list(&mut tensor.int64_data, random),
        _ => {
            let word = pick_mut(random, tensor.raw_data.as_chunks_mut().0)?;
            *word = other_number(i64::from_le_bytes(*word), random).to_le_bytes();
        }
    }
    fill(tensor)
}

fn change_input(input: &mut ValueInfoProto, random: &mut Rng) -> Option<()> {
    let tensor = declared(input)?;
    match random.u8(..10) {
        0 => tensor.shape = None,
        1 | 2 => tensor.elem_type = random.i32(0..26),
        3 | 4 => disturb(&mut tensor.shape.as_mut()?.dim, random)?,
        choice => {
            let size = &mut pick_mut(random, &mut tensor.shape.as_mut()?.dim)?.value;
            let old = if let Some(Size::DimValue(old)) = size { *old } else { 1 };
            let symbol = Size::DimParam(random.char('a'..='c').into());
            *size = Some(if choice < 7 { symbol } else { Size::DimValue(other_number(old, random)) });
        }
    }
    Some(())
}

/// Makes an input a constant, so that what reads it is folded.
fn freeze(graph: &mut GraphProto, random: &mut Rng) -> Option<()> {
    let input = pick_mut(random, &mut graph.input)?;
    let (name, ty) = (input.name.clone(), declared(input)?);
    let size = |size: &Dimension| if let Some(Size::DimValue(size)) = size.value { size } else { 2 };
    let (dims, raw_data) = (ty.shape.as_ref()?.dim.iter().map(size).collect(), random.i64(-1..4).to_le_bytes().into());
    graph.initializer.push(TensorProto { name, dims, data_type: ty.elem_type, raw_data, ..Default::default() });
    fill(graph.initializer.last_mut()?)
}

/// Changes one size wherever it stands, which often leaves a graph that verifies.
fn resize(graph: &mut GraphProto, random: &mut Rng) -> Option<()> {
    let inputs =
        graph.input.iter_mut().flat_map(declared).flat_map(|ty| &mut ty.shape).flat_map(|shape| &mut shape.dim);
    let fixed =
        inputs.filter_map(|size| if let Some(Size::DimValue(size)) = &mut size.value { Some(size) } else { None });
    let mut sizes = fixed.chain(graph.initializer.iter_mut().flat_map(|tensor| &mut tensor.dims)).collect_vec();
    let old = **pick(random, &sizes)?;
    let new = other_number(old, random);
    sizes.iter_mut().filter(|size| ***size == old).for_each(|size| **size = new);
    graph.initializer.iter_mut().filter(|tensor| tensor.dims.contains(&new)).try_for_each(fill)
}

impl Onnx {
    /// The examples are those in `models`, and the files that the pattern in `QFUSE_MODELS` matches.
    pub fn examples_at_hand() -> Self {
        let own = Path::new(crate::ENCODER).with_file_name("*.onnx").display().to_string();
        let patterns = [own].into_iter().chain(std::env::var("QFUSE_MODELS"));
        let files = patterns.flat_map(|pattern| glob::glob(&pattern).unwrap());
        let examples = files.map(|file| std::fs::read(file.unwrap()).unwrap()).collect_vec();
        let nodes = examples.iter().flat_map(|file| ModelProto::decode(&file[..]).unwrap().graph.unwrap().node);
        let nodes = nodes.unique_by(|node| (node.op_type.clone(), format!("{:.200?}", node.attribute))).collect();
        Self { examples, nodes, operators: qfuse::operators().collect() }
    }

    fn change_attribute(&self, attribute: &mut AttributeProto, random: &mut Rng) -> Option<()> {
        attribute.i = other_number(attribute.i, random);
        attribute.f = random.choice([0.0, -1.0, f32::MAX, f32::INFINITY, f32::NAN])?;
        disturb(&mut attribute.s, random);
        attribute.t.iter_mut().for_each(|tensor| _ = change_tensor(tensor, random));
        attribute.g.iter_mut().for_each(|graph| _ = self.change_graph(graph, random));
        change_list(&mut attribute.ints, random)
    }

    /// `names` are those that it might read.
    fn change_node(&self, node: &mut NodeProto, names: &[String], random: &mut Rng) -> Option<()> {
        let kin = self.nodes.iter().filter(|other| other.op_type == node.op_type).collect_vec();
        match random.u8(..12) {
            0 => {
                node.op_type = pick(random, &self.operators)?.to_string();
                node.domain = if random.u8(..4) == 0 { "com.microsoft" } else { "" }.into();
                node.attribute.clear();
            }
            1 => {
                let NodeProto { op_type, domain, attribute, input, .. } = pick(random, &self.nodes)?.clone();
                (node.op_type, node.domain, node.attribute) = (op_type, domain, attribute);
                node.input.resize(input.len(), pick(random, names)?.clone());
            }
            2 => node.attribute = pick(random, &kin)?.attribute.clone(),
            3 => disturb(&mut node.attribute, random)?,
            4 => disturb(&mut node.input, random)?,
            5 => disturb(&mut node.output, random)?,
            6 => node.input.push(pick(random, names)?.clone()),
            7 | 8 => *pick_mut(random, &mut node.input)? = pick(random, names)?.clone(),
            _ => self.change_attribute(pick_mut(random, &mut node.attribute)?, random)?,
        }
        Some(())
    }

    fn change_graph(&self, graph: &mut GraphProto, random: &mut Rng) -> Option<()> {
        let at = random.choice(0..graph.node.len())?;
        let sources = graph.input.iter().map(|input| &input.name).chain(graph.initializer.iter().map(|own| &own.name));
        let names = sources.chain(graph.node[..at].iter().flat_map(|node| &node.output)).cloned();
        let names = names.chain([String::new()]).collect_vec();
        match random.u8(..16) {
            0 => disturb(&mut graph.node, random),
            1 => disturb(if random.bool() { &mut graph.input } else { &mut graph.output }, random),
            2 => {
                graph.output.push(ValueInfoProto { name: pick(random, &names)?.clone(), ..Default::default() });
                Some(())
            }
            3 | 4 => freeze(graph, random),
            5 | 6 => resize(graph, random),
            7 | 8 => change_input(pick_mut(random, &mut graph.input)?, random),
            9 | 10 => change_tensor(pick_mut(random, &mut graph.initializer)?, random),
            _ => self.change_node(&mut graph.node[at], &names, random),
        }
    }
}

impl Format for Onnx {
    fn examples(&self) -> &[Vec<u8>] {
        &self.examples
    }

    fn rewrite(&self, input: &[u8], random: &mut Rng) -> Option<Vec<u8>> {
        let mut model = ModelProto::decode(input).ok()?;
        match (random.u8(..32), pick_mut(random, &mut model.functions)) {
            (0, _) => model.opset_import.first_mut()?.version = random.i64(6..31),
            (1..12, Some(function)) => {
                _ = self.change_node(pick_mut(random, &mut function.node)?, &function.input, random)
            }
            _ => _ = (0..4).find_map(|_| self.change_graph(model.graph.as_mut()?, random)),
        }
        Some(model.encode_to_vec())
    }
}
