//! The liberties that Mesos' JSON parser allows, on which clients have come to rely.

use bus_schema::Seconds;
use bus_schema::limits::MAX_QUANTITY;
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

/// The error names the field.
pub fn read<T: DeserializeOwned>(value: Value) -> Result<T, String> {
    serde_path_to_error::deserialize(value).map_err(|error| error.to_string())
}

/// A null field is one that was left out.
pub fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(drop_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}

/// `{"value": …}`, in which Mesos wraps ids and amounts.
#[derive(Debug, Deserialize)]
pub struct Wrapped<T> {
    pub value: T,
}

pub type Id = Wrapped<String>;

/// A list, or its only item.
#[derive(Debug)]
pub struct List<T>(pub Vec<T>);

impl<T> Default for List<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl List<Id> {
    pub fn values(self) -> Vec<String> {
        self.0.into_iter().map(|id| id.value).collect()
    }
}

impl<'de, T: DeserializeOwned> Deserialize<'de> for List<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let items = match Value::deserialize(deserializer)? {
            items @ Value::Array(_) => items,
            only => Value::Array(vec![only]),
        };
        read(items).map(Self).map_err(D::Error::custom)
    }
}

/// A boolean, quoted or not.
#[derive(Debug, Default, Clone, Copy)]
pub struct Flag(pub bool);

impl<'de> Deserialize<'de> for Flag {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let value = Value::deserialize(deserializer)?;
        let flag = value.as_bool().or_else(|| value.as_str()?.to_ascii_lowercase().parse().ok());
        flag.map(Self).ok_or_else(|| D::Error::custom("expected true or false"))
    }
}

/// A number, quoted or not.
#[derive(Debug, Default, Clone, Copy)]
pub struct Number(pub f64);

impl Number {
    /// `None` if it is negative.
    pub fn seconds(self) -> Option<Seconds> {
        let millis = self.0.min(MAX_QUANTITY as f64) * 1000.0;
        (self.0 >= 0.0).then(|| Seconds::from_millis(millis.ceil() as u64))
    }
}

impl<'de> Deserialize<'de> for Number {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let value = Value::deserialize(deserializer)?;
        let number = value.as_f64().or_else(|| value.as_str()?.parse().ok());
        number.map(Self).ok_or_else(|| D::Error::custom("expected a number"))
    }
}

#[derive(Debug, Deserialize)]
pub struct Span {
    nanoseconds: Number,
}

impl Span {
    pub fn seconds(&self) -> Option<Seconds> {
        Number(self.nanoseconds.0 / 1e9).seconds()
    }
}

#[derive(Debug, Default, Deserialize)]
pub struct KillPolicy {
    grace_period: Option<Span>,
}

impl KillPolicy {
    pub fn grace(&self) -> Option<Seconds> {
        self.grace_period.as_ref()?.seconds()
    }
}

#[derive(Debug, Deserialize)]
pub struct Credential {
    pub principal: String,
    pub secret: Option<bus_schema::v1::Secret>,
}
