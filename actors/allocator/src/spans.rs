//! The allocator's place in a task's trace.

use std::time::SystemTime;

use bus_schema::internal::{Post, ToAgent};
use tender_runtime::trace::{Context, Span};

/// Adds a span, from `since` until now, for each launch that the post passes on.
pub fn trace_launches(post: &mut Post, since: SystemTime) {
    let Post::Agent(agent, ToAgent::Launch { from, launches }) = post else { return };
    for launch in launches {
        let gpus = &launch.allocation.gpus;
        let span = Span::start("allocator.assign", Context::of(launch))
            .since(since)
            .about(&launch.allocation)
            .number("tender.shard", Some(from.shard.0))
            .text("tender.agent", &*agent)
            .text_if("tender.gpus", (!gpus.is_empty()).then(|| gpus.join(",")));
        launch.traceparent = span.traceparent();
        span.end();
    }
}
