//! Arrays as JSON: nested lists, or `{"shape": [...], "data": [...]}` with the elements in one list.

use crate::convert;
use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use qfuse_ir::{DType, Feed, Port, Tensor, byte_count, show_shape};
use serde::{Deserialize, Serialize, Serializer, ser::Error};
use serde_json::Value;

/// An empty array takes no memory, whatever its other sizes, but each of its rows takes time and is written as `[]`.
const MOST_EMPTY_ROWS: usize = 1 << 20;

fn refuse_endless_rows(tensor: &Tensor) -> Result<()> {
    let rows: usize = tensor.shape().iter().take_while(|&&size| size > 0).product();
    ensure!(tensor.count() > 0 || rows <= MOST_EMPTY_ROWS, "{tensor:?} has more than {MOST_EMPTY_ROWS} empty rows");
    Ok(())
}

fn flatten<'a>(value: &'a Value, shape: &[usize], leaves: &mut Vec<&'a Value>) -> Result<()> {
    match (value, shape) {
        (Value::Array(items), [size, rest @ ..]) if items.len() == *size => {
            items.iter().try_for_each(|item| flatten(item, rest, leaves))?;
        }
        (Value::Number(_) | Value::Bool(_), []) => leaves.push(value),
        (Value::Array(_) | Value::Number(_) | Value::Bool(_), _) => bail!("its rows are not all of one length"),
        _ => bail!("it holds {:.40}, which is not a number", value.to_string()),
    }
    Ok(())
}

fn tensor(value: &Value, dtype: DType) -> Result<Tensor> {
    if let Value::Object(fields) = value {
        let field = |name| fields.get(name).with_context(|| format!("it is an object, but has no '{name}'"));
        let (shape, flat) = (Vec::<usize>::deserialize(field("shape")?)?, tensor(field("data")?, dtype)?);
        let misfit = || format!("its {} elements do not fill the shape {}", flat.count(), show_shape(&shape));
        byte_count(dtype, &shape)?;
        let tensor = flat.reshaped(&shape).ok().with_context(misfit)?;
        return refuse_endless_rows(&tensor).and(Ok(tensor));
    }
    let firsts = std::iter::successors(value.as_array(), |items| items.first()?.as_array());
    let (shape, mut leaves) = (firsts.map(Vec::len).collect_vec(), vec![]);
    flatten(value, &shape, &mut leaves)?;
    // An f64 would round large integers.
    let integer = |leaf: &&Value| leaf.as_i64().or(leaf.as_bool().map(i64::from));
    let widest = if let Some(values) = leaves.iter().map(integer).collect() {
        Tensor::new::<i64>(&shape, values)
    } else if let Some(values) = leaves.iter().map(|leaf| leaf.as_u64()).collect() {
        Tensor::new::<u64>(&shape, values)
    } else {
        let float = |leaf: &&Value| leaf.as_f64().unwrap_or(f64::from(**leaf == true));
        Tensor::new(&shape, leaves.iter().map(float).collect())
    };
    convert(widest.view(), dtype)
}

/// Reads an object that has an array for each input.
pub fn feed(text: &str, ports: &[Port]) -> Result<Feed> {
    let Value::Object(arrays): Value = serde_json::from_str(text).context("it is not JSON")? else {
        bail!("the inputs must be an object, with an array for each name")
    };
    let one = |(name, value): (String, Value)| {
        let names = || ports.iter().map(|port| &port.name).join("', '");
        let port = ports.iter().find(|port| port.name == name);
        let port = port.with_context(|| format!("the model has no input '{name}'; it takes '{}'", names()))?;
        Ok((port.name.clone(), tensor(&value, port.ty.dtype).with_context(|| format!("input '{name}'"))?))
    };
    arrays.into_iter().map(one).collect()
}

struct Nested<'a, T>(&'a [usize], &'a [T]);

impl<T: Serialize> Serialize for Nested<'_, T> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let [size, rest @ ..] = self.0 else { return self.1[0].serialize(out) };
        let each = self.1.len() / (*size).max(1);
        out.collect_seq((0..*size).map(|row| Nested(rest, &self.1[row * each..][..each])))
    }
}

struct Array<'a>(&'a Tensor);

impl Serialize for Array<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        refuse_endless_rows(self.0).map_err(S::Error::custom)?;
        let (shape, view) = (self.0.shape(), self.0.view());
        match view.dtype {
            DType::Bool => Nested(shape, &view.bytes.iter().map(|&flag| flag != 0).collect_vec()).serialize(out),
            DType::U64 => Nested(shape, &view.converted::<u64>()).serialize(out),
            DType::F64 => Nested(shape, &self.0.to_f64()).serialize(out),
            dtype if dtype.is_float() => Nested(shape, &view.converted::<f32>()).serialize(out),
            _ => Nested(shape, &self.0.to_i64()).serialize(out),
        }
    }
}

/// Is written as an object of nested lists. JSON has no NaN or infinity, so those are `null`.
pub struct Arrays<'a>(pub &'a [(String, Tensor)]);

impl Serialize for Arrays<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_map(self.0.iter().map(|(name, tensor)| (name, Array(tensor))))
    }
}
