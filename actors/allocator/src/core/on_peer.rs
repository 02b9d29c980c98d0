//! Digests: how shards come to see the whole cluster.

use bus_schema::internal::{Capacity, Digest, Post, Time, ToShard};
use bus_schema::{Kind, Seconds};

use super::Allocator;

const DIGEST_EVERY: Seconds = Seconds::new(1);
/// Between ticks, shares are ranked anew only if the cluster has changed by one part in this many.
const NOTICEABLE: u64 = 100;

/// What this shard has told the others.
#[derive(Default)]
pub struct Digested {
    /// Without its usage.
    last: Option<Digest>,
    next_whole: Time,
}

fn add(sum: &mut Capacity, part: &Capacity) {
    sum.total += &part.total;
    sum.beside_gpus += &part.beside_gpus;
    sum.beside_idle_gpus += &part.beside_idle_gpus;
    sum.agents_without_gpus = sum.agents_without_gpus.saturating_add(part.agents_without_gpus);
}

impl Allocator {
    /// A change that is lost is made good by the next whole digest.
    pub(super) fn on_digest(&mut self, mut digest: Digest, whole: bool) {
        let shard = digest.from.shard;
        let old = self.peers.get(&shard);
        let is_new_run = old.is_none_or(|old| old.from != digest.from);
        if shard == self.run.shard
            || shard.0 >= self.shards
            || old.is_some_and(|old| (old.from, old.seq) >= (digest.from, digest.seq))
            || (is_new_run && !whole)
        {
            return;
        }
        if is_new_run {
            self.digest_sent.next_whole = self.now;
        }
        self.accounts.note_usage(shard, std::mem::take(&mut digest.usage), whole);
        self.peers.insert(shard, digest);
        self.peers_capacity = Capacity::default();
        self.peers.values().for_each(|peer| add(&mut self.peers_capacity, &peer.capacity));
        self.fleet.resized = true;
        self.stirred |= !self.accounts.quotas.is_empty();
    }

    pub(super) fn send_digest(&mut self) {
        let changed = self.accounts.take_changed_rows();
        if self.shards == 1 {
            return;
        }
        let mut digest = Digest {
            from: self.run,
            seq: self.digest_sent.last.as_ref().map_or(0, |last| last.seq),
            capacity: self.fleet.capacity.clone(),
            usage: Vec::new(),
            agents: self.census,
            gpu_work_waits: self.waiting_gpu_requests > 0,
            launching: self.launched_lately(),
            reads_changes: true,
        };
        let sent = &mut self.digest_sent;
        let is_due = self.now >= sent.next_whole;
        if !is_due && changed.is_empty() && sent.last.as_ref() == Some(&digest) {
            return;
        }
        digest.seq += 1;
        sent.last = Some(digest.clone());
        let readers = self.peers.values().filter(|peer| peer.reads_changes).count();
        let message = if is_due || readers + 1 < usize::from(self.shards) {
            sent.next_whole = self.now + DIGEST_EVERY;
            ToShard::Digest(Digest { usage: self.accounts.own_rows(), ..digest })
        } else {
            ToShard::DigestChange(Digest { usage: changed, ..digest })
        };
        self.posts.push(Post::AllShards(message));
    }

    /// Sums the shards' capacities, on which shares, guarantees and headroom depend.
    pub(super) fn refresh_capacity(&mut self, exact: bool) {
        if !std::mem::take(&mut self.fleet.resized) && !exact {
            return;
        }
        let mut cluster = self.fleet.capacity.clone();
        add(&mut cluster, &self.peers_capacity);
        let accounts = &mut self.accounts;
        if cluster.total != accounts.cluster.total {
            accounts.quotas.total = cluster.total.clone();
            accounts.unused_quotas.total = cluster.total.clone();
        }
        accounts.cluster = cluster;

        let (total, ranked) = (&accounts.cluster.total, accounts.shares.total());
        let far = |kind: Kind<'_>| {
            total.get(kind).abs_diff(ranked.get(kind)) > ranked.get(kind) / NOTICEABLE
        };
        if total != ranked && (exact || Kind::BUILT_IN.into_iter().any(far)) {
            accounts.shares.reconfigure(total, None);
            self.wake_all_requests();
        }
    }
}
