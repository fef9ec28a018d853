//! How each type of setting is read, shown and described.
//!
//! Flags and variables arrive as JSON strings, so every codec takes a string as well as its own type.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    ops::RangeInclusive,
    path::PathBuf,
    time::Duration,
};

use ipnet::IpNet;
use jiff::SignedDuration;
use serde_json::{Value, json};

pub(super) trait Codec<T>: Send + Sync + 'static {
    /// The error says what was expected.
    fn read(&self, value: &Value) -> Result<T, String>;
    fn show(&self, value: &T) -> Value;
    fn schema(&self) -> Value {
        json!({"type": "string"})
    }
    /// Stands for the value in `--help`.
    fn placeholder(&self) -> String;
}

fn text<'a>(value: &'a Value, expected: &str) -> Result<&'a str, String> {
    match value {
        Value::String(text) => Ok(text.trim()),
        _ => Err(format!("expected {expected}")),
    }
}

/// A string with a rule: placeholder, the rule in words, and its test.
pub(super) struct Text(pub &'static str, pub &'static str, pub fn(&str) -> bool);

impl Codec<String> for Text {
    fn read(&self, value: &Value) -> Result<String, String> {
        // The reader leaves a number as text unless it prints the same again.
        let number = value.as_number().map(ToString::to_string);
        let text = number.as_deref().map_or_else(|| text(value, self.1), Ok)?;
        if self.2(text) { Ok(text.to_owned()) } else { Err(format!("expected {}", self.1)) }
    }
    fn show(&self, value: &String) -> Value {
        json!(value)
    }
    fn placeholder(&self) -> String {
        self.0.into()
    }
}

pub(super) struct FilePath;

impl Codec<PathBuf> for FilePath {
    fn read(&self, value: &Value) -> Result<PathBuf, String> {
        value.as_str().filter(|path| !path.is_empty()).map(PathBuf::from).ok_or("expected a path".into())
    }
    fn show(&self, value: &PathBuf) -> Value {
        json!(value.to_string_lossy())
    }
    fn placeholder(&self) -> String {
        "PATH".into()
    }
}

pub(super) struct Switch;

impl Codec<bool> for Switch {
    fn read(&self, value: &Value) -> Result<bool, String> {
        match value.as_str().map_or_else(|| value.to_string(), |text| text.trim().to_lowercase()).as_str() {
            "true" | "yes" | "on" | "1" => Ok(true),
            "false" | "no" | "off" | "0" => Ok(false),
            _ => Err("expected true or false".into()),
        }
    }
    fn show(&self, value: &bool) -> Value {
        json!(value)
    }
    fn schema(&self) -> Value {
        json!({"type": "boolean"})
    }
    fn placeholder(&self) -> String {
        "BOOL".into()
    }
}

/// A whole number between two bounds, both allowed.
pub(super) struct Count(pub u64, pub u64);

impl<T: Copy + Into<u64> + TryFrom<u64>> Codec<T> for Count {
    fn read(&self, value: &Value) -> Result<T, String> {
        // Helm writes a million as 1e+06.
        let number = value.as_f64().or_else(|| value.as_str()?.trim().parse().ok());
        number
            .filter(|n| n.fract() == 0.0 && (self.0 as f64..=self.1 as f64).contains(n))
            .and_then(|n| T::try_from(n as u64).ok())
            .ok_or_else(|| format!("expected a whole number from {} to {}", self.0, self.1))
    }
    fn show(&self, value: &T) -> Value {
        json!((*value).into())
    }
    fn schema(&self) -> Value {
        json!({"type": "integer", "minimum": self.0, "maximum": self.1})
    }
    fn placeholder(&self) -> String {
        "N".into()
    }
}

/// A duration between two numbers of seconds.
pub(super) struct Seconds(pub u64, pub u64);

fn show_duration(duration: Duration) -> String {
    format!("{:#}", SignedDuration::try_from(duration).unwrap_or(SignedDuration::MAX)).replace(' ', "")
}

impl Codec<Duration> for Seconds {
    fn read(&self, value: &Value) -> Result<Duration, String> {
        let (least, most) = (Duration::from_secs(self.0), Duration::from_secs(self.1));
        value
            .as_str()
            .and_then(|text| crate::plan::parse_duration(text.trim()))
            .filter(|duration| (least..=most).contains(duration))
            .ok_or_else(|| {
                let (least, most) = (show_duration(least), show_duration(most));
                format!("expected a duration from {least} to {most}, with its unit (s, m or h)")
            })
    }
    fn show(&self, value: &Duration) -> Value {
        json!(show_duration(*value))
    }
    fn schema(&self) -> Value {
        json!({"type": "string", "pattern": r"^([0-9]+(\.[0-9]+)?(ms|s|m|h))+$"})
    }
    fn placeholder(&self) -> String {
        "DURATION".into()
    }
}

pub(super) struct OneOf<T: 'static>(pub &'static [(&'static str, T)]);

impl<T: Copy + PartialEq + Sync> OneOf<T> {
    fn names(&self) -> Vec<&'static str> {
        self.0.iter().map(|(name, _)| *name).collect()
    }
}

impl<T: Copy + PartialEq + Sync> Codec<T> for OneOf<T> {
    fn read(&self, value: &Value) -> Result<T, String> {
        // YAML 1.1 tools, Helm and kubectl among them, turn a bare `off` into false.
        let word = if *value == json!(false) { "off" } else { value.as_str().unwrap_or_default().trim() };
        let found = self.0.iter().find(|(name, _)| name.eq_ignore_ascii_case(word));
        found.map(|(_, choice)| *choice).ok_or_else(|| format!("expected one of {}", self.names().join(", ")))
    }
    fn show(&self, value: &T) -> Value {
        json!(self.0.iter().find(|(_, choice)| choice == value).map(|(name, _)| name))
    }
    fn schema(&self) -> Value {
        let off = self.names().contains(&"off").then_some(json!(false));
        json!({"enum": self.names().into_iter().map(Value::from).chain(off).collect::<Vec<_>>()})
    }
    fn placeholder(&self) -> String {
        self.names().join("|")
    }
}

pub(super) struct Address;

impl Codec<IpAddr> for Address {
    fn read(&self, value: &Value) -> Result<IpAddr, String> {
        let address = value.as_str().and_then(|text| text.trim().parse::<IpAddr>().ok()).map(|ip| ip.to_canonical());
        address.filter(|ip| !ip.is_unspecified() && !ip.is_multicast()).ok_or("expected a unicast IP address".into())
    }
    fn show(&self, value: &IpAddr) -> Value {
        json!(value)
    }
    fn placeholder(&self) -> String {
        "IP".into()
    }
}

pub(super) struct Cidr;

impl Codec<IpNet> for Cidr {
    fn read(&self, value: &Value) -> Result<IpNet, String> {
        let net = value.as_str().and_then(|text| text.trim().parse::<IpNet>().ok());
        net.map(|net| net.trunc()).ok_or("expected a CIDR such as 10.244.0.0/16 or fd00::/56".into())
    }
    fn show(&self, value: &IpNet) -> Value {
        json!(value)
    }
    fn placeholder(&self) -> String {
        "CIDR".into()
    }
}

pub(super) struct Ports;

impl Codec<RangeInclusive<u16>> for Ports {
    fn read(&self, value: &Value) -> Result<RangeInclusive<u16>, String> {
        let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        let (first, last) = text.split_once('-').unwrap_or((&text, &text));
        match (first.trim().parse(), last.trim().parse()) {
            (Ok(first @ 1..), Ok(last)) if first <= last => Ok(first..=last),
            _ => Err("expected ports as FIRST-LAST, from 1 to 65535".into()),
        }
    }
    fn show(&self, value: &RangeInclusive<u16>) -> Value {
        json!(format!("{}-{}", value.start(), value.end()))
    }
    fn schema(&self) -> Value {
        json!({"type": ["string", "integer"], "pattern": "^[0-9]+(-[0-9]+)?$"})
    }
    fn placeholder(&self) -> String {
        "FIRST-LAST".into()
    }
}

/// Where to listen, with the port that a bare address gets.
pub(super) struct Listen(pub u16);

impl Codec<Option<SocketAddr>> for Listen {
    fn read(&self, value: &Value) -> Result<Option<SocketAddr>, String> {
        let expected = format!("IP:PORT such as 0.0.0.0:{0} or [::]:{0}, or off", self.0);
        let text = if *value == json!(false) { "off" } else { text(value, &expected)? };
        if text.is_empty() || text.eq_ignore_ascii_case("off") {
            return Ok(None);
        }
        let address = match text.split_once(':') {
            Some(("", port)) if !port.contains(':') => port.parse().ok().map(|p| (Ipv4Addr::UNSPECIFIED, p).into()),
            Some(("localhost", port)) => port.parse().ok().map(|p| (Ipv4Addr::LOCALHOST, p).into()),
            _ => text.parse().ok().or_else(|| Some(SocketAddr::new(text.parse().ok()?, self.0))),
        };
        address.filter(|address| address.port() != 0).map(Some).ok_or(format!("expected {expected}"))
    }
    fn show(&self, value: &Option<SocketAddr>) -> Value {
        value.map_or(json!("off"), |address| json!(address))
    }
    fn schema(&self) -> Value {
        json!({"anyOf": [{"type": "string"}, {"const": false}]})
    }
    fn placeholder(&self) -> String {
        "IP:PORT".into()
    }
}

/// An empty string is no value.
pub(super) struct Optional<C>(pub C);

impl<T, C: Codec<T>> Codec<Option<T>> for Optional<C> {
    fn read(&self, value: &Value) -> Result<Option<T>, String> {
        if value.as_str() == Some("") { Ok(None) } else { self.0.read(value).map(Some) }
    }
    fn show(&self, value: &Option<T>) -> Value {
        value.as_ref().map_or(Value::Null, |value| self.0.show(value))
    }
    fn schema(&self) -> Value {
        self.0.schema()
    }
    fn placeholder(&self) -> String {
        self.0.placeholder()
    }
}

/// A list, or its items in one string with commas between them. Repeats are dropped.
pub(super) struct List<C>(pub C);

impl<T: PartialEq, C: Codec<T>> Codec<Vec<T>> for List<C> {
    fn read(&self, value: &Value) -> Result<Vec<T>, String> {
        let entries = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        let items: Vec<Value> = entries
            .iter()
            .flat_map(|entry| match entry.as_str() {
                Some(text) => text.split(',').map(str::trim).filter(|s| !s.is_empty()).map(Value::from).collect(),
                None => vec![entry.clone()],
            })
            .collect();
        if items.len() > MAX_ITEMS {
            return Err(format!("expected at most {MAX_ITEMS} entries"));
        }
        let mut list = Vec::new();
        for item in &items {
            let name_item = |error| if items.len() > 1 { format!("at {}, {error}", quote(item)) } else { error };
            let item = self.0.read(item).map_err(name_item)?;
            if !list.contains(&item) {
                list.push(item);
            }
        }
        Ok(list)
    }
    fn show(&self, value: &Vec<T>) -> Value {
        value.iter().map(|item| self.0.show(item)).collect()
    }
    fn schema(&self) -> Value {
        json!({"type": "array", "items": self.0.schema(), "maxItems": MAX_ITEMS})
    }
    fn placeholder(&self) -> String {
        format!("{},...", self.0.placeholder())
    }
}

const MAX_ITEMS: usize = 1024;

/// Paths, which are never split: one may hold a comma.
pub(super) struct FilePaths;

impl Codec<Vec<PathBuf>> for FilePaths {
    fn read(&self, value: &Value) -> Result<Vec<PathBuf>, String> {
        value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice).iter().map(|v| FilePath.read(v)).collect()
    }
    fn show(&self, value: &Vec<PathBuf>) -> Value {
        List(FilePath).show(value)
    }
    fn schema(&self) -> Value {
        List(FilePath).schema()
    }
    fn placeholder(&self) -> String {
        "PATH".into()
    }
}

/// A user's value for a message: escaped, and cut short if long.
pub(super) fn quote(value: &Value) -> String {
    let text = value.to_string();
    match text.char_indices().nth(200) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text,
    }
}
