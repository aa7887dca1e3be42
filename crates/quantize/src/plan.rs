//! What precision each unit has and how each activation is coded, and the graph that follows from that.

use crate::activations::{activations, picked_pixels};
use crate::attention::float_attention;
use crate::units::{Layer, smallest_table, tables, units};
use crate::{bounds, fitted, weights};
use anyhow::{Context, Result};
use qfuse_ir::fused::{Attention, Form, Linear};
use qfuse_ir::{BlockFormat, Builder, DType, Engine, Graph, NodeId, Op, Products};
use qfuse_ir::{NIBBLE_GROUP, ROTATION_BLOCK, Tensor, Value, Values};
use std::{cell::RefCell, collections::HashMap};

/// Fitting takes time in the square of the depth, and gains most in the first layers of an image model.
const DEEPEST_FITTED: usize = 640;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum Precision {
    Int8,
    /// 4-bit weights and int8 activations.
    Int4,
    /// e4m3 weights and activations.
    Fp8,
}

impl Precision {
    pub fn default_min_snr(self) -> f64 {
        match self {
            Self::Int8 => 22.0,
            Self::Int4 => 14.0,
            Self::Fp8 => 17.0,
        }
    }
}

/// What is done to an activation before it is rounded, and undone in the weights of all layers that read it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Coding {
    pub smoothing: Option<Tensor>,
    pub rotates: bool,
}

impl Coding {
    /// The safest coding that needs no data.
    pub fn blind(layer: Layer) -> Self {
        Self { smoothing: None, rotates: layer.channels().is_multiple_of(ROTATION_BLOCK) }
    }
}

/// Float weights, their coding unless they are a table, and their precision.
type Source = (Tensor, Option<Coding>, Precision);

pub(crate) struct Plan<'a> {
    pub graph: &'a Graph,
    pub engine: &'a dyn Engine,
    /// Units that are not here stay in float.
    pub precisions: HashMap<NodeId, Precision>,
    /// Activations that are not here get [`Coding::blind`].
    pub codings: HashMap<Value, Coding>,
    /// Rows of each activation, or one image, from which weights make up for their rounding.
    pub samples: HashMap<Value, Tensor>,
    /// Whether the 8-bit weights of shallow layers are fitted to their samples too.
    fits_bytes: bool,
    pub quantizes_attention: bool,
    smallest_table: usize,
    /// Each is made once, so shared weights stay shared.
    codes: RefCell<HashMap<Source, Vec<Tensor>>>,
}

impl<'a> Plan<'a> {
    /// All units in one precision.
    pub fn new(graph: &'a Graph, precision: Precision, quantizes_attention: bool, engine: &'a dyn Engine) -> Self {
        let precisions = units(graph, quantizes_attention).into_iter().map(|node| (node, precision)).collect();
        let (codings, samples, codes) = Default::default();
        Self {
            graph,
            engine,
            precisions,
            codings,
            samples,
            fits_bytes: false,
            quantizes_attention,
            smallest_table: smallest_table(graph),
            codes,
        }
    }

    pub fn fit_bytes(&mut self, fits: bool) {
        self.fits_bytes = fits;
        self.codes
            .get_mut()
            .retain(|(weights, _, precision), _| *precision != Precision::Int8 || weights.shape()[0] > DEEPEST_FITTED);
    }

    pub fn apply(&self) -> Result<Graph> {
        Builder::new(self.engine).rebuild(self.graph, |builder, node, operands| match self.precisions.get(&node) {
            Some(&precision) => self.unit(builder, node, operands, precision),
            None => builder.add(self.graph[node].op.clone(), operands),
        })
    }

    /// Builds one unit's quantized form.
    pub fn unit(
        &self,
        builder: &mut Builder,
        node: NodeId,
        operands: &[Option<Value>],
        precision: Precision,
    ) -> Result<Values> {
        let nested = |body: &Graph| Plan::new(body, precision, self.quantizes_attention, self.engine).apply();
        let (mut op, mut operands) = (self.graph[node].op.map_graphs(nested)?, operands.to_vec());
        if let Some(how) = float_attention(&op) {
            let blocks = Products::blocks(BlockFormat::Fp8);
            op = Op::Attention(Attention {
                products: if precision == Precision::Fp8 { blocks } else { Products::Int8 },
                ..how.clone()
            });
        }
        for (position, table) in tables(self.graph, node, self.smallest_table) {
            let coded = self.coded(builder, (table.clone(), None, Precision::Int8), || weights::by_row(table))?;
            (operands[position], operands[position + 2]) = (Some(coded[0]), Some(coded[1]));
        }
        match (Layer::at(self.graph, node), op) {
            (Some(layer), Op::Linear(how)) => {
                let coding = self.codings.get(&layer.input).cloned().unwrap_or_else(|| Coding::blind(layer));
                self.layer(builder, layer, how, operands, coding, precision)
            }
            (_, op) => builder.add(op, &operands),
        }
    }

    pub fn layer(
        &self,
        builder: &mut Builder,
        layer: Layer,
        mut how: Linear,
        mut operands: Vec<Option<Value>>,
        mut coding: Coding,
        mut precision: Precision,
    ) -> Result<Values> {
        let fits_nibbles = layer.form == Form::Matrix && layer.channels().is_multiple_of(NIBBLE_GROUP);
        if precision == Precision::Int4 && !fits_nibbles {
            precision = Precision::Int8;
        }
        if precision == Precision::Fp8 {
            // Floating-point codes have the same relative error at every size.
            coding = Coding::default();
        }
        let coded = self.coded(builder, (layer.weights.clone(), Some(coding.clone()), precision), || {
            let floats = weights::undoing(layer.weights, &coding);
            match precision {
                Precision::Int4 => fitted::quantize(
                    &floats,
                    DType::I4,
                    self.samples.get(&layer.input).filter(|sample| sample.shape().len() == 2),
                    &coding,
                    self.engine,
                ),
                Precision::Int8 => match self.ample_sample(layer)? {
                    Some(sample) => fitted::quantize(&floats, DType::I8, Some(&sample), &coding, self.engine),
                    None => weights::by_column(&floats, DType::I8),
                },
                Precision::Fp8 => weights::by_column(&floats, DType::E4M3),
            }
        })?;
        let may_fix = precision == Precision::Fp8 && layer.form == Form::Matrix;
        let (quantizer, factors) = match may_fix.then(|| bounds::fixed_scale(self.graph, layer.input)).flatten() {
            Some(scale) => (Op::Quantize(DType::E4M3), Some(Tensor::scalar(scale))),
            None if precision == Precision::Fp8 => (Op::QuantizeFp8, None),
            None if coding.rotates => (Op::QuantizeRotated, coding.smoothing),
            None => (Op::QuantizeTokens, coding.smoothing),
        };
        how.form = if picked_pixels(layer.form).is_some() { Form::Matrix } else { layer.form };
        let x = operands[0].context("it has no input")?;
        let tokens = activations(builder, x, [layer.form, how.form], quantizer, factors)?;
        for (positions, values) in [([0, 4, 5], &tokens), ([1, 6, 7], &coded)] {
            positions.into_iter().zip(values).for_each(|(position, &value)| operands[position] = Some(value));
        }
        if precision == Precision::Int4 {
            how.form = Form::Nibbles;
        }
        builder.add(Op::Linear(how), &operands)
    }

    /// What a shallow layer multiplies its weights by, if there are enough rows of it to fit 8-bit weights to.
    fn ample_sample(&self, layer: Layer) -> Result<Option<Tensor>> {
        let (depth, sample) = (layer.weights.shape()[0], self.samples.get(&layer.input));
        let Some(sample) = sample.filter(|_| self.fits_bytes && depth <= DEEPEST_FITTED) else { return Ok(None) };
        let rows = match layer.form {
            Form::Matrix => sample.clone(),
            Form::Convolution(how) if how.groups == 1 => {
                let identity = (0..depth * depth).map(|at| f32::from(at.is_multiple_of(depth + 1))).collect();
                weights::evaluate(self.engine, Op::Convolve(how), &[sample, &Tensor::new(&[depth, depth], identity)])?
            }
            _ => return Ok(None),
        };
        let count = rows.count() / depth;
        (count >= 2 * depth).then(|| rows.reshaped(&[count, depth])).transpose()
    }

    fn coded(
        &self,
        builder: &mut Builder,
        source: Source,
        make: impl FnOnce() -> Result<Vec<Tensor>>,
    ) -> Result<Values> {
        let known = self.codes.borrow().get(&source).cloned();
        let tensors = known.map_or_else(make, Ok)?;
        source.0.release_pages();
        self.codes.borrow_mut().insert(source, tensors.clone());
        tensors.into_iter().map(|tensor| builder.tensor(tensor)).collect()
    }
}
