//! The few fields of the API server's answers that listing and watching turn on.

use std::{borrow::Cow, fmt};

use serde::{
    Deserialize, Deserializer,
    de::{Error, IgnoredAny, MapAccess, Visitor},
};
use serde_json::value::RawValue;

use crate::model::{Key, intern};

/// One line of a watch.
#[derive(Deserialize)]
pub(super) struct WatchEvent<'a> {
    #[serde(rename = "type")]
    pub kind: &'a str,
    #[serde(borrow)]
    pub object: &'a RawValue,
}

/// Of an object or of a list.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Metadata<'a> {
    #[serde(borrow)]
    namespace: Cow<'a, str>,
    #[serde(borrow)]
    name: Cow<'a, str>,
    #[serde(borrow)]
    pub resource_version: Cow<'a, str>,
    #[serde(rename = "continue")]
    pub next_page: String,
}

impl<'a> Metadata<'a> {
    /// Reads an object only as far as its `metadata`, which comes near the start.
    pub fn of_object(json: &'a [u8]) -> serde_json::Result<Self> {
        let mut found = None;
        let outcome = serde_json::Deserializer::from_slice(json).deserialize_map(Finder(&mut found));
        // Stopping early leaves an error about the rest, which matters only if nothing was found.
        found.ok_or_else(|| outcome.err().unwrap_or_else(|| Error::missing_field("metadata")))
    }

    /// Fails unless the list is whole.
    pub fn of_list(json: &'a [u8]) -> serde_json::Result<Self> {
        #[derive(Deserialize)]
        struct List<'a> {
            #[serde(borrow)]
            metadata: Metadata<'a>,
        }
        serde_json::from_slice::<List>(json).map(|list| list.metadata)
    }

    pub fn key(&self) -> Key {
        Key { namespace: intern(&self.namespace), name: intern(&self.name) }
    }
}

struct Finder<'f, 'a>(&'f mut Option<Metadata<'a>>);

impl<'a> Visitor<'a> for Finder<'_, 'a> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut fields: A) -> Result<(), A::Error> {
        while let Some(name) = fields.next_key::<String>()? {
            if name == "metadata" {
                *self.0 = Some(fields.next_value()?);
                break;
            }
            fields.next_value::<IgnoredAny>()?;
        }
        Ok(())
    }
}
