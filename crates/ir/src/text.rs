//! The text form of a graph, one node a line:
//!
//! ```text
//! x = input f32[batch,8]
//! w = constant f32[8,4]
//! h = matmul x w : f32[batch,4]
//! t = transpose([1,0]) h
//! y = mul t 0.5
//! output y y
//! ```
//!
//! Attributes are JSON in brackets. `name.1` is a node's second result and `_` an absent operand. `0.5` is an f32
//! scalar, `u8:3` a scalar of another type and `[batch,-1]` a vector of sizes. What follows ` : ` or `#` is not read.

use crate::{Builder, Dim, Element, Engine, Graph, Op, Port, Tensor, Type, Value, Values, show_shape, with_element};
use anyhow::{Context, Result};
use itertools::Itertools;
use std::{collections::HashMap, fmt};

/// How a constant or a vector of sizes is written in place of a name, if it is small enough.
fn literal(op: &Op, ty: &Type) -> Option<String> {
    match (op, ty.shape.as_deref()?, ty.dtype) {
        (Op::Constant(tensor), [], crate::DType::F32) => Some(format!("{:?}", tensor.values::<f32>()?[0])),
        (Op::Constant(tensor), [], dtype) => Some(format!("{dtype}:{}", tensor.to_f64()[0])),
        (Op::Constant(_) | Op::Sizes(_), [_], crate::DType::I64) => ty.elements.as_deref().map(show_shape),
        _ => None,
    }
}

fn attributes(op: &Op) -> Option<String> {
    if let Op::Foreign(foreign) = op {
        return Some(format!("({:?})", foreign.operator));
    }
    let mut attributes = serde_json::to_value(op).ok()?.get(op.name())?.clone();
    if let Some(fields) = attributes.as_object_mut() {
        fields.retain(|_, value| !value.is_null());
    }
    Some(format!("({attributes})"))
}

impl fmt::Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let show = |value: Value| match (&self[value.node].op, literal(&self[value.node].op, &self[value])) {
            (_, Some(literal)) => literal,
            (Op::Input(port), _) => port.name.escape_debug().to_string(),
            _ if value.result == 0 => format!("%{}", value.node.index()),
            _ => format!("%{}.{}", value.node.index(), value.result),
        };
        for id in self.nodes() {
            let node = &self[id];
            if literal(&node.op, &node.types[0]).is_some() {
                continue;
            }
            write!(f, "{} = {}", show(self.results(id)[0]), node.op.name())?;
            if matches!(node.op, Op::Input(_) | Op::Constant(_)) {
                writeln!(f, " {}", node.types[0])?;
                continue;
            }
            let operands =
                self.operands(id).into_iter().map(|operand| format!(" {}", operand.map_or("_".into(), show)));
            let (attributes, operands) = (attributes(&node.op).unwrap_or_default(), operands.format("").to_string());
            writeln!(f, "{attributes}{} : {}", operands.trim_end_matches(" _"), node.types.iter().format(" "))?;
            for body in node.op.bodies() {
                writeln!(f, "    {}", body.to_string().replace('\n', "\n    "))?;
            }
        }
        self.outputs.iter().try_for_each(|(name, value)| writeln!(f, "output {} {}", name.escape_debug(), show(*value)))
    }
}

fn parse_sizes(text: &str) -> Result<Vec<Dim>> {
    let inside = text.strip_prefix('[').and_then(|text| text.strip_suffix(']')).context("brackets are missing")?;
    let factor = |text: &str| text.parse::<i64>().map_or_else(|_| Dim::symbol(text), Dim::Fixed);
    let size = |text: &str| Dim::product(&text.split('*').map(factor).collect_vec());
    Ok(inside.split_terminator(',').map(size).collect())
}

fn parse_type(text: Option<&str>) -> Result<Type> {
    let (dtype, shape) = text.and_then(|text| Some(text.split_at(text.find('[')?))).context("a type is missing")?;
    Ok(Type::new(dtype.parse()?, parse_sizes(shape)?))
}

struct Parser<'a> {
    builder: Builder<'a>,
    names: HashMap<&'a str, Values>,
    outputs: Vec<(String, Value)>,
}

impl<'a> Parser<'a> {
    fn operand(&mut self, word: &str) -> Result<Option<Value>> {
        let (name, result) = word.rsplit_once('.').unwrap_or((word, "0"));
        Ok(Some(if word == "_" {
            return Ok(None);
        } else if let Some(values) = self.names.get(name) {
            *values.get(result.parse::<usize>()?).context("there is no such result")?
        } else if word.starts_with('[') {
            self.builder.sizes(parse_sizes(word)?)?
        } else {
            let (dtype, number) = word.split_once(':').unwrap_or(("f32", word));
            self.builder.scalar(dtype.parse()?, number.parse().with_context(|| format!("'{word}' is not defined"))?)?
        }))
    }

    fn line(&mut self, number: usize, line: &'a str, fill: &mut dyn FnMut(&Type) -> Tensor) -> Result<()> {
        let code = line.split('#').next().and_then(|code| code.split(" : ").next()).unwrap_or_default();
        let (name, head, rest) = match code.split_whitespace().collect_vec()[..] {
            [] => return Ok(()),
            ["output", name, value] => {
                let value = self.operand(value)?.context("an output cannot be absent")?;
                self.outputs.push((name.into(), value));
                return Ok(());
            }
            [name, "=", head, ref rest @ ..] => (name, head, rest.to_vec()),
            _ => anyhow::bail!("it is neither a node nor an output"),
        };
        self.builder.origin.nodes = [(number as u32, name.into())].into();
        let values = match head {
            "input" => {
                self.builder.add(Op::Input(Port { name: name.into(), ty: parse_type(rest.first().copied())? }), &[])?
            }
            "constant" => {
                let ty = parse_type(rest.first().copied())?;
                let shape = ty.fixed_shape().context("a constant has a fixed shape")?;
                let numbers: Vec<f64> = rest[1..].iter().map(|number| number.parse()).try_collect()?;
                let listed =
                    || with_element!(ty.dtype, |T| Tensor::vector(numbers.iter().map(|&x| T::from_f64(x)).collect()));
                let tensor = if numbers.is_empty() { fill(&ty) } else { listed().reshaped(&shape)? };
                self.builder.add(Op::Constant(tensor), &[])?
            }
            _ => {
                let op = match head.strip_suffix(')').and_then(|head| head.split_once('(')) {
                    Some((name, attributes)) => serde_json::from_str(&format!("{{\"{name}\":{attributes}}}"))?,
                    None => Op::without_attributes(head).context("the operator is unknown or needs attributes")?,
                };
                let operands: Vec<_> = rest.iter().map(|word| self.operand(word)).try_collect()?;
                self.builder.add(op, &operands)?
            }
        };
        self.names.insert(name, values);
        Ok(())
    }
}

/// Reads a graph without nested graphs. `fill` makes each constant whose elements do not follow its type.
pub fn parse(text: &str, engine: &dyn Engine, mut fill: impl FnMut(&Type) -> Tensor) -> Result<Graph> {
    let mut parser = Parser { builder: Builder::new(engine), names: HashMap::new(), outputs: vec![] };
    for (number, line) in text.lines().enumerate() {
        parser.line(number, line, &mut fill).with_context(|| format!("line {}: {}", number + 1, line.trim()))?;
    }
    Ok(parser.builder.finish(parser.outputs))
}
