//! A real OTLP receiver, and the spans that it prints.

use std::collections::BTreeMap;
use std::net::{TcpListener, TcpStream};
use std::process::Command;

use crate::support::*;

#[derive(Debug, Clone, Default)]
pub struct Span {
    pub name: String,
    pub trace: String,
    pub id: String,
    pub parent: String,
    pub start: u64,
    pub end: u64,
    pub error: String,
    /// With its resource's.
    pub attributes: BTreeMap<String, String>,
    pub links: Vec<String>,
}

pub struct Receiver {
    process: Process,
    pub url: String,
}

impl Receiver {
    pub fn start() -> Option<Self> {
        let program = repository().join("target/test-tools/traces/rotel/rotel-agent");
        if !program.exists() {
            cannot_run("it needs an OTLP receiver: run tests/tools/traces");
            return None;
        }
        // It cannot say which port it got, so it is tried again if another test takes this one first.
        Some(wait_for("the receiver to start", || {
            let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
            let mut command = Command::new(&program);
            command.args(["start", "--exporter", "blackhole", "--debug-log", "traces"]);
            command.args([
                "--debug-log-verbosity",
                "detailed",
                "--otlp-grpc-endpoint",
                "127.0.0.1:0",
            ]);
            let mut process =
                Process::spawn(command.arg(format!("--otlp-http-endpoint={address}")));
            wait_until("it to listen", || {
                !process.is_running() || TcpStream::connect(address).is_ok()
            });
            process.is_running().then(|| Self { process, url: format!("http://{address}") })
        }))
    }

    pub fn text(&self) -> String {
        self.process.stdout() + &self.process.stderr()
    }

    /// All spans so far, once `count` of them have this name.
    #[track_caller]
    pub fn with(&self, count: usize, name: &str) -> Vec<Span> {
        wait_for(&format!("{count} spans named {name}"), || {
            let text = self.text();
            let spans = parse(&text);
            let is_enough = spans.iter().filter(|span| span.name == name).count() >= count;
            // The last may have been printed only in part.
            (is_enough && text.ends_with('\n') && self.text() == text).then_some(spans)
        })
    }
}

fn parse(text: &str) -> Vec<Span> {
    let (mut spans, mut resource, mut in_resource) = (Vec::<Span>::new(), BTreeMap::new(), false);
    for line in text.lines() {
        if line.starts_with("ResourceSpans #") {
            (resource, in_resource) = (BTreeMap::new(), true);
        } else if line.starts_with("Span #") {
            in_resource = false;
            spans.push(Span { attributes: resource.clone(), ..Span::default() });
        }
        let Some((key, value)) = line.split_once(':') else { continue };
        let (key, value) = (key.trim(), value.trim().to_owned());
        let typed = value.split_once('(').and_then(|(_, rest)| rest.strip_suffix(')'));
        let attribute =
            key.strip_prefix("-> ").zip(typed).map(|(k, v)| (k.to_owned(), v.to_owned()));
        let Some(span) = spans.last_mut().filter(|_| !in_resource) else {
            resource.extend(attribute);
            continue;
        };
        match key {
            "Name" => span.name = value,
            "Trace ID" => span.trace = value,
            "ID" => span.id = value,
            "Parent ID" => span.parent = value,
            "Start time" => span.start = value.parse().unwrap_or_default(),
            "End time" => span.end = value.parse().unwrap_or_default(),
            "Status message" => span.error = value,
            "-> ID" => span.links.push(value),
            _ => span.attributes.extend(attribute),
        }
    }
    spans
}
