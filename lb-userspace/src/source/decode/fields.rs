//! Field types that decode straight into what the plan keeps, and accept what `kubectl apply` would.

use std::{fmt, marker::PhantomData, net::IpAddr, sync::Arc};

use serde::{
    Deserialize, Deserializer,
    de::{self, IgnoredAny, MapAccess, Visitor},
};

use crate::{
    model::{intern, parse_ip},
    plan::{self, ANNOTATION_PREFIX},
};

pub const PROXY_NAME_LABEL: &str = "service.kubernetes.io/service-proxy-name";
pub(super) const SERVICE_NAME_LABEL: &str = "kubernetes.io/service-name";
pub(in crate::source) const HEADLESS_LABEL: &str = "service.kubernetes.io/headless";
pub(super) const TRIGGER_TIME: &str = "endpoints.kubernetes.io/last-change-trigger-time";

/// A value that is read from the text of a scalar, so that YAML's `rack: 12` and `port: "80"` both work.
pub(super) trait FromText: Sized {
    const EXPECTED: &str;
    fn from_text(text: &str) -> Option<Self>;
}

pub(super) struct Scalar<T>(pub T);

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
pub(super) fn whole_number<T: std::str::FromStr>(text: &str) -> Option<T> {
    let text = text.strip_suffix(".0").unwrap_or(text);
    text.parse().ok().filter(|_| text == "0" || !text.starts_with('0'))
}

/// A port. 0 stands for none.
impl FromText for u16 {
    const EXPECTED: &str = "a port number from 1 to 65535";
    fn from_text(text: &str) -> Option<Self> {
        whole_number(text)
    }
}

impl FromText for plan::Protocol {
    const EXPECTED: &str = "TCP, UDP or SCTP";
    fn from_text(text: &str) -> Option<Self> {
        if text.is_empty() { Some(Self::Tcp) } else { Self::named(text) }
    }
}

/// An address, or the text that is none, for the caller to report.
pub(super) struct Address(pub Result<IpAddr, Box<str>>);

impl FromText for Address {
    const EXPECTED: &str = "an IP address";
    fn from_text(text: &str) -> Option<Self> {
        Some(Self(parse_ip(text).ok_or_else(|| text.into())))
    }
}

pub(super) type Field<T> = Option<Scalar<T>>;

pub(super) fn value<T>(field: Field<T>) -> Option<T> {
    field.map(|scalar| scalar.0)
}

pub(super) fn name_or_empty(field: Field<Arc<str>>) -> Arc<str> {
    value(field).unwrap_or_else(|| intern(""))
}

/// The API server writes an empty list as `null`.
pub(super) type List<T> = Option<Vec<T>>;

pub(super) fn items<T>(list: List<T>) -> impl Iterator<Item = T> {
    list.unwrap_or_default().into_iter()
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", expecting = "a mapping")]
pub(super) struct Metadata {
    pub name: Field<String>,
    pub uid: Field<String>,
    pub creation_timestamp: Field<String>,
    pub labels: Marks,
    pub annotations: Marks,
}

/// The few labels or annotations that bear on the plan. The others, however long, are never copied.
#[derive(Default)]
pub(super) struct Marks(Vec<(String, String)>);

impl Marks {
    pub fn get(&self, key: &str) -> Option<&str> {
        self.iter().find(|(name, _)| *name == key).map(|(_, value)| value)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(key, value)| (key.as_str(), value.as_str()))
    }
}

struct WantedKey(Option<String>);

impl FromText for WantedKey {
    const EXPECTED: &str = "text";
    fn from_text(key: &str) -> Option<Self> {
        let wanted = key.starts_with(ANNOTATION_PREFIX)
            || [PROXY_NAME_LABEL, SERVICE_NAME_LABEL, HEADLESS_LABEL, TRIGGER_TIME].contains(&key);
        Some(Self(wanted.then(|| key.to_owned())))
    }
}

impl<'de> Deserialize<'de> for Marks {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::default())
    }
}

impl<'de> Visitor<'de> for Marks {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a mapping of keys to text")
    }

    fn visit_unit<E>(self) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(Scalar(WantedKey(key))) = map.next_key()? {
            match key {
                Some(key) => self.0.push((key, map.next_value::<Scalar<String>>()?.0)),
                None => drop(map.next_value::<IgnoredAny>()?),
            }
        }
        Ok(self)
    }
}
