//! YAML, read by serde-saphyr, with a remedy for each error.

use std::{borrow::Cow, fmt};

use anyhow::{Result, anyhow};
use serde::{
    Deserialize, Deserializer,
    de::{self, MapAccess, SeqAccess, Visitor},
};
use serde_json::{Map, Number, Value, value::RawValue};
use serde_saphyr::{
    Error, MessageFormatter, NonFiniteFloatPolicy, Options, Spanned, UserMessageFormatter,
    budget::BudgetBreach,
    granit_parser::{self, Event, Parser, ScalarStyle},
};

use super::{MAX_DEPTH, MAX_DOCUMENTS, MAX_VALUES, Output, too_deep, too_many_documents, too_many_values};

/// Anchors and aliases may copy this many bytes in a file, and as many again for each byte of it.
const COPY_ALLOWANCE: usize = 4 << 20;
const COPY_ALLOWANCE_PER_BYTE: usize = 16;

pub(super) fn parse(text: &str, output: &mut Output) -> Result<()> {
    let documents: Vec<Spanned<Packed>> =
        serde_saphyr::from_str_multiple_with_options(&screen(text)?, options(text.len()))
            .map_err(|error| explain(&error, text))?;
    for document in documents {
        let line = document.referenced.line() as usize;
        let (items, list) = match document.value {
            Packed::Whole(json) => {
                output.document(line, unpack(&json)?);
                continue;
            }
            Packed::Items(items) => (items, Map::new()),
            Packed::List(items, fields) => (items, fields),
        };
        for (line, json) in items {
            output.item(line, unpack(&json)?, &list);
        }
    }
    Ok(())
}

/// The file's own size is limited already, so the budget need only stop what aliases add, and deep nesting.
fn options(length: usize) -> Options {
    let bytes = COPY_ALLOWANCE + COPY_ALLOWANCE_PER_BYTE * length;
    let values = bytes / size_of::<Value>();
    serde_saphyr::options! {
        strict_booleans: true,
        leading_zero_numbers_as_strings: true,
        underscored_numbers_as_strings: true,
        non_finite_float_policy: NonFiniteFloatPolicy::AsString,
        null_as_string: true,
        emit_comments: false,
        with_snippet: false,
        alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: values },
        budget: serde_saphyr::budget! {
            max_depth: MAX_DEPTH,
            max_total_scalar_bytes: bytes,
            max_recorded_anchor_bytes: bytes,
            max_recorded_anchor_events: values,
            max_events: usize::MAX,
            max_nodes: usize::MAX,
            max_documents: usize::MAX,
            max_aliases: usize::MAX,
            max_anchors: usize::MAX,
            max_merge_keys: usize::MAX,
            enforce_alias_anchor_ratio: false,
        },
    }
}

/// Counts documents and values as the parser meets them. serde-saphyr's budget knows nothing of a list's items.
#[derive(Default)]
struct Count {
    depth: usize,
    /// The depth of the items, while inside a list.
    items_at: Option<usize>,
    follows_items_key: bool,
    documents: usize,
    values: usize,
}

impl Count {
    fn add(&mut self, event: &Event) -> Result<(), String> {
        let is_list = matches!(event, Event::SequenceStart(..)) && (self.depth == 0 || self.follows_items_key);
        self.follows_items_key = self.depth == 1 && matches!(event, Event::Scalar(key, ..) if key == "items");
        let opens = match event {
            Event::SequenceStart(..) | Event::MappingStart(..) => true,
            Event::Scalar(..) | Event::Alias(..) => false,
            Event::SequenceEnd | Event::MappingEnd => {
                self.items_at.take_if(|depth| *depth == self.depth);
                self.depth -= 1;
                return Ok(());
            }
            _ => return Ok(()),
        };
        if self.depth == 0 || self.items_at == Some(self.depth) {
            (self.documents, self.values) = (self.documents + 1, 0);
        }
        self.values += 1;
        self.depth += usize::from(opens);
        self.items_at = self.items_at.or(is_list.then_some(self.depth));
        match self {
            Self { documents, .. } if *documents > MAX_DOCUMENTS => Err(too_many_documents()),
            // Keys count here too.
            Self { values, .. } if *values > 2 * MAX_VALUES => Err(too_many_values()),
            _ => Ok(()),
        }
    }
}

/// Refuses text that is past the limits. Quotes the numbers that would be printed another way, since the label
/// `row: 1.10` is not `row: 1.1`, and no option of serde-saphyr's keeps their spelling.
fn screen(text: &str) -> Result<Cow<'_, str>> {
    let is_odd = |scalar: &str| {
        let radix = ["0x", "0o", "0b"].iter().any(|prefix| scalar.trim_start_matches(['+', '-']).starts_with(prefix));
        (radix && !scalar.contains(['"', '\\']) || scalar.parse::<f64>().is_ok())
            && !scalar.parse::<Number>().is_ok_and(|number| number.to_string() == scalar)
    };
    let mut options = granit_parser::Options::default();
    options.strict_indentation = false;
    let (mut quoted, mut copied, mut count) = (String::new(), 0, Count::default());
    for (event, span) in Parser::new_from_str_with_options(text, options).map_while(Result::ok) {
        count.add(&event).map_err(|excess| anyhow!("line {}: {excess}", span.start.line()))?;
        if let (Event::Scalar(scalar, ScalarStyle::Plain, ..), Some(range)) = (event, span.byte_range())
            && is_odd(&scalar)
        {
            quoted.extend([&text[copied..range.start], "\"", &text[range.clone()], "\""]);
            copied = range.end;
        }
    }
    Ok(if copied == 0 { text.into() } else { (quoted + &text[copied..]).into() })
}

/// A document that waits for the rest of its file. As JSON text it takes a tenth of the memory of a [`Value`].
enum Packed {
    Whole(Box<RawValue>),
    /// A sequence, with each item's line.
    Items(Vec<(usize, Box<RawValue>)>),
    /// The sequence under `items`, and the fields beside it.
    List(Vec<(usize, Box<RawValue>)>, Map<String, Value>),
}

fn pack<E: de::Error>(value: impl serde::Serialize) -> Result<Box<RawValue>, E> {
    serde_json::value::to_raw_value(&value).map_err(E::custom)
}

fn unpack(json: &RawValue) -> serde_json::Result<Value> {
    serde_json::from_str(json.get())
}

impl<'de> Deserialize<'de> for Packed {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Packer)
    }
}

struct Packer;

impl<'de> Visitor<'de> for Packer {
    type Value = Packed;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a document")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut input: A) -> Result<Packed, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = input.next_element::<Spanned<Value>>()? {
            items.push((item.referenced.line() as usize, pack(item.value)?));
        }
        Ok(Packed::Items(items))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut input: A) -> Result<Packed, A::Error> {
        let (mut fields, mut listed) = (Map::new(), None);
        while let Some(key) = input.next_key::<String>()? {
            if key != "items" {
                fields.insert(key, input.next_value()?);
                continue;
            }
            match input.next_value()? {
                Packed::Items(items) | Packed::List(items, _) => listed = Some(items),
                Packed::Whole(json) => drop(fields.insert(key, unpack(&json).map_err(de::Error::custom)?)),
            }
        }
        match listed {
            Some(items) => Ok(Packed::List(items, fields)),
            None => pack(fields).map(Packed::Whole),
        }
    }

    fn visit_unit<E: de::Error>(self) -> Result<Packed, E> {
        pack(()).map(Packed::Whole)
    }

    fn visit_str<E: de::Error>(self, value: &str) -> Result<Packed, E> {
        pack(value).map(Packed::Whole)
    }

    fn visit_bool<E: de::Error>(self, value: bool) -> Result<Packed, E> {
        pack(value).map(Packed::Whole)
    }

    fn visit_i64<E: de::Error>(self, value: i64) -> Result<Packed, E> {
        pack(value).map(Packed::Whole)
    }

    fn visit_u64<E: de::Error>(self, value: u64) -> Result<Packed, E> {
        pack(value).map(Packed::Whole)
    }

    fn visit_f64<E: de::Error>(self, value: f64) -> Result<Packed, E> {
        pack(value).map(Packed::Whole)
    }
}

fn explain(error: &Error, text: &str) -> anyhow::Error {
    let (line, column) = error.location().map_or((1, 1), |at| (at.line() as usize, at.column()));
    match error {
        Error::AliasError { error, .. } => explain(error, text),
        Error::DuplicateMappingKey { key, .. } => {
            let remedy = if column == 1 { "remove one, or put --- between two documents" } else { "remove one" };
            anyhow!("line {line}: the key {:?} is given twice; {remedy}", key.as_deref().unwrap_or_default())
        }
        Error::Budget { breach: BudgetBreach::Depth { .. }, .. } => anyhow!("line {line}: {}", too_deep()),
        Error::Budget { .. } | Error::AliasReplayLimitExceeded { .. } => {
            anyhow!("line {line}: aliases expand to more than the limit; write the values out")
        }
        _ => {
            let cause = UserMessageFormatter.format_message(error);
            anyhow!("line {line}, column {column}: {cause}; {}", remedy(text, line))
        }
    }
}

/// The parser often stumbles a line or two after the cause, and some causes cannot be seen in an editor.
fn remedy(text: &str, line: usize) -> String {
    let near = text.lines().zip(1..).take(line).skip(line.saturating_sub(3));
    let cause = |(text, line): (&str, usize)| match text.trim_start_matches(' ') {
        text if text.contains('\u{a0}') => Some(format!("line {line} has a no-break space: type a plain one")),
        text if text.starts_with('\t') => Some(format!("indent line {line} with spaces, not tabs")),
        text if text.starts_with("```") => Some(format!("remove the Markdown fence on line {line}")),
        text if text.starts_with("//") => Some(format!("start the comment on line {line} with #, not //")),
        text if text.contains("{{") => Some(format!("line {line} looks like a template: render it first")),
        _ => None,
    };
    near.filter_map(cause).next().unwrap_or_else(|| "correct the YAML or JSON syntax there".into())
}
