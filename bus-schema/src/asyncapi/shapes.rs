//! JSON Schemas of the types that `message!` does not make, and the tidying that every schema gets.

use std::borrow::Cow;
use std::collections::BTreeMap;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde_json::{Value, json};

use crate::limits::{MAX_ID_BYTES, MAX_NAME_BYTES};
use crate::v1::*;
use crate::{Milli, PortSet, ResourceSpec, Resources, Seconds};

/// Of a type that travels as text.
pub fn text(name: &str) -> Schema {
    let word = format!("[A-Za-z0-9_-]{{1,{MAX_NAME_BYTES}}}");
    let mut schema = match name {
        "UserName" | "FrameworkName" | "AgentName" => {
            json_schema!({"pattern": format!("^{word}$")})
        }
        "RoleName" => json_schema!({"pattern": format!("^{word}(/{word})*$")}),
        "TaskId" | "WantId" => json_schema!({"minLength": 1, "maxLength": MAX_ID_BYTES}),
        "JobId" => json_schema!({"pattern": "^[0-9]+$"}),
        "Constraint" => json_schema!({"examples": ["rack==7|8", "gpu.model!=t4"]}),
        "Indexes" => json_schema!({"examples": ["3,7-9"]}),
        "Array" => json_schema!({"examples": ["1-100%10"]}),
        _ => Schema::default(),
    };
    schema.insert("type".into(), "string".into());
    schema
}

/// Of a set of words that later releases may add to.
pub fn open_set(mut known: Schema) -> Schema {
    let description = known.remove("description");
    let later = json!({"description": "A word from a later release."});
    let mut schema = json_schema!({"type": "string", "anyOf": [known, later]});
    description.map(|text| schema.insert("description".into(), text));
    schema
}

/// Gives a type the schema of a struct that is spelt as its JSON is.
macro_rules! like_twin {
    ($name:ty, $twin:item) => {
        json_shape!($name, generator => {
            #[derive(JsonSchema)]
            #[allow(dead_code, reason = "only its schema is used")]
            $twin
            Twin::json_schema(generator)
        });
    };
}

json_shape!(Secret, _ => json_schema!({"type": "string", "writeOnly": true}));
json_shape!(Milli, _ => json_schema!({"description": "To a thousandth.", "type": "number", "minimum": 0}));
json_shape!(Seconds, _ => json_schema!({"description": "To a thousandth.", "type": "number", "minimum": 0}));
json_shape!(Stream, _ => json_schema!({"type": "string", "enum": ["stdout", "stderr"]}));
json_shape!(Signal, _ => json_schema!({"type": ["string", "integer"], "examples": ["USR1", 10]}));
json_shape!(PortSet, generator => json_schema!({
    "description": "Ranges of ports, each as its first and its last.",
    "type": "array",
    "items": generator.subschema_for::<[u16; 2]>(),
}));
like_twin!(
    Resources,
    /// What a task needs, an offer holds or an agent has. An omitted amount is 0, and `ports` is a count.
    struct Twin {
        #[serde(default)]
        cpus: Milli,
        #[serde(default)]
        mem_mib: u64,
        #[serde(default)]
        gpus: Milli,
        #[serde(default)]
        disk_mib: u64,
        #[serde(default)]
        ports: u64,
        #[serde(default)]
        custom: BTreeMap<String, Milli>,
    }
);
like_twin!(
    ResourceSpec,
    /// Amounts of only the kinds that are named: one that is left out is not 0.
    struct Twin {
        cpus: Option<Milli>,
        mem_mib: Option<u64>,
        gpus: Option<Milli>,
        disk_mib: Option<u64>,
        ports: Option<u64>,
        #[serde(default)]
        custom: BTreeMap<String, Milli>,
    }
);
like_twin!(
    Problem,
    /// A refusal or a warning: a word for programs, and for people what happened and what to do.
    struct Twin {
        code: Code,
        message: String,
    }
);
like_twin!(
    Event,
    /// It has one member, which may be of a kind from a later release.
    struct Twin {
        offers: Option<Vec<Offer>>,
        rescind: Option<Rescind>,
        updates: Option<Vec<Update>>,
        heartbeat: Option<Empty>,
    }
);

impl<T: JsonSchema> JsonSchema for Page<T> {
    fn schema_name() -> Cow<'static, str> {
        format!("{}Page", T::schema_name()).into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let next =
            json!({"description": "Set while there may be more.", "type": ["string", "null"]});
        json_schema!({
            "type": "object",
            "properties": {"items": generator.subschema_for::<Vec<T>>(), "next": next},
            "required": ["items"],
        })
    }
}

/// Turns what is Rust's own into what is on the wire.
pub fn tidy(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(tidy),
        Value::Object(members) => {
            // Every `Vec<u8>` of the protocol is written in base64.
            if members.get("items").is_some_and(|items| items["format"] == "uint8") {
                members.remove("items");
                members.insert("type".into(), "string".into());
                members.insert("contentEncoding".into(), "base64".into());
            }
            if let Some(Value::String(text)) = members.get_mut("description") {
                *text = without_links(text);
            }
            members.values_mut().for_each(tidy);
        }
        _ => {}
    }
}

fn without_links(text: &str) -> String {
    let mut text = text.replace('\n', " ");
    for path in ["super::", "crate::limits::", "crate::"] {
        text = text.replace(path, "");
    }
    let defaults =
        [("FAILOVER", DEFAULT_FAILOVER), ("REFUSE", DEFAULT_REFUSE), ("GRACE", DEFAULT_GRACE)];
    for (name, seconds) in defaults {
        text =
            text.replace(&format!("[`DEFAULT_{name}`]"), &(seconds.as_millis() / 1000).to_string());
    }
    text.replace("[`", "`").replace("`]", "`")
}
