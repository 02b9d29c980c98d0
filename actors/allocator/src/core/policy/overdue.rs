//! Fair share alone could keep a large request waiting for ever, while a lighter user's small ones take
//! each resource as it is freed. Such a request may go before them, but only so often that its user gains
//! no share by it. The shards say who is passed over, and the proxy decides, so that all shards agree.

use bus_schema::internal::PassedOver;
use bus_schema::{Kind, Seconds};

use crate::core::policy::{fair_share, forecasts};
use crate::core::state::State;
use crate::core::state::keys::RequestKey;
use crate::core::state::request::Request;
use crate::core::state::shares::{Class, FULL_SHARE, ROOT};

/// For a user who has had just their part. It is above 1, so that going first never gives all of that.
const MARKUP: f64 = 1.25;
const HIGHEST_PRICE: Seconds = Seconds::new(30 * 86_400);

/// Whether it holds already what is due to it beside others, at any level. A forecast can be gamed, and
/// this cannot.
fn has_its_part(state: &State, key: RequestKey) -> bool {
    let (request, shares) = (&state.requests[key], &state.accounts.shares);
    let kind = dominant(request);
    shares.lineage(request.node).skip(1).any(|node| {
        let part = fair_share::part_of_node(shares, node);
        let held = shares.nodes[node].usage.all.get(kind) as f64;
        part < 1.0 && held >= part * shares.total.get(kind) as f64
    })
}

fn dominant(request: &Request) -> Kind<'static> {
    request.lane.dominant.map_or(Kind::Cpus, |it| Kind::BUILT_IN[usize::from(it)])
}

/// Whether a slot has lately gone to a request of at most half its size. Two larger ones do not fit side
/// by side, so between those the order decides.
pub fn passed_over(state: &State, key: RequestKey) -> Option<PassedOver> {
    let request = &state.requests[key];
    if request.class() != Class::Ordinary || !request.orders.may_hold || has_its_part(state, key) {
        return request.passed_over.filter(|_| request.is_overdue);
    }
    let size = fair_share::size(&state.accounts.shares, &request.size());
    let served = state.waiting.last_served[usize::from(request.lane.gpus)].iter();
    let passing = served.filter(|&&(at, _, small)| at > request.since && small <= size / 2);
    let by_others = passing.map(|(_, user, _)| *user != state.accounts[request.tenant].user).max();
    match (request.passed_over, by_others) {
        (Some(known), _) if Some(known.by_others) >= by_others => Some(known),
        _ => Some(PassedOver { by_others: by_others?, price: price(state, key) }),
    }
}

/// For how long its user may have no other request go first, if this one does: the time in which the user's
/// part of the cluster earns what it will use, and more the further the user is beyond that part.
fn price(state: &State, key: RequestKey) -> Seconds {
    let (request, shares) = (&state.requests[key], &state.accounts.shares);
    let part = fair_share::part(shares, request.node);
    let size = fair_share::size(shares, &request.size()) as f64 / FULL_SHARE as f64;
    let kind = dominant(request);
    let own = shares.nodes[shares.nodes[request.node].parent].past.get(kind);
    let standing = own as f64 / shares.nodes[ROOT].past.get(kind).max(1) as f64 / part;
    let earned_in = forecasts::mean_run(request).as_millis() as f64 * size / part;
    let price = MARKUP * standing * earned_in;
    Seconds::from_millis(price as u64).min(HIGHEST_PRICE)
}
