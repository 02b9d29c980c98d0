//! The proxy's place in a task's trace, and the spans of the offers that tasks were launched on.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use bus_schema::AgentName;
use bus_schema::internal::{Launch, Outcome, Post, ToShard};
use bus_schema::v1::{Event, Problem, Reply, Verb};
use tender_runtime::Request;
use tender_runtime::trace::{Context, Span};
use tracing::debug;

use crate::{Answer, Effect};

const MAX_OFFERS: usize = 16_384;
/// Longer than any offer stands.
const OFFERS_KEPT: Duration = Duration::from_secs(120);

/// The span of an accept that has a `traceparent` header. Other calls have none.
pub fn start_call(verb: &Verb, request: &Request) -> Span {
    let parent = request.traceparent().filter(|_| *verb == Verb::Accept).and_then(Context::parse);
    parent.map_or_else(Span::default, |parent| Span::start("proxy.accept", Some(parent)))
}

pub fn end_call(span: Span, answer: &Result<Reply<Answer>, Problem>) {
    let refusal = match answer {
        Ok(Reply { body: Answer::Accepted(reply), .. }) => {
            reply.rejected.first().map(|it| &it.code)
        }
        Ok(_) => None,
        Err(problem) => Some(&problem.code),
    };
    if let Some(code) = refusal {
        debug!(%code, trace_id = span.trace_id(), "refused a call, or some of its tasks");
    }
    span.failed_if(refusal).end();
}

/// It is used only while tracing is on.
#[derive(Default)]
pub struct LaunchSpans {
    /// When each open offer was shown, and whose it is.
    offers: BTreeMap<String, (SystemTime, AgentName)>,
    pruned: Option<SystemTime>,
}

impl LaunchSpans {
    pub fn observe(&mut self, effect: &mut Effect, since: SystemTime) {
        match effect {
            Effect::Event(envelope) => {
                let Event::Offers(offers) = &envelope.event else { return };
                self.prune(since);
                for offer in offers.iter().take(MAX_OFFERS - self.offers.len()) {
                    self.offers.insert(offer.id.clone(), (since, offer.agent.clone()));
                }
            }
            Effect::Post(Post::Shard(_, ToShard::Framework(note))) => {
                for (offer, outcome) in &mut note.outcomes {
                    let shown = self.offers.remove(&offer.to_string());
                    if let Outcome::Launched { launches, .. } = outcome {
                        trace_launches(launches, shown, since);
                    }
                }
            }
            _ => {}
        }
    }

    /// The offers of a lost shard or session have no outcome.
    fn prune(&mut self, now: SystemTime) {
        let is_recent = |at| now.duration_since(at).is_ok_and(|age| age < OFFERS_KEPT);
        if !self.pruned.is_some_and(is_recent) {
            self.pruned = Some(now);
            self.offers.retain(|_, (shown, _)| is_recent(*shown));
        }
    }
}

/// One offer may serve several traces, so its span is in a trace of its own, to which each links.
fn trace_launches(
    launches: &mut [Launch],
    shown: Option<(SystemTime, AgentName)>,
    since: SystemTime,
) {
    let mut offer: Option<Span> = None;
    let tasks = launches.len() as u32;
    for launch in launches {
        let (allocation, mut span) =
            (&launch.allocation, Span::start("proxy.launch", Context::of(launch)));
        if span.is_recorded() {
            let described = |span: Span| {
                span.text("tender.offer.id", allocation.launch.offer)
                    .text("tender.role", &allocation.role)
            };
            let offer = offer.get_or_insert_with(|| {
                described(Span::start_for_link("offer"))
                    .since(shown.as_ref().map_or(since, |(at, _)| *at))
                    .text("tender.framework", &allocation.framework)
                    .text_if("tender.agent", shown.as_ref().map(|(_, agent)| agent))
                    .text_if("tender.want", allocation.want.as_ref())
                    .number("tender.offer.tasks", Some(tasks))
            });
            span = described(span.since(since).about(allocation))
                .text("tender.user", &allocation.owner)
                .link(offer.context());
        }
        let (framework, task) = (&allocation.framework, &allocation.task);
        debug!(%framework, %task, trace_id = span.trace_id(), "accepted a task");
        launch.traceparent = span.traceparent();
        span.end();
    }
    offer.into_iter().for_each(Span::end);
}
