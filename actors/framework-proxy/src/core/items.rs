//! Reads the tasks and wants of a call one by one, so that a bad one refuses only itself.

use bus_schema::codec::read_body;
use bus_schema::quote;
use bus_schema::v1::{Code, Problem};
use serde::de::DeserializeOwned;

/// One that is refused leaves its id and the cause.
pub type Item<T> = Result<T, (String, Problem)>;

/// Reads one task or want. An unknown field refuses it: `{"gpu": 1}` must not launch without one.
pub fn read_item<T: DeserializeOwned>(item: &serde_json::value::RawValue) -> Item<T> {
    #[derive(serde::Deserialize)]
    struct Named {
        id: String,
    }
    let problem = match read_body::<T>(item.get().as_bytes()) {
        Ok(body) => match body.unknown_fields.first() {
            None => return Ok(body.value),
            Some(path) => {
                let hint = if path.starts_with("resources.") {
                    ": resources are cpus, mem_mib, gpus, disk_mib, ports and custom"
                } else {
                    ""
                };
                Problem::new(
                    Code::UnknownField,
                    format!("the field {} is unknown{hint}", quote(path)),
                )
            }
        },
        Err(error) => Problem::new(Code::BadRequest, error.to_string()),
    };
    let id =
        serde_json::from_str(item.get()).map(|named: Named| named.id.chars().take(256).collect());
    Err((id.unwrap_or_default(), problem))
}
