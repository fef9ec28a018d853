//! Reads fields as people write them in YAML, where `rack: 12` is text and `port: "80"` a number.

use std::{collections::BTreeMap, fmt, marker::PhantomData, sync::Arc};

use serde::{
    Deserialize, Deserializer,
    de::{self, Visitor},
};

use super::{Protocol, intern};

/// A value that is read from the text of a scalar, whatever type YAML gave it.
pub(crate) trait FromText: Sized {
    const EXPECTED: &str;
    fn from_text(text: &str) -> Option<Self>;
}

pub(crate) struct Scalar<T>(pub T);

impl<'de, T: FromText> Deserialize<'de> for Scalar<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ScalarVisitor(PhantomData)).map(Self)
    }
}

struct ScalarVisitor<T>(PhantomData<T>);

impl<T: FromText> Visitor<'_> for ScalarVisitor<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(T::EXPECTED)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        T::from_text(text).ok_or_else(|| E::custom(format_args!("{text:?} is not {}", T::EXPECTED)))
    }

    fn visit_unit<E: de::Error>(self) -> Result<T, E> {
        self.visit_str("")
    }

    fn visit_bool<E: de::Error>(self, value: bool) -> Result<T, E> {
        self.visit_str(if value { "true" } else { "false" })
    }

    fn visit_u64<E: de::Error>(self, value: u64) -> Result<T, E> {
        self.visit_str(&value.to_string())
    }

    fn visit_i64<E: de::Error>(self, value: i64) -> Result<T, E> {
        self.visit_str(&value.to_string())
    }

    fn visit_f64<E: de::Error>(self, value: f64) -> Result<T, E> {
        self.visit_str(&format!("{value:?}"))
    }
}

impl FromText for String {
    const EXPECTED: &str = "text";
    fn from_text(text: &str) -> Option<Self> {
        Some(text.to_owned())
    }
}

/// Interned.
impl FromText for Arc<str> {
    const EXPECTED: &str = "text";
    fn from_text(text: &str) -> Option<Self> {
        Some(intern(text))
    }
}

/// kubectl reads YAML 1.1, where all of these are booleans.
impl FromText for bool {
    const EXPECTED: &str = "true or false";
    fn from_text(text: &str) -> Option<Self> {
        let among = |words: [&str; 4]| words.iter().any(|word| word.eq_ignore_ascii_case(text));
        among(["true", "yes", "on", "y"]).then_some(true).or(among(["false", "no", "off", "n"]).then_some(false))
    }
}

/// YAML 1.1 reads a leading zero as octal and people do not, so such a number is refused.
pub(crate) fn whole_number<T: std::str::FromStr>(text: &str) -> Option<T> {
    let text = text.strip_suffix(".0").unwrap_or(text);
    text.parse().ok().filter(|_| text == "0" || !text.starts_with('0'))
}

impl FromText for i64 {
    const EXPECTED: &str = "a whole number";
    fn from_text(text: &str) -> Option<Self> {
        whole_number(text)
    }
}

/// A port. 0 stands for none.
impl FromText for u16 {
    const EXPECTED: &str = "a port number from 1 to 65535";
    fn from_text(text: &str) -> Option<Self> {
        whole_number(text)
    }
}

impl FromText for Protocol {
    const EXPECTED: &str = "TCP, UDP or SCTP";
    fn from_text(text: &str) -> Option<Self> {
        if text.is_empty() { Some(Self::Tcp) } else { Self::named(text) }
    }
}

// The rest are for `#[serde(deserialize_with)]`, on fields of plain types.

/// The API server treats `null` as absent, and YAML writes it for a key with nothing after it.
pub(crate) fn or_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(from: D) -> Result<T, D::Error> {
    Option::deserialize(from).map(Option::unwrap_or_default)
}

pub(crate) fn scalar<'de, D: Deserializer<'de>, T: FromText>(from: D) -> Result<T, D::Error> {
    Scalar::deserialize(from).map(|Scalar(value)| value)
}

pub(crate) fn optional_scalar<'de, D: Deserializer<'de>, T: FromText>(from: D) -> Result<Option<T>, D::Error> {
    Ok(Option::deserialize(from)?.map(|Scalar(value)| value))
}

/// Labels or annotations.
pub(crate) fn texts<'de, D: Deserializer<'de>>(from: D) -> Result<BTreeMap<String, String>, D::Error> {
    let scalars: BTreeMap<String, Scalar<String>> = or_default(from)?;
    Ok(scalars.into_iter().map(|(key, Scalar(text))| (key, text)).collect())
}
