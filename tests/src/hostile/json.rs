use super::{disturb, other_number, pick};
use fastrand::Rng;
use qfuse_ir::{Binary, DType, Unary};
use serde_json::{Value, json};
use std::collections::BTreeMap;

/// Where a part is: as a JSON pointer, and as the last key with the depth in lists below it.
type Place = (String, String);

fn places(value: &Value, place: Place, found: &mut Vec<Place>) {
    let (pointer, kind) = &place;
    match value {
        Value::Array(items) => {
            for (index, item) in items.iter().enumerate() {
                // The short lists are mostly tuples, whose entries each have their own meaning.
                let position = if items.len() <= 3 && kind.ends_with(']') { index } else { 0 };
                places(item, (format!("{pointer}/{index}"), format!("{kind}[{position}]")), found);
            }
        }
        // The origin of a node only labels it.
        Value::Object(fields) if fields.contains_key("rules") => return,
        Value::Object(fields) => {
            fields.iter().for_each(|(key, field)| places(field, (format!("{pointer}/{key}"), key.clone()), found));
        }
        _ => {}
    }
    found.push(place);
}

fn all_places(document: &Value) -> Vec<Place> {
    let mut found = vec![];
    places(document, Place::default(), &mut found);
    found
}

fn replace_all(value: &mut Value, old: &Value, new: &Value) {
    match value {
        _ if value == old => *value = new.clone(),
        Value::Array(items) => items.iter_mut().for_each(|item| replace_all(item, old, new)),
        Value::Object(fields) => fields.values_mut().for_each(|field| replace_all(field, old, new)),
        _ => {}
    }
}

/// Another member of the enum that `name` is from.
fn sibling(name: &Value, random: &mut Rng) -> Option<Value> {
    let families = [json!(DType::ALL), json!(Unary::ALL), json!(Binary::ALL)];
    let family = families.iter().flat_map(Value::as_array).find(|family| family.contains(name))?;
    pick(random, family).cloned()
}

/// The small parts of good documents, by the kind of place that they had.
#[derive(Default)]
pub(super) struct Parts(BTreeMap<String, BTreeMap<String, Value>>);

impl Parts {
    pub fn learn(&mut self, document: &Value) {
        for (pointer, kind) in all_places(document) {
            let Some(part) = document.pointer(&pointer) else { continue };
            if let text = part.to_string()
                && text.len() < 1000
            {
                self.0.entry(kind).or_default().insert(text, part.clone());
            }
        }
    }

    pub fn rewrite(&self, document: &mut Value, random: &mut Rng) -> Option<()> {
        let (pointer, kind) = random.choice(all_places(document))?;
        let part = document.pointer_mut(&pointer)?;
        let old = part.clone();
        match (random.u8(..10), &mut *part) {
            (0, _) => *part = Value::Null,
            (1..6, Value::Array(items)) => disturb(items, random)?,
            (1..8, Value::Bool(flag)) => *flag ^= true,
            (1..8, Value::Number(number)) if number.is_f64() => *part = json!(random.choice([0.0, -1.0, 1e38, 1e-45])),
            (1..8, Value::Number(number)) => *part = other_number(number.as_i64().unwrap_or(0), random).into(),
            (choice, _) => {
                let sibling = sibling(&old, random).filter(|_| choice < 8);
                *part = sibling.or_else(|| random.choice(self.0.get(&kind)?.values()).cloned())?;
            }
        }
        // A size or a type that changes everywhere at once often leaves a graph that verifies.
        if random.u8(..3) == 0 && !matches!(old.as_i64(), Some(0..3)) {
            let new = part.clone();
            replace_all(document, &old, &new);
        }
        Some(())
    }
}
