//! Digests and past use: how shards come to see the whole cluster.

use bus_schema::internal::timing::DIGEST_EVERY;
use bus_schema::internal::{Capacity, Digest, PastUse, Post, ToShard};

use crate::core::index::Index;
use crate::core::outbox::Outbox;
use crate::core::policy::classic;
use crate::core::scheduler::capacity::add;
use crate::core::state::State;

/// A change that is lost is made good by the next whole digest.
pub fn on_digest(state: &mut State, index: &mut Index, mut digest: Digest, whole: bool) {
    let shard = digest.from.shard;
    let old = state.peers.digests.get(&shard);
    let is_new_run = old.is_none_or(|old| old.from != digest.from);
    if shard == state.run.shard
        || shard.0 >= state.shards
        || old.is_some_and(|old| (old.from, old.seq) >= (digest.from, digest.seq))
        || (is_new_run && !whole)
    {
        return;
    }
    if is_new_run {
        state.peers.sent.next_whole = state.now;
    }
    state.accounts.note_usage(shard, std::mem::take(&mut digest.usage), whole);
    state.peers.digests.insert(shard, digest);
    state.peers.capacity = Capacity::default();
    state.peers.digests.values().for_each(|peer| add(&mut state.peers.capacity, &peer.capacity));
    state.fleet.resized = true;
    index.needs_rescan |= !state.accounts.quotas.is_empty();
}

pub fn on_past_use(state: &mut State, index: &mut Index, past: PastUse) {
    if (past.epoch, past.at) > state.accounts.shares.past.version {
        state.accounts.shares.set_past(past.into());
        index.needs_rescan = true;
    }
}

pub fn send_digest(state: &mut State, out: &mut Outbox) {
    let changed = state.accounts.take_changed_rows();
    if state.shards == 1 {
        return;
    }
    let mut digest = Digest {
        from: state.run,
        seq: state.peers.sent.last.as_ref().map_or(0, |last| last.seq),
        capacity: state.fleet.capacity.clone(),
        usage: Vec::new(),
        agents: state.silence.agent_counts,
        gpu_work_waits: state.waiting.waiting_gpu_requests > 0,
        launching: classic::launched_lately(state),
    };
    let sent = &mut state.peers.sent;
    let is_due = state.now >= sent.next_whole;
    if !is_due && changed.is_empty() && sent.last.as_ref() == Some(&digest) {
        return;
    }
    digest.seq += 1;
    sent.last = Some(digest.clone());
    let message = if is_due {
        sent.next_whole = state.now + DIGEST_EVERY;
        ToShard::Digest(Digest { usage: state.accounts.own_rows(), ..digest })
    } else {
        ToShard::DigestChange(Digest { usage: changed, ..digest })
    };
    out.posts.push(Post::AllShards(message));
}
