//! A tract model of one node.

use anyhow::{Context, Result};
use prost::Message;
use qfuse_ir::{DType, Dim, Tensor, TensorView, Type};
use tract_onnx::pb::tensor_proto::DataType;
use tract_onnx::pb::tensor_shape_proto::{Dimension, dimension::Value as Size};
use tract_onnx::pb::{self, GraphProto, ModelProto, NodeProto, OperatorSetIdProto, TensorProto, ValueInfoProto};
use tract_onnx::prelude::{Framework, InferenceModelExt, TDim, TypedModel};

/// What is known of an operand when a model is made for it.
pub struct Operand {
    pub ty: Type,
    pub value: Option<Tensor>,
}

/// The bytes of a foreign operator, which are part of the `.qf` format.
#[derive(Message)]
pub(crate) struct Definition {
    #[prost(message, required, tag = "1")]
    pub node: NodeProto,
    #[prost(int64, tag = "2")]
    pub opset: i64,
    /// Operands that are the same in every call.
    #[prost(uint64, repeated, tag = "3")]
    pub constants: Vec<u64>,
    /// Operands whose elements tract needs in order to make a model.
    #[prost(uint64, repeated, tag = "4")]
    pub parameters: Vec<u64>,
    /// Off for element-wise pairs. They gain nothing, and the optimiser swaps the operands of a remainder.
    #[prost(bool, tag = "5")]
    pub is_optimized: bool,
}

/// The open sizes of a model's inputs. tract knows each by its position here.
#[derive(Default)]
pub(crate) struct Symbols(Vec<Dim>);

impl Symbols {
    fn dimension(&mut self, size: &Dim) -> Dimension {
        let value = size.fixed().map(Size::DimValue).unwrap_or_else(|| {
            let position = self.0.iter().position(|known| known.same(size)).unwrap_or_else(|| {
                self.0.push(size.clone());
                self.0.len() - 1
            });
            Size::DimParam(format!("size{position}"))
        });
        Dimension { value: Some(value), ..Dimension::default() }
    }

    /// A size that tract inferred, where it is a polynomial of ours.
    pub fn size(&self, size: &TDim) -> Dim {
        let own = |name: &str| self.0.get(name.strip_prefix("size")?.parse::<usize>().ok()?).cloned();
        match size {
            TDim::Val(size) => Dim::Fixed(*size),
            TDim::Sym(symbol) => own(&symbol.to_string()).unwrap_or(Dim::Unknown),
            TDim::Add(terms) => terms.iter().fold(Dim::Fixed(0), |sum, term| &sum + &self.size(term)),
            TDim::Mul(factors) => factors.iter().fold(Dim::Fixed(1), |product, factor| &product * &self.size(factor)),
            TDim::MulInt(factor, size) => &Dim::Fixed(*factor) * &self.size(size),
            _ => Dim::Unknown,
        }
    }
}

pub(crate) fn data_type(dtype: DType) -> Result<DataType> {
    let mut all = (0..).map_while(|code| DataType::try_from(code).ok());
    let known = all.find(|known| known.as_str_name().eq_ignore_ascii_case(dtype.onnx_name()));
    known.with_context(|| format!("it has no type {}", dtype.onnx_name()))
}

pub(crate) fn tensor_proto(name: &str, view: TensorView) -> Result<TensorProto> {
    Ok(TensorProto {
        name: name.into(),
        dims: view.shape.iter().map(|&size| size as i64).collect(),
        data_type: data_type(view.dtype)?.into(),
        raw_data: view.bytes.to_vec(),
        ..TensorProto::default()
    })
}

impl Definition {
    /// Operands without a value become the model's inputs.
    pub fn model(&self, operands: &[Option<Operand>], symbols: &mut Symbols) -> Result<TypedModel> {
        let mut graph = GraphProto { node: vec![self.node.clone()], ..GraphProto::default() };
        for (name, Operand { ty, value }) in
            self.node.input.iter().zip(operands).flat_map(|(name, operand)| Some(name).zip(operand.as_ref()))
        {
            if let Some(value) = value {
                graph.initializer.push(tensor_proto(name, value.view())?);
                continue;
            }
            let dim = ty.shape.as_ref().context("a rank is unknown")?.iter().map(|size| symbols.dimension(size));
            let shape = Some(pb::TensorShapeProto { dim: dim.collect() });
            let tensor = pb::type_proto::Tensor { elem_type: data_type(ty.dtype)?.into(), shape };
            let ty = pb::TypeProto { value: Some(pb::type_proto::Value::TensorType(tensor)), ..Default::default() };
            graph.input.push(ValueInfoProto { name: name.clone(), r#type: Some(ty), ..Default::default() });
        }
        let output = |name: &String| ValueInfoProto { name: name.clone(), ..Default::default() };
        graph.output = self.node.output.iter().map(output).collect();
        let opset_import = vec![OperatorSetIdProto { domain: String::new(), version: self.opset }];
        let proto = ModelProto { graph: Some(graph), opset_import, ..ModelProto::default() };
        tract_onnx::onnx().model_for_proto_model(&proto)?.into_typed()
    }
}
