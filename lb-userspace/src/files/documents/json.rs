//! JSON: one value, or several in a row as `jq` prints them.
//!
//! The YAML reader could take most of it, but needs ten times as long: 4.1 s against 0.4 s for a list of 2,000 slices
//! (opt-level 1). Large clusters' files are JSON.

use std::{collections::BTreeMap, fmt};

use anyhow::{Result, anyhow};
use serde::de::{self, DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::{Deserializer, Map, Value, value::RawValue};

use super::{MAX_DEPTH, Output, too_deep};

/// Anything else that starts like JSON may still be YAML: flow style, comments, trailing commas.
pub(super) fn is_json(text: &str) -> bool {
    text.trim_start().starts_with(['{', '['])
        && Deserializer::from_str(text).into_iter::<IgnoredAny>().all(|v| v.is_ok())
}

pub(super) fn parse(text: &str, output: &mut Output) -> Result<()> {
    let mut reader = Reader { text, offset: 0, line: 1 };
    for document in Deserializer::from_str(text).into_iter::<&RawValue>() {
        let document = document?;
        let (list, items) = match as_list(document) {
            Some(list) => list,
            None => {
                let (line, value) = reader.value(document)?;
                output.document(line, value);
                continue;
            }
        };
        for item in items {
            let (line, value) = reader.value(item)?;
            output.item(line, value, &list);
        }
        output.end_list(&list);
    }
    Ok(())
}

/// The type fields and the items of a bare array, or of an object with `items`.
fn as_list(document: &RawValue) -> Option<(Map<String, Value>, Vec<&RawValue>)> {
    if let Ok(items) = serde_json::from_str(document.get()) {
        return Some((Map::new(), items));
    }
    let fields: BTreeMap<String, &RawValue> = serde_json::from_str(document.get()).ok()?;
    let items = serde_json::from_str(fields.get("items")?.get()).ok()?;
    let field = |name: &str| Some((name.to_owned(), serde_json::from_str(fields.get(name)?.get()).ok()?));
    Some((["apiVersion", "kind"].into_iter().filter_map(field).collect(), items))
}

/// Reads pieces of `text` in order, counting lines on the way.
struct Reader<'a> {
    text: &'a str,
    offset: usize,
    line: usize,
}

impl Reader<'_> {
    fn value(&mut self, piece: &RawValue) -> Result<(usize, Value)> {
        let offset = piece.get().as_ptr().addr() - self.text.as_ptr().addr();
        self.line += self.text[self.offset..offset].matches('\n').count();
        self.offset = offset;
        let value = Checked { depth: 0 }.deserialize(&mut Deserializer::from_str(piece.get())).map_err(|error| {
            let message = error.to_string();
            let message = message.rsplit_once(" at line ").map_or(&*message, |(message, _)| message);
            anyhow!("line {}: {message}", self.line + error.line().saturating_sub(1))
        })?;
        Ok((self.line, value))
    }
}

/// Builds a [`Value`], refusing repeated keys and deep nesting.
#[derive(Clone, Copy)]
struct Checked {
    depth: usize,
}

impl Checked {
    fn deeper<E: de::Error>(self) -> Result<Self, E> {
        if self.depth < MAX_DEPTH { Ok(Self { depth: self.depth + 1 }) } else { Err(E::custom(too_deep())) }
    }
}

impl<'de> DeserializeSeed<'de> for Checked {
    type Value = Value;

    fn deserialize<D: de::Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Checked {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("any JSON value")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_i64<E>(self, value: i64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_u64<E>(self, value: u64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_f64<E>(self, value: f64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_str<E>(self, value: &str) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut input: A) -> Result<Value, A::Error> {
        let (inner, mut items) = (self.deeper()?, Vec::new());
        while let Some(item) = input.next_element_seed(inner)? {
            items.push(item);
        }
        Ok(items.into())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut input: A) -> Result<Value, A::Error> {
        let (inner, mut fields) = (self.deeper()?, Map::new());
        while let Some(key) = input.next_key::<String>()? {
            if fields.contains_key(&key) {
                return Err(de::Error::custom(format_args!("the key {key:?} is given twice; remove one")));
            }
            fields.insert(key, input.next_value_seed(inner)?);
        }
        Ok(fields.into())
    }
}
