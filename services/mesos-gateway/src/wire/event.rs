//! What a scheduler is told.

use bus_schema::v1::Offer;
use bus_schema::{Kind, Milli};
use serde_json::{Value, json};

use crate::names::ANY_ROLE;

pub const HEARTBEAT_SECS: u64 = 5;

pub fn id(value: &str) -> Value {
    json!({"value": value})
}

/// RecordIO. Some clients split it into lines and count characters as bytes, so it is ASCII.
pub fn record(event: &Value) -> String {
    let mut text = event.to_string();
    if !text.is_ascii() {
        let mut escaped = String::new();
        for unit in text.encode_utf16() {
            match u8::try_from(unit) {
                Ok(byte) if byte.is_ascii() => escaped.push(byte.into()),
                _ => escaped += &format!("\\u{unit:04x}"),
            }
        }
        text = escaped;
    }
    format!("{}\n{text}", text.len())
}

fn event(kind: &str, body: Value) -> Value {
    Value::from_iter([("type".to_owned(), kind.into()), (kind.to_lowercase(), body)])
}

pub fn subscribed(framework: &str) -> Value {
    let body = json!({
        "framework_id": id(framework),
        "heartbeat_interval_seconds": HEARTBEAT_SECS,
    });
    event("SUBSCRIBED", body)
}

pub fn heartbeat() -> Value {
    json!({"type": "HEARTBEAT"})
}

pub fn error(message: &str) -> Value {
    event("ERROR", json!({"message": message}))
}

pub fn rescind(offer: &str) -> Value {
    event("RESCIND", json!({"offer_id": id(offer)}))
}

pub fn agent_failure(agent: &str) -> Value {
    event("FAILURE", json!({"agent_id": id(agent)}))
}

pub fn update(status: Value) -> Value {
    event("UPDATE", Value::from_iter([("status", status)]))
}

pub fn offers(offers: Vec<Value>) -> Value {
    event("OFFERS", Value::from_iter([("offers", offers)]))
}

fn scalar(name: &str, value: f64) -> Value {
    json!({"name": name, "type": "SCALAR", "scalar": {"value": value}})
}

/// Mesos takes for a scalar whatever reads as a number.
fn attribute(name: &str, text: &str) -> Value {
    match text.parse::<f64>() {
        Ok(number) if number.is_finite() => scalar(name, number),
        _ => json!({"name": name, "type": "TEXT", "text": {"value": text}}),
    }
}

pub fn offer(offer: &Offer, framework: &str, role: &str) -> Value {
    let units = |thousandths: u64| thousandths as f64 / 1000.0;
    let whole_gpus = offer.gpu_devices.iter().filter(|gpu| gpu.free == Milli::ONE).count();
    let range = |&(begin, end): &(u16, u16)| json!({"begin": begin, "end": end});
    let ranges: Vec<_> = offer.port_ranges.ranges().iter().map(range).collect();
    let resources = offer.resources.iter().filter_map(|(kind, amount)| {
        let mut resource = match kind {
            Kind::Cpus => scalar("cpus", units(amount)),
            Kind::Mem => scalar("mem", amount as f64),
            Kind::Disk => scalar("disk", amount as f64),
            Kind::Gpus if whole_gpus > 0 => scalar("gpus", whole_gpus as f64),
            Kind::Ports => json!({"name": "ports", "type": "RANGES", "ranges": {"range": ranges}}),
            Kind::Custom(name) => scalar(name, units(amount)),
            _ => return None,
        };
        resource["role"] = ANY_ROLE.into();
        resource["allocation_info"] = json!({"role": role});
        Some(resource)
    });
    let model = offer.gpu_devices.first().map(|gpu| &gpu.model);
    let model = model.filter(|&model| offer.gpu_devices.iter().all(|gpu| gpu.model == *model));
    let attributes = (offer.attributes.iter().map(|(name, text)| attribute(name, text)))
        .chain(model.map(|model| attribute("gpu.model", model)));
    json!({
        "id": id(&offer.id),
        "framework_id": id(framework),
        "agent_id": id(offer.agent.as_str()),
        "hostname": offer.hostname,
        "allocation_info": {"role": role},
        "resources": resources.collect::<Vec<_>>(),
        "attributes": attributes.collect::<Vec<_>>(),
    })
}
