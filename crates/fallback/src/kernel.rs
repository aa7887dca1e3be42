//! Runs a foreign operator. tract gets a model for each set of shapes and parameters that calls bring.

use crate::contain::on_one_node;
use crate::model::{Definition, Operand, Symbols, data_type, tensor_proto};
use anyhow::{Context, Result};
use itertools::Itertools;
use prost::Message;
use qfuse_ir::{DType, Foreign, Tensor, TensorView, Type};
use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError};
use tract_onnx::prelude::{DatumType, IntoRunnable, TValue, TypedRunnableModel};
use tract_onnx::{data_resolver::MmapDataResolver, tensor::load_tensor};

/// Each holds its own copy of the node's weights.
const MOST_MODELS: usize = 8;

/// For each operand that is present: its shape, and its bytes if it is a parameter.
type Key = Vec<(Vec<usize>, Vec<u8>)>;

pub struct Kernel {
    definition: Definition,
    results: Vec<DType>,
    /// The newest first.
    models: Mutex<VecDeque<(Key, Arc<TypedRunnableModel>)>>,
}

impl Kernel {
    pub fn new(foreign: &Foreign) -> Result<Self> {
        let definition = Definition::decode(&foreign.definition[..]).context("its definition is damaged")?;
        Ok(Self { definition, results: foreign.results.iter().map(|ty| ty.dtype).collect(), models: Mutex::default() })
    }

    fn is_parameter(&self, index: usize) -> bool {
        self.definition.parameters.contains(&(index as u64))
    }

    fn is_in_model(&self, index: usize) -> bool {
        self.is_parameter(index) || self.definition.constants.contains(&(index as u64))
    }

    fn model(&self, operands: &[Option<TensorView>]) -> Result<Arc<TypedRunnableModel>> {
        let bytes = |index, view: TensorView| if self.is_parameter(index) { view.bytes.to_vec() } else { vec![] };
        let key: Key = present(operands).map(|(index, view)| (view.shape.to_vec(), bytes(index, view))).collect();
        let models = || self.models.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, model)) = models().iter().find(|(own, _)| *own == key) {
            return Ok(model.clone());
        }
        let known = |index, view: TensorView| Operand {
            ty: Type::new(view.dtype, view.shape.iter().copied()),
            value: self.is_in_model(index).then(|| view.to_tensor()),
        };
        let operands = operands.iter().enumerate().map(|(index, view)| view.map(|view| known(index, view)));
        // A `.qf` can hold any definition, and only now are all the shapes known.
        let (Definition { node, opset, .. }, operands) = (&self.definition, operands.collect_vec());
        crate::checked::terms_of(&node.op_type)?.admit(node, *opset, &operands)?;
        let model = self.definition.model(&operands, &mut Symbols::default())?;
        let model = if self.definition.is_optimized { model.into_optimized()? } else { model }.into_runnable()?;
        let mut models = models();
        models.push_front((key, model.clone()));
        models.truncate(MOST_MODELS);
        Ok(model)
    }

    pub fn run(&self, operands: &[Option<TensorView>]) -> Result<Vec<Tensor>> {
        on_one_node(|| {
            let load = |view| Ok(TValue::from(load_tensor(&MmapDataResolver, &tensor_proto("", view)?, None)?));
            let inputs = present(operands).filter(|&(index, _)| !self.is_in_model(index)).map(|(_, view)| load(view));
            let outputs = self.model(operands)?.run(inputs.collect::<Result<_>>()?)?;
            let result = |(output, &dtype): (&TValue, &DType)| {
                // Indices come as tract's symbolic integers.
                let output = output.cast_to_dt(DatumType::try_from(data_type(dtype)?)?)?;
                Tensor::from_bytes(dtype, output.shape(), output.as_bytes().to_vec())
            };
            outputs.iter().zip(&self.results).map(result).collect()
        })
    }
}

fn present<'a>(operands: &[Option<TensorView<'a>>]) -> impl Iterator<Item = (usize, TensorView<'a>)> {
    operands.iter().enumerate().filter_map(|(index, view)| Some((index, (*view)?)))
}
