//! Makes the requests that come from inside jobs, each as its job's owner. See [`bus_schema::internal::in_job`].

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use async_nats::HeaderMap;
use bus_schema::internal::in_job::{IN_JOB_HEADER, OPERATION_HEADER, is_operation};
use bus_schema::limits::MAX_QUEUED_REQUESTS;
use bus_schema::v1::{Code, Problem};
use bus_schema::{UserName, quote, subject};
use serde_json::value::RawValue;
use tender_runtime::{Bus, Request};

/// Longer than any request waits for news, and than its caller for the answer.
const PATIENCE: Duration = Duration::from_secs(12);

/// Each request that is under way holds a copy of its user's counter.
#[derive(Default)]
pub struct Forwarder(BTreeMap<UserName, Rc<()>>);

impl Forwarder {
    /// The future passes the request on, and then its answer back.
    pub fn forward(
        &mut self,
        bus: &Bus,
        owner: UserName,
        request: &Request,
    ) -> Result<impl Future<Output = ()> + use<>, Problem> {
        let operation = request.header(OPERATION_HEADER).unwrap_or_default().to_owned();
        if !is_operation(&operation) {
            let message = format!("{} is not a request", quote(&operation));
            return Err(Problem::new(Code::UnknownVerb, message));
        }
        self.0.retain(|_, open| Rc::strong_count(open) > 1);
        let open = self.0.entry(owner.clone()).or_default().clone();
        if Rc::strong_count(&open) > MAX_QUEUED_REQUESTS {
            let message = "your jobs' requests come faster than they are answered";
            return Err(Problem::new(Code::TooFast, message));
        }
        let mut headers = HeaderMap::new();
        headers.insert(IN_JOB_HEADER, "1");
        let inbox = bus.client().new_inbox().replacen("_INBOX", &subject::inbox_prefix(&owner), 1);
        let asked = async_nats::Request::new().headers(headers).inbox(inbox);
        let asked = asked.payload(request.payload.clone()).timeout(Some(PATIENCE));
        let (bus, reply) = (bus.clone(), request.reply.clone());
        Ok(async move {
            let silent = |cause: &dyn std::fmt::Display| {
                Problem::new(Code::Unavailable, format!("`{operation}` got no answer: {cause}"))
            };
            match bus.client().send_request(subject::request(&owner, &operation), asked).await {
                Ok(answer) => {
                    let body = serde_json::from_slice::<&RawValue>(&answer.payload);
                    bus.respond(&reply, body.map_err(|error| silent(&error)));
                }
                Err(error) => bus.refuse(&reply, silent(&error)),
            }
            drop(open);
        })
    }
}
