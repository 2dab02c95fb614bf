//! The tools' names, descriptions and schemas, and the check of a call's arguments.

use std::sync::{LazyLock, OnceLock};

use serde::Deserialize;
use serde_json::{Map, Value, json};
use sidework_output::prefix;
use sidework_proto::{Result, fail};

#[derive(Deserialize)]
pub struct Entry {
    pub name: String,
    pub description: String,
    #[serde(default)]
    pub needs: String,
    #[serde(default)]
    required: Vec<String>,
    parameters: Map<String, Value>,
    #[serde(skip)]
    validator: OnceLock<jsonschema::Validator>,
}

pub static CATALOG: LazyLock<Vec<Entry>> = LazyLock::new(|| {
    #[derive(Deserialize)]
    struct File {
        tool: Vec<Entry>,
    }
    toml::from_str::<File>(include_str!("catalog.toml")).expect("the catalog is valid").tool
});

impl Entry {
    pub fn schema(&self) -> Value {
        json!({ "type": "object", "properties": self.parameters, "required": self.required, "additionalProperties": false })
    }

    /// Some models send `null` for a parameter that they mean to leave out.
    pub fn check(&self, arguments: &mut Value) -> Result<()> {
        if let Some(fields) = arguments.as_object_mut() {
            fields.retain(|name, value| !value.is_null() || name == "args");
        }
        let validator = self
            .validator
            .get_or_init(|| jsonschema::validator_for(&self.schema()).expect("the catalog's schemas are valid"));
        let describe = |error: jsonschema::ValidationError| {
            let place = error.instance_path().to_string();
            let place = if place.is_empty() { place } else { format!("{}: ", &place[1..]) };
            format!("{place}{}", prefix(&error.masked_with("the value").to_string(), 300))
        };
        let faults: Vec<String> = validator.iter_errors(arguments).take(5).map(describe).collect();
        if !faults.is_empty() {
            let known: Vec<&str> = self.parameters.keys().map(String::as_str).collect();
            fail!(InvalidArgument, "{}. The parameters of {} are: {}", faults.join("; "), self.name, known.join(", "));
        }
        Ok(())
    }
}
