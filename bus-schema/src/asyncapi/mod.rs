//! Generates docs/asyncapi.json from the types in [`crate::v1`]. It is compiled only for tests.

mod operations;
pub mod shapes;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, SchemaGenerator};
use serde_json::{Map, Value, json};

use crate::subject::{ERROR_CODE_HEADER, ERROR_HEADER, SESSION_HEADER};
use crate::v1::{Envelope, Problem, Refusal};

const ABOUT: &str = "\
Tender's public protocol, as a client sees it. Requests are NATS requests, with the inbox prefix \
`_INBOX_<user>`. An empty body is `{}`, and omitted fields take defaults. Ignore fields, events and \
words that you do not know. An unknown field in a task, a want or a job refuses it.";

fn in_crate(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

fn files(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
}

fn reference(path: String) -> Value {
    json!({"$ref": format!("#/{path}")})
}

struct Document {
    schemas: SchemaGenerator,
    channels: Map<String, Value>,
    operations: Map<String, Value>,
    /// The golden examples that no message has taken yet, by file and name.
    examples: BTreeMap<(String, String), Value>,
}

impl Document {
    fn new() -> Self {
        let settings = SchemaSettings::draft07()
            .with(|settings| settings.definitions_path = "/components/schemas".into());
        let mut examples = BTreeMap::new();
        for path in files(&in_crate("tests/schema/golden")) {
            let file = path.file_stem().unwrap().to_string_lossy();
            let named: Map<_, _> = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
            examples.extend(named.into_iter().map(|(name, it)| ((file.to_string(), name), it)));
        }
        let (channels, operations) = Default::default();
        Self { schemas: settings.into_generator(), channels, operations, examples }
    }

    fn message<T: JsonSchema>(&mut self, file: &str, examples: &[&str]) -> Value {
        let mut message = json!({"payload": self.schemas.subschema_for::<T>()});
        let example = |name: &&str| {
            let payload = self.examples.remove(&(file.to_owned(), (*name).to_owned()))?;
            Some(json!({"payload": payload}))
        };
        let examples: Vec<Value> = examples.iter().filter_map(example).collect();
        if !examples.is_empty() {
            message["examples"] = examples.into();
        }
        message
    }

    fn channel(&mut self, id: &str, subject: &str, messages: Value) {
        let (mut address, mut parameters) = (subject.to_owned(), Map::new());
        for name in ["user", "framework", "agent"] {
            if address.contains(&name.to_uppercase()) {
                address = address.replace(&name.to_uppercase(), &format!("{{{name}}}"));
                parameters.insert(name.into(), reference(format!("components/parameters/{name}")));
            }
        }
        let channel = json!({"address": address, "parameters": parameters, "messages": messages});
        self.channels.insert(id.into(), channel);
    }

    fn request<Q: JsonSchema, A: JsonSchema>(
        &mut self,
        family: &str,
        word: &str,
        examples: &str,
        subject: &str,
    ) {
        let (id, reply_id) = (format!("{family}_{word}"), format!("{family}_{word}_reply"));
        let mut request = self.message::<Q>(examples, &[word]);
        if family == "call" {
            request["traits"] = json!([reference("components/messageTraits/session".into())]);
        }
        self.channel(&id, subject, json!({"request": request}));

        let warned = if id == "call_accept" { "reply with a warning" } else { "" };
        let mut reply = self.message::<A>(examples, &[&format!("{word} reply"), warned]);
        let warnings = reference("components/schemas/Warnings".into());
        reply["payload"] = json!({"allOf": [reply["payload"], warnings]});
        let refusal = reference("components/messages/refusal".into());
        let inbox = json!({"address": null, "messages": {"reply": reply, "refusal": refusal}});
        self.channels.insert(reply_id.clone(), inbox);

        let channel = |id: &str| reference(format!("channels/{id}"));
        let operation = json!({
            "action": "send",
            "channel": channel(&id),
            "reply": {"channel": channel(&reply_id)},
            "tags": [{"name": family}],
        });
        self.operations.insert(id, operation);
    }

    fn events(&mut self, subject: &str) {
        let event =
            self.message::<Envelope>("events", &["offers", "rescind", "updates", "heartbeat"]);
        self.channel("events", subject, json!({"event": event}));
        let operation =
            json!({"action": "receive", "channel": reference("channels/events".into())});
        self.operations.insert("events".into(), operation);
    }

    fn finish(mut self) -> Value {
        let header = |text: &str| json!({"type": "string", "description": text});
        let mut refusal = self.message::<Refusal>("calls", &["refusal"]);
        refusal["headers"] = json!({"type": "object", "properties": {
            ERROR_HEADER: header("The message, on one line."),
            ERROR_CODE_HEADER: header("A number, after HTTP's."),
        }});
        let unused: Vec<_> = self.examples.keys().collect();
        assert!(
            unused.is_empty(),
            "no line in asyncapi/operations.rs takes the examples {unused:?}"
        );

        let warnings = json!({
            "description": "What any reply but a refusal may also hold.",
            "type": "object",
            "properties": {"warnings": self.schemas.subschema_for::<Vec<Problem>>()},
        });
        let mut schemas = Value::Object(self.schemas.take_definitions(true));
        schemas["Warnings"] = warnings;
        shapes::tidy(&mut schemas);
        let session =
            header("The call is refused with `stale_session` unless this is the session.");
        json!({
            "asyncapi": "3.0.0",
            "info": {
                "title": "Tender",
                "version": env!("CARGO_PKG_VERSION"),
                "description": ABOUT,
                "license": {"name": env!("CARGO_PKG_LICENSE")},
            },
            "defaultContentType": "application/json",
            "servers": {"local": {"host": "127.0.0.1:4222", "protocol": "nats"}},
            "channels": self.channels,
            "operations": self.operations,
            "components": {
                "schemas": schemas,
                "messages": {"refusal": refusal},
                "messageTraits": {
                    "session": {"headers": {"type": "object", "properties": {SESSION_HEADER: session}}},
                },
                "parameters": {
                    "user": {"description": "The caller's NATS user."},
                    "framework": {"description": "A name that the framework chooses."},
                    "agent": {"description": "The agent that has the task, from its update."},
                },
            },
        })
    }
}

fn generate() -> Value {
    let mut document = Document::new();
    operations::describe(&mut document);
    document.finish()
}

#[test]
fn the_document_is_current() {
    let (path, text) = (in_crate("../docs/asyncapi.json"), format!("{:#}\n", generate()));
    if std::env::var_os("TENDER_REGENERATE").is_some() {
        fs::write(&path, &text).unwrap();
    }
    let is_current = fs::read_to_string(path).is_ok_and(|written| written == text);
    assert!(is_current, "docs/asyncapi.json is stale: run clients/regenerate");
}

#[test]
fn every_operation_and_every_public_message_is_in_the_document() {
    let (document, remedy) = (generate(), "add it to bus-schema/src/asyncapi/operations.rs");
    for (family, words) in operations::FAMILIES {
        for id in words.iter().map(|word| format!("{family}_{word}")) {
            assert!(document["operations"].get(&id).is_some(), "{id} is missing: {remedy}");
        }
    }
    // This is what notices a whole new family of subjects.
    for path in files(&in_crate("src/v1")) {
        let source = fs::read_to_string(path).unwrap();
        for rest in source.split("message! {").skip(1) {
            let name =
                rest.split("pub struct ").nth(1).and_then(|it| it.split(' ').next()).unwrap();
            let schema = document["components"]["schemas"].get(name);
            assert!(schema.is_some(), "no operation uses {name}: {remedy}");
        }
    }
}
