//! Refuses the JSON that protobuf's own parsers refuse, and that `prost_reflect` would read as something else: a field
//! that is given twice, and a float just outside the range of a 64-bit integer. It also finds the nearest name for an
//! unknown one, which needs to know the message that it stands in.

use std::collections::HashSet;
use std::fmt;

use prost_reflect::{Kind, MessageDescriptor};
use serde::de::{DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};

use super::spelling::suggestion;
use crate::error::Quoted;

/// Checks the text of a `message`.
pub(super) fn check(text: &str, message: MessageDescriptor) -> serde_json::Result<()> {
    ValueOf(Some(Kind::Message(message))).deserialize(&mut serde_json::Deserializer::from_str(text))
}

/// Checks a value of a field's kind, or a list of them. `None` stands for any kind.
#[derive(Clone)]
struct ValueOf(Option<Kind>);

impl<'de> DeserializeSeed<'de> for ValueOf {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for ValueOf {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON value")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        let message = self.0.as_ref().and_then(Kind::as_message);
        let mut seen = HashSet::new();
        while let Some(key) = entries.next_key::<String>()? {
            let field =
                message.and_then(|it| it.get_field_by_json_name(&key).or_else(|| it.get_field_by_name(&key)));
            if let (Some(message), None) = (message, &field) {
                let suggestion = suggestion(&key, message.fields().map(|field| field.json_name().to_owned()));
                return Err(A::Error::custom(format_args!("unrecognized field name '{key}'{suggestion}")));
            }
            if !seen.insert(field.as_ref().map_or(&*key, |field| field.name()).to_owned()) {
                return Err(A::Error::custom(format_args!("the field {} is given twice", Quoted(&key))));
            }
            entries.next_value_seed(Self(field.map(|field| field.kind())))?;
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while items.next_element_seed(self.clone())?.is_some() {}
        Ok(())
    }

    fn visit_f64<E: Error>(self, value: f64) -> Result<(), E> {
        let bits = match self.0 {
            Some(Kind::Int64 | Kind::Sint64 | Kind::Sfixed64) => 63,
            Some(Kind::Uint64 | Kind::Fixed64) => 64,
            _ => return Ok(()),
        };
        if value.abs() >= 2f64.powi(bits) {
            return Err(E::custom(format_args!("{value} is out of the range of a 64-bit integer")));
        }
        Ok(())
    }

    fn visit_i64<E: Error>(self, _: i64) -> Result<(), E> {
        Ok(())
    }

    fn visit_u64<E: Error>(self, _: u64) -> Result<(), E> {
        Ok(())
    }

    fn visit_bool<E: Error>(self, _: bool) -> Result<(), E> {
        Ok(())
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<(), E> {
        let Some(Kind::Enum(values)) = self.0 else { return Ok(()) };
        if values.get_value_by_name(text).is_some() {
            return Ok(());
        }
        let suggestion = suggestion(text, values.values().map(|value| value.name().to_owned()));
        Err(E::custom(format_args!("unrecognized enum value '{text}'{suggestion}")))
    }

    fn visit_unit<E: Error>(self) -> Result<(), E> {
        Ok(())
    }
}
