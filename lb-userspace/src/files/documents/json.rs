//! JSON: one value, or several in a row as `jq` prints them.
//!
//! The YAML reader could take most of it, but needs ten times as long: 4.1 s against 0.4 s for a list of 2,000 slices
//! (opt-level 1). Large clusters' files are JSON.

use std::{cell::Cell, fmt};

use anyhow::{Result, anyhow, ensure};
use serde::{
    Deserialize, Deserializer as _,
    de::{self, DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor},
};
use serde_json::{Deserializer, Map, Value, value::RawValue};

use super::{MAX_DEPTH, MAX_DOCUMENTS, MAX_VALUES, Output, too_deep, too_many_documents, too_many_values};

/// Anything else that starts like JSON may still be YAML: flow style, comments, trailing commas.
pub(super) fn is_json(text: &str) -> bool {
    text.trim_start().starts_with(['{', '['])
        && Deserializer::from_str(text).into_iter::<IgnoredAny>().all(|v| v.is_ok())
}

pub(super) fn parse(text: &str, output: &mut Output) -> Result<()> {
    let (mut reader, mut documents) = (Reader { text, offset: 0, line: 1 }, 0);
    for document in Deserializer::from_str(text).into_iter::<&RawValue>() {
        let document = document?;
        let list = as_list(document);
        let items =
            list.as_ref().map(|(_, items)| Deserializer::from_str(items.get()).deserialize_seq(Items)).transpose();
        let items = items.map_err(|_| anyhow!(too_many_documents()))?;
        documents += items.as_ref().map_or(1, Vec::len);
        ensure!(documents <= MAX_DOCUMENTS, too_many_documents());
        let Some(((list, _), items)) = list.zip(items) else {
            let (line, value) = reader.value(document)?;
            output.document(line, value);
            continue;
        };
        for item in items {
            let (line, value) = reader.value(item)?;
            output.item(line, value, &list);
        }
    }
    Ok(())
}

/// The type fields and the array of a bare array, or of an object with `items`.
fn as_list(document: &RawValue) -> Option<(Map<String, Value>, &RawValue)> {
    #[derive(Deserialize)]
    struct List<'a> {
        #[serde(borrow)]
        items: &'a RawValue,
        #[serde(rename = "apiVersion")]
        version: Option<String>,
        kind: Option<String>,
    }
    let is_array = |value: &RawValue| value.get().starts_with('[');
    if is_array(document) {
        return Some((Map::new(), document));
    }
    let List { items, version, kind } = serde_json::from_str(document.get()).ok()?;
    let fields = [("apiVersion", version), ("kind", kind)].into_iter();
    is_array(items).then(|| (fields.filter_map(|(name, text)| Some((name.into(), text?.into()))).collect(), items))
}

/// Splits an array, and fails only if it is too long.
struct Items;

impl<'de> Visitor<'de> for Items {
    type Value = Vec<&'de RawValue>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an array")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut input: A) -> Result<Self::Value, A::Error> {
        std::iter::from_fn(|| input.next_element().transpose()).take(MAX_DOCUMENTS).collect()
    }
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
        let checked = Checked { depth: 0, values: &Cell::new(0) };
        let value = checked.deserialize(&mut Deserializer::from_str(piece.get())).map_err(|error| {
            let message = error.to_string();
            let message = message.rsplit_once(" at line ").map_or(&*message, |(message, _)| message);
            anyhow!("line {}: {message}", self.line + error.line().saturating_sub(1))
        })?;
        Ok((self.line, value))
    }
}

/// Builds a [`Value`], refusing repeated keys, deep nesting and too many values.
#[derive(Clone, Copy)]
struct Checked<'a> {
    depth: usize,
    values: &'a Cell<usize>,
}

impl Checked<'_> {
    fn deeper<E: de::Error>(self) -> Result<Self, E> {
        if self.depth < MAX_DEPTH { Ok(Self { depth: self.depth + 1, ..self }) } else { Err(E::custom(too_deep())) }
    }
}

impl<'de> DeserializeSeed<'de> for Checked<'_> {
    type Value = Value;

    fn deserialize<D: de::Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        if self.values.replace(self.values.get() + 1) == MAX_VALUES {
            return Err(de::Error::custom(too_many_values()));
        }
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Checked<'_> {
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
