//! YAML: builds values from the parser's events, with anchors and merge keys.

use anyhow::{Result, anyhow, bail, ensure};
use rustc_hash::FxHashMap;
use serde_json::{Map, Number, Value};
use serde_saphyr::granit_parser::{Event, Options, Parser, ScalarStyle, StrInput};

use super::{MAX_DEPTH, Output, too_deep};

/// Anchors and aliases may copy this many bytes in a file, and as many again for each byte of it.
const COPY_ALLOWANCE: usize = 4 << 20;
const COPY_ALLOWANCE_PER_BYTE: usize = 16;

pub(super) fn parse(text: &str, output: &mut Output) -> Result<()> {
    let mut options = Options::default();
    options.set_emit_comments(false);
    // kubectl accepts a closing bracket or a continued string at any indentation.
    options.strict_indentation = false;
    let mut reader = Reader {
        parser: Parser::new_from_str_with_options(text, options),
        text,
        output,
        line: 1,
        anchors: FxHashMap::default(),
        copy_allowance: COPY_ALLOWANCE + COPY_ALLOWANCE_PER_BYTE * text.len(),
    };
    loop {
        match reader.next()? {
            Event::StreamEnd => return Ok(()),
            Event::StreamStart | Event::DocumentStart(..) => {}
            Event::DocumentEnd => reader.anchors.clear(),
            Event::SequenceStart(..) => {
                reader.items(&Map::new(), 1)?;
                reader.output.end_list(&Map::new());
            }
            event => {
                let line = reader.line;
                let value = reader.value(event, 0)?;
                reader.output.document(line, value);
            }
        }
    }
}

struct Reader<'a, 'o, 'e> {
    parser: Parser<'a, StrInput<'a>>,
    text: &'a str,
    output: &'o mut Output<'e>,
    /// The line of the latest event.
    line: usize,
    anchors: FxHashMap<usize, Value>,
    copy_allowance: usize,
}

impl<'a> Reader<'a, '_, '_> {
    fn next(&mut self) -> Result<Event<'a>> {
        let Some(next) = self.parser.next_event() else { return Ok(Event::StreamEnd) };
        let (event, span) = next.map_err(|error| {
            let (line, column) = (error.marker().line(), error.marker().col() + 1);
            anyhow!("line {line}, column {column}: {}; {}", error.info(), remedy(self.text, line))
        })?;
        self.line = span.start.line();
        Ok(event)
    }

    fn value(&mut self, event: Event<'a>, depth: usize) -> Result<Value> {
        let nests = matches!(event, Event::SequenceStart(..) | Event::MappingStart(..));
        ensure!(!nests || depth < MAX_DEPTH, "line {}: {}", self.line, too_deep());
        let (anchor, value) = match event {
            Event::Scalar(text, style, anchor, tag) => {
                let typed = tag.map_or(style == ScalarStyle::Plain, |tag| !tag.is_yaml_core_schema_tag("str"));
                (anchor, typed.then(|| resolve(&text)).flatten().unwrap_or_else(|| text.into_owned().into()))
            }
            Event::SequenceStart(_, anchor, _) => (anchor, self.sequence(depth + 1)?),
            Event::MappingStart(_, anchor, _) => (anchor, self.mapping(depth + 1)?),
            Event::Alias(anchor) => {
                let Some(value) = self.anchors.get(&anchor) else {
                    bail!("line {}: this alias refers to itself or to another document; write the value out", self.line)
                };
                charge(value, depth, &mut self.copy_allowance, self.line)?;
                return Ok(value.clone());
            }
            _ => bail!("line {}: a value is missing", self.line),
        };
        if anchor != 0 {
            charge(&value, depth, &mut self.copy_allowance, self.line)?;
            self.anchors.insert(anchor, value.clone());
        }
        Ok(value)
    }

    fn sequence(&mut self, depth: usize) -> Result<Value> {
        let mut items = Vec::new();
        loop {
            match self.next()? {
                Event::SequenceEnd => return Ok(items.into()),
                event => items.push(self.value(event, depth)?),
            }
        }
    }

    /// Hands on the items of the open sequence one by one.
    fn items(&mut self, list: &Map<String, Value>, depth: usize) -> Result<()> {
        loop {
            let event = self.next()?;
            if matches!(event, Event::SequenceEnd) {
                return Ok(());
            }
            let line = self.line;
            let item = self.value(event, depth)?;
            self.output.item(line, item, list);
        }
    }

    fn mapping(&mut self, depth: usize) -> Result<Value> {
        let (mut fields, mut merged) = (Map::new(), Vec::new());
        loop {
            let (key, style) = match self.next()? {
                Event::MappingEnd => break,
                Event::Scalar(key, style, ..) => (key.into_owned(), style),
                _ => bail!("line {}: a key must be text; if this is a template, render it first", self.line),
            };
            let line = self.line;
            let remedy = if depth == 1 { "remove one, or put --- between two documents" } else { "remove one" };
            ensure!(!fields.contains_key(&key), "line {line}: the key {key:?} is given twice; {remedy}");
            let event = self.next()?;
            if depth == 1 && key == "items" && matches!(event, Event::SequenceStart(..)) {
                self.items(&fields, depth + 1)?;
                fields.insert(key, Value::Null);
            } else if key == "<<" && style == ScalarStyle::Plain {
                let sources = match self.value(event, depth)? {
                    Value::Array(sources) => sources,
                    source => vec![source],
                };
                for source in sources {
                    let Value::Object(source) = source else { bail!("line {line}: << takes mappings, not {source}") };
                    merged.extend(source);
                }
            } else {
                fields.insert(key, self.value(event, depth)?);
            }
        }
        for (key, value) in merged {
            fields.entry(key).or_insert(value);
        }
        Ok(fields.into())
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
        _ => None,
    };
    near.filter_map(cause).next().unwrap_or_else(|| "correct the YAML or JSON syntax there".into())
}

/// The value of an unquoted scalar that is not text.
fn resolve(text: &str) -> Option<Value> {
    match text {
        "" | "~" | "null" | "Null" | "NULL" => Some(Value::Null),
        "true" | "True" | "TRUE" => Some(true.into()),
        "false" | "False" | "FALSE" => Some(false.into()),
        _ if text.starts_with(|first: char| first == '-' || first.is_ascii_digit()) => {
            text.parse::<Number>().ok().filter(|number| number.to_string() == text).map(Value::Number)
        }
        _ => None,
    }
}

/// Counts a copy of `value` at `depth` against the limits, which stops aliases that multiply each other.
fn charge(value: &Value, depth: usize, allowance: &mut usize, line: usize) -> Result<()> {
    let text = match value {
        Value::String(text) => text.len(),
        Value::Object(fields) => fields.keys().map(String::len).sum(),
        _ => 0,
    };
    let Some(left) = allowance.checked_sub(size_of::<Value>() + text) else {
        bail!("line {line}: aliases expand to more than the limit; write the values out")
    };
    *allowance = left;
    let mut inner = value.as_array().into_iter().flatten().chain(value.as_object().into_iter().flat_map(Map::values));
    inner.try_for_each(|value| {
        ensure!(depth < MAX_DEPTH, "line {line}: {}", too_deep());
        charge(value, depth + 1, allowance, line)
    })
}
