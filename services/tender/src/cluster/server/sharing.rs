//! Evens out the leases. Servers tell each other how many they hold, and the one with the most hands
//! one to the one with the fewest, until they differ by at most one.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tender_runtime::ServerId;

pub const SUBJECT: &str = "tender.internal.servers";
pub const PERIOD: Duration = Duration::from_millis(500);
const GONE_AFTER: Duration = Duration::from_millis(2500);
/// A server that keeps crashing or stalling is handed nothing.
const STEADY_AFTER: Duration = Duration::from_secs(5);
const MAX_PEERS: usize = 1024;

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Presence {
    pub server: ServerId,
    /// How many it believes that the cluster has.
    pub leases: usize,
    pub held: usize,
    /// Whether it can take more.
    pub fit: bool,
}

struct Peer {
    presence: Presence,
    since: Instant,
    heard: Instant,
}

#[derive(Default)]
pub struct Peers(BTreeMap<ServerId, Peer>);

impl Peers {
    pub fn hear(&mut self, now: Instant, presence: Presence) {
        self.forget_the_silent(now);
        let since = self.0.get(&presence.server).map(|peer| peer.since);
        if since.is_some() || self.0.len() < MAX_PEERS {
            let peer = Peer { presence, since: since.unwrap_or(now), heard: now };
            self.0.insert(presence.server, peer);
        }
    }

    /// The server to which `own` should hand a lease now.
    pub fn heir(&mut self, now: Instant, own: &Presence) -> Option<ServerId> {
        self.forget_the_silent(now);
        let others = || self.0.values().filter(|peer| peer.presence.server != own.server);
        // Unless the counts add up, a lease is on the move.
        let held = others().fold(own.held, |sum, peer| sum.saturating_add(peer.presence.held));
        let rank = |it: &Presence| (it.held, it.server);
        if held != own.leases || others().any(|peer| rank(&peer.presence) > rank(own)) {
            return None;
        }
        others()
            .filter(|peer| peer.heard >= peer.since + STEADY_AFTER)
            .map(|peer| peer.presence)
            .filter(|it| it.fit && it.leases == own.leases && it.held + 2 <= own.held)
            .min_by_key(rank)
            .map(|it| it.server)
    }

    fn forget_the_silent(&mut self, now: Instant) {
        self.0.retain(|_, peer| now < peer.heard + GONE_AFTER);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs servers that hear each other only now and then, and counts the hand-overs.
    fn settle(servers: &mut [Presence], rng: &mut fastrand::Rng) -> usize {
        let (start, mut moves) = (Instant::now(), 0);
        let mut views: Vec<Peers> = servers.iter().map(|_| Peers::default()).collect();
        for now in (0..200).map(|round| start + PERIOD * round) {
            for at in 0..servers.len() {
                for view in views.iter_mut().filter(|_| rng.u8(..10) > 0) {
                    view.hear(now, servers[at]);
                }
                if let Some(heir) = views[at].heir(now, &servers[at]) {
                    assert!(now >= start + STEADY_AFTER);
                    servers[at].held -= 1;
                    servers[heir as usize].held += 1;
                    moves += 1;
                }
            }
        }
        moves
    }

    fn servers(leases: usize, held: &[usize]) -> Vec<Presence> {
        let presence = |(server, &held)| Presence { server, leases, held, fit: true };
        (0..).zip(held).map(presence).collect()
    }

    #[test]
    fn leases_even_out_and_then_stay_put() {
        for mut rng in (0..50).map(fastrand::Rng::with_seed) {
            let held: Vec<usize> = (0..rng.usize(2..6)).map(|_| rng.usize(..12)).collect();
            let mut servers = servers(held.iter().sum(), &held);
            settle(&mut servers, &mut rng);
            let counts = || servers.iter().map(|it| it.held);
            assert!(counts().max() <= counts().min().map(|least| least + 1), "{servers:?}");
            assert_eq!(settle(&mut servers, &mut rng), 0);
        }
    }

    #[test]
    fn nothing_moves_to_an_unfit_server_or_while_a_lease_is_unaccounted_for() {
        let mut rng = fastrand::Rng::with_seed(1);
        assert_eq!(settle(&mut servers(4, &[3, 0]), &mut rng), 0);
        let mut pair = servers(4, &[4, 0]);
        pair[1].fit = false;
        assert_eq!(settle(&mut pair, &mut rng), 0);
    }
}
