//! A request as the policies see it, and what follows from the request alone.

use bus_schema::internal::{Forecast, Orders, Shape};
use bus_schema::{Milli, Resources, UserName};

use crate::core::state::State;
use crate::core::state::keys::{FrameworkKey, Nearest, RequestKey};
use crate::core::state::request::Request;

/// A request, or one that is only being asked about.
#[derive(Clone, Copy)]
pub struct RequestView<'a> {
    pub request: Option<RequestKey>,
    pub framework: Option<FrameworkKey>,
    pub shape: &'a Shape,
    pub account: Nearest,
    pub orders: Orders,
    pub forecast: Option<Forecast>,
    pub idle: bool,
    /// It may have only the agents of these places, if any are named.
    pub places: &'a [String],
    /// As in [`Request`].
    pub least_task: &'a Resources,
}

impl RequestView<'_> {
    /// Its user, while it takes only GPUs that no other user is on. Sharers can break each other's work.
    pub fn keeps_apart(&self) -> Option<&UserName> {
        self.shape.sharer().filter(|_| !self.orders.spilled)
    }
}

/// A want is trusted until its framework wastes offers; classic offers are a guess until one is used.
pub fn is_idle(state: &State, request: &Request) -> bool {
    let window = &state.frameworks[request.framework].window;
    if request.is_classic() { !window.is_busy() } else { window.is_shrunken() }
}

pub fn of(state: &State, key: RequestKey) -> RequestView<'_> {
    let request = &state.requests[key];
    RequestView {
        request: Some(key),
        framework: Some(request.framework),
        shape: &request.shape,
        account: state.accounts[request.tenant].account,
        orders: request.orders,
        forecast: request.forecast,
        idle: is_idle(state, request),
        least_task: &request.least_task.0,
        places: if request.shape.within().is_some() { &request.places } else { &[] },
    }
}

/// The slots that one serving gives: a gang's part comes all together or not at all.
pub fn slots_at_once(state: &State, key: RequestKey) -> u32 {
    let request = &state.requests[key];
    if request.shape.gang.is_some() { request.left } else { 1 }
}

pub fn least_offer(state: &State, key: RequestKey) -> Resources {
    let request = &state.requests[key];
    if request.is_classic() {
        Resources::new(Milli(1), 1)
    } else {
        request.least_task.0.times(slots_at_once(state, key).into())
    }
}
