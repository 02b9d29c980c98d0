//! The subjects that NATS lets each login use.

use anyhow::Result;
use bus_schema::internal::{admin_subject, agent_hears, agent_says, without_generation};
use bus_schema::v1::Operation;
use bus_schema::{AgentName, UserName, subject};
use serde_json::{Value, json};

use super::state::Rights;
use super::{Kind, State};
use crate::cluster::doctor::checkup;
use crate::cluster::keeper::wire;

/// An agent answers into the inbox of any user, and no wildcard matches `_INBOX_` and a name. So it
/// may publish to short subjects, less all that mean something to Tender or to NATS. NATS'
/// `allow_responses` would instead let it publish to whatever reply subject an accomplice names.
const SHORT_SUBJECTS: [&str; 3] = ["*.*", "*.*.*", "*.*.*.*"];
const NOT_INBOXES: [&str; 12] = [
    "tender.*",
    "tender.*.*",
    "tender.*.*.*",
    "$JS.>",
    "$JSC.>",
    "$KV.>",
    "$MQTT.>",
    "$NRG.>",
    "$O.>",
    "$SRV.>",
    "$SYS.>",
    "_R_.>",
];

/// `None` sets no bounds.
pub fn of(nats_user: &str, rights: Rights<'_>, state: &State) -> Result<Option<Value>> {
    let inbox = |user: &UserName| format!("{}.>", subject::inbox_prefix(user));
    let person = |user: &UserName| {
        Some(json!({
            "publish": {"allow": subject::sent_by(user)},
            "subscribe": {"allow": [subject::events_of(user), inbox(user)]},
        }))
    };
    let (asks, answers) = (wire::questions(nats_user), format!("{}.>", wire::answers(nats_user)));
    let machine = without_generation(nats_user);
    let mut says = vec![asks.clone(), checkup::reports(machine)];
    let mut hears = vec![answers.clone(), checkup::CALL.into(), wire::nudges(machine)];
    let only = |says: &[String], hears: &[String]| {
        Some(json!({"publish": {"allow": says}, "subscribe": {"allow": hears}}))
    };
    let login = match rights {
        Rights::Login(login) => login,
        Rights::Person(user) => return Ok(person(user)),
        Rights::NatsHost => return Ok(only(&says, &hears)),
        Rights::OnlyAskKeeper => return Ok(only(&[asks], &[answers])),
    };
    Ok(match login.kind {
        // By this a server tells who is no longer an administrator, if the store is lost.
        Kind::Admin | Kind::Server => {
            let users = state.logins.values().filter(|login| login.kind == Kind::User);
            let denied: Vec<_> = users.map(|user| admin_subject(&user.name)).collect();
            (!denied.is_empty()).then(|| json!({"subscribe": {"deny": denied}}))
        }
        Kind::User => person(&login.name),
        Kind::LoginNode | Kind::NatsHost => only(&says, &hears),
        Kind::Agent => {
            let agent: AgentName = login.name.as_str().parse()?;
            says.extend(agent_says(&agent));
            hears.extend(agent_hears(&agent));
            says.extend(SHORT_SUBJECTS.map(String::from));
            // For `tender doctor`.
            if let Ok(user) = login.nats_user().parse() {
                says.push(subject::cluster_request(&user, &Operation::Agents));
                says.push(subject::health_request(&user));
                hears.push(inbox(&user));
            }
            Some(json!({
                "publish": {"allow": says, "deny": NOT_INBOXES},
                "subscribe": {"allow": hears},
            }))
        }
    })
}
