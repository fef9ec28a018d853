//! Field types that decode straight into what the plan keeps, and accept what `kubectl apply` would.

use std::{fmt, net::IpAddr, sync::Arc};

use serde::{
    Deserialize, Deserializer,
    de::{IgnoredAny, MapAccess, Visitor},
};

pub(super) use crate::model::lenient::{FromText, Scalar, whole_number};
use crate::{
    model::{intern, parse_ip},
    plan::ANNOTATION_PREFIX,
};

pub const PROXY_NAME_LABEL: &str = "service.kubernetes.io/service-proxy-name";
pub(super) const SERVICE_NAME_LABEL: &str = "kubernetes.io/service-name";
pub(in crate::source) const HEADLESS_LABEL: &str = "service.kubernetes.io/headless";
pub(super) const TRIGGER_TIME: &str = "endpoints.kubernetes.io/last-change-trigger-time";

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
