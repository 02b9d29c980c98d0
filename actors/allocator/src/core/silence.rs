//! What agents' silence means, and what proxies are told of who is heard.

use std::collections::BTreeMap;

use bus_schema::internal::timing::{AGENT_LOST_AFTER, AGENT_UNREACHABLE_AFTER, RECOVERY};
use bus_schema::internal::{
    Epoch, Holders, HoldersQuery, KillOrder, LaunchRef, Post, Time, ToAgent, ToProxy,
};
use bus_schema::v1::Reason;
use bus_schema::{AgentName, FrameworkId, Seconds};

use super::Allocator;
use super::fleet::AgentKey;

const HOLDERS_AT_ONCE: usize = 4096;

/// Recovery goes on until agents have stopped arriving for so long.
const ARRIVALS_END_AFTER: Seconds = Seconds::new(1);
/// The agents of a larger shard take longer to repeat a registration that was lost.
const LARGE_SHARD: usize = 5000;
const ARRIVALS_END_AFTER_IF_LARGE: Seconds = Seconds::new(5);
const LONGEST_RECOVERY: Seconds = Seconds::new(60);

impl Allocator {
    /// Whether it took over so lately that some of its agents may not have reported yet.
    pub(super) fn is_recovering(&self) -> bool {
        let expects_more = self.roster.began_empty || !self.roster.absent.is_empty();
        self.run.epoch > Epoch(1) && self.now < self.recovers_until && expects_more
    }

    /// At the start, and at an agent's first registration. Tens of thousands take longer than a few to report in.
    pub(super) fn prolong_recovery(&mut self) {
        if self.is_recovering() {
            let is_large = self.fleet.len() + self.roster.absent.len() > LARGE_SHARD;
            let wait = if is_large { ARRIVALS_END_AFTER_IF_LARGE } else { ARRIVALS_END_AFTER };
            let until = (self.now + wait).min(self.run.started + LONGEST_RECOVERY);
            self.recovers_until = self.recovers_until.max(until);
        }
    }

    pub(super) fn excuse_silence(&mut self, span: Seconds) {
        for key in self.fleet.iter().map(|(key, _)| key).collect::<Vec<_>>() {
            let agent = self.fleet.notes(key);
            (agent.heard, agent.clock) = (agent.heard + span, agent.clock + span);
        }
        self.roster.absent.values_mut().for_each(|since| *since = *since + span);
        self.blackout = self.blackout + span;
        self.doubted_until = self.now + RECOVERY;
        self.frameworks
            .iter_mut()
            .for_each(|(_, framework)| framework.heard = framework.heard + span);
    }

    pub(super) fn time_out_agents(&mut self) {
        let (mut silent, mut earliest) = (Vec::<(AgentName, Time)>::new(), self.now);
        if self.now >= self.next_silence {
            let registered = self.fleet.iter().map(|(_, agent)| (&agent.name, &agent.heard));
            for (name, &heard) in registered.chain(&self.roster.absent) {
                earliest = earliest.min(heard);
                if self.now >= heard + AGENT_UNREACHABLE_AFTER {
                    silent.push((name.clone(), heard));
                }
            }
            self.next_silence = earliest + AGENT_UNREACHABLE_AFTER;
        }
        // When most are silent, the fault is likelier ours or the network's than theirs.
        self.census = ((self.fleet.len() + self.roster.absent.len()) as u32, silent.len() as u32);
        let counts = || self.peers.values().map(|digest| digest.agents).chain([self.census]);
        let may_give_up = counts().map(|(_, silent)| 2 * u64::from(silent)).sum::<u64>()
            <= counts().map(|(all, _)| u64::from(all)).sum();
        if !may_give_up {
            self.blackout = self.now;
        }
        for (name, heard) in silent {
            if self.now >= heard.max(self.blackout) + AGENT_LOST_AFTER {
                self.give_up(&name, false);
            } else if let Some(key) = self.fleet.key(&name) {
                if self.fleet[key].reachable {
                    self.stop_offering(key);
                }
                for framework in self.fleet[key].frameworks.clone() {
                    self.tell_if_silent(&framework, &name);
                }
            }
        }
    }

    pub(super) fn on_missing(&mut self, framework: &FrameworkId, agents: Vec<AgentName>) {
        for name in agents.iter().filter(|name| self.owns(name)).collect::<Vec<_>>() {
            if self.fleet.key(name).is_none() {
                self.expect_unlisted(name);
            }
            self.tell_if_silent(framework, name);
        }
    }

    fn tell_if_silent(&mut self, framework: &FrameworkId, name: &AgentName) {
        let registered = self.fleet.key(name).map(|key| self.fleet[key].heard);
        let heard = registered.or_else(|| self.roster.absent.get(name).copied());
        let silence =
            heard.map(|at| self.now.since(at)).filter(|&it| it >= AGENT_UNREACHABLE_AFTER);
        let short_of_lost = Seconds::from_millis(AGENT_LOST_AFTER.as_millis() - 1000);
        let news = self.roster.news_of_loss(name).or_else(|| {
            let silence = silence?.min(short_of_lost);
            Some(ToProxy::AgentSilent { agent: name.clone(), silence, forgotten: false })
        });
        self.posts.extend(news.map(|news| Post::Proxy(framework.clone(), news)));
    }

    /// What an agent that was given up still runs must not run beside whatever has replaced it.
    pub(super) fn kill_lost_tasks(&mut self, key: AgentKey) {
        let agent = &self.fleet[key];
        let mut doomed: BTreeMap<&FrameworkId, Vec<LaunchRef>> = BTreeMap::new();
        for (framework, launch) in self.lost_tasks(key) {
            doomed.entry(framework).or_default().push(LaunchRef { launch, until: Time(0) });
        }
        let message = format!("killed because agent {} was given up while it was away", agent.name);
        let order = KillOrder { reason: Reason::AgentLost, message, grace: None };
        let kill = |(framework, launches): (&FrameworkId, _)| {
            let (framework, order, proxies) = (framework.clone(), order.clone(), self.proxies);
            Post::Agent(agent.name.clone(), ToAgent::Kill { framework, launches, order, proxies })
        };
        let kills: Vec<_> = doomed.into_iter().map(kill).collect();
        self.posts.extend(kills);
    }

    pub(super) fn check_fence(&mut self) {
        if !self.is_fenced() && self.fleet.iter().all(|(_, agent)| agent.proxies >= self.proxies) {
            self.proxies_seen_by_all = self.proxies;
        }
    }

    /// Whether no agent will start a launch of a replaced proxy, even by way of another allocator.
    fn is_fenced(&self) -> bool {
        self.proxies <= self.proxies_seen_by_all.max(Epoch(1))
    }

    pub(super) fn answer_census(&mut self, framework: &FrameworkId, query: Option<HoldersQuery>) {
        let whole = !self.is_recovering()
            && self.now >= self.doubted_until
            && self.roster.absent.is_empty()
            && !self.roster.is_storing_a_loss();
        let holders = query.map(|query| {
            let agents = self.fleet.holders_of(framework, query.after.as_ref(), HOLDERS_AT_ONCE);
            let (more, inexact) = (agents.len() == HOLDERS_AT_ONCE, self.fleet.inexact > 0);
            let (fenced, started) = (self.is_fenced(), Some(self.run.started));
            Holders { query, agents, more, whole, fenced, inexact, started }
        });
        let all_heard = whole && self.fleet.unheard == 0 && self.is_fenced();
        let census = ToProxy::Census { shard: self.run.shard, all_heard, holders };
        self.posts.push(Post::Proxy(framework.clone(), census));
    }
}
