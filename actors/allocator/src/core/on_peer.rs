//! Digests: how shards come to see the whole cluster.

use bus_schema::internal::{Digest, Post, ToShard};
use bus_schema::{Kind, Seconds};

use super::Allocator;

const DIGEST_EVERY: Seconds = Seconds::new(1);
/// Between ticks, shares are ranked anew only if the cluster has changed by one part in this many.
const NOTICEABLE: u64 = 100;

impl Allocator {
    pub(super) fn on_digest(&mut self, digest: Digest) {
        let shard = digest.from.shard;
        let old = self.peers.get(&shard);
        if shard == self.run.shard
            || shard.0 >= self.shards
            || old.is_some_and(|old| (old.from, old.seq) >= (digest.from, digest.seq))
        {
            return;
        }
        self.accounts.replace_digest(old, &digest);
        self.peers.insert(shard, digest);
        self.stirred |= !self.accounts.quotas.is_empty();
    }

    pub(super) fn send_digest(&mut self) {
        if self.shards == 1 {
            return;
        }
        let own = self.accounts.own.iter();
        let mut digest = Digest {
            from: self.run,
            seq: self.digest_sent.as_ref().map_or(0, |(_, last)| last.seq),
            capacity: self.fleet.capacity.clone(),
            usage: own
                .map(|((role, framework), usage)| (role.clone(), framework.clone(), usage.clone()))
                .collect(),
            agents: self.census,
            gpu_work_waits: self.waiting_gpu_requests > 0,
            launching: self.launched_lately(),
        };
        if self
            .digest_sent
            .as_ref()
            .is_none_or(|(at, last)| *last != digest || self.now >= *at + DIGEST_EVERY)
        {
            digest.seq += 1;
            self.digest_sent = Some((self.now, digest.clone()));
            self.posts.push(Post::AllShards(ToShard::Digest(digest)));
        }
    }

    /// Sums the shards' capacities, on which shares, guarantees and headroom depend.
    pub(super) fn refresh_capacity(&mut self, exact: bool) {
        let mut cluster = self.fleet.capacity.clone();
        for peer in self.peers.values().map(|digest| &digest.capacity) {
            cluster.total += &peer.total;
            cluster.beside_gpus += &peer.beside_gpus;
            cluster.beside_idle_gpus += &peer.beside_idle_gpus;
            cluster.agents_without_gpus =
                cluster.agents_without_gpus.saturating_add(peer.agents_without_gpus);
        }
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
