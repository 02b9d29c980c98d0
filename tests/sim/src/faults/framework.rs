//! A framework that does what the guide asks, and no more: it repeats a call only until that is
//! answered, and reconciles only after a gap.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use bus_schema::internal::Time;
use bus_schema::v1::{Accepted, Code, Envelope, Event, Offer, Problem, TaskState, Update, Verb};
use bus_schema::{FrameworkId, Milli, Resources, Seconds};
use serde_json::{Value, json};

use super::cluster::{Cluster, Happening};
use super::millis;
use super::network::{Call, Message, Party};
use super::referee::TRY_LABEL;

const TICK: Seconds = Seconds::new(1);
const REPEAT_AFTER: Seconds = Seconds::new(2);

struct Task {
    /// Names this try to the referee, since ids may be used again.
    label: String,
    is_endless: bool,
    /// Its accept has had an answer.
    settled: bool,
    runs: bool,
    kill_sent: bool,
}

pub struct Framework {
    pub id: FrameworkId,
    declares: bool,
    reuses_ids: bool,
    gang: bool,
    shape: Resources,
    at_once: u32,
    /// How many more tasks it will launch.
    pub left: u32,
    tasks: BTreeMap<String, Task>,
    /// Launches that are over, and the ids of lost tasks, which are not to be used again.
    ended: BTreeSet<String>,
    tries: u64,
    /// With the last `seq`.
    session: Option<(u64, u64)>,
    open_calls: BTreeMap<u64, (Time, Call)>,
    calls: u64,
    last_reconcile: u64,
    /// It reconciles at its next tick.
    is_in_doubt: bool,
    /// So that an event which comes twice is answered once.
    offers_seen: BTreeSet<String>,
    pub is_leaving: bool,
}

impl Framework {
    /// What it still waits for.
    pub fn unfinished(&self) -> Option<String> {
        let live: Vec<_> = self.tasks.iter().map(|(id, task)| (id, &task.label)).collect();
        let waits = !self.is_leaving && (self.left > 0 || !live.is_empty());
        let asks = self.is_leaving && !self.open_calls.is_empty();
        (waits || asks)
            .then(|| format!("{} has {} to launch and waits for {live:?}", self.id, self.left))
    }

    fn wanted(&self) -> u32 {
        match self.gang {
            true if self.left > 0 || !self.tasks.is_empty() => self.at_once,
            _ => self.at_once.min(self.left + self.tasks.len() as u32),
        }
    }

    fn free_id(&mut self) -> String {
        self.tries += 1;
        let first = if self.reuses_ids { 0 } else { self.tries };
        // A call that is repeated must not reach a later task of the same id.
        let open: String =
            self.open_calls.values().map(|(_, call)| call.body.to_string()).collect();
        let is_free = |id: &String| {
            !self.tasks.contains_key(id)
                && !self.ended.contains(id)
                && !open.contains(&format!("\"{id}\""))
        };
        (first..).map(|number| format!("t{number}")).find(is_free).unwrap_or_default()
    }
}

impl Cluster {
    pub(super) fn add_framework(&mut self) -> Result<()> {
        let (at, rng) = (self.frameworks.len(), &mut self.rng);
        let (declares, gpus) = (rng.u8(..3) > 0, Milli([0, 0, 500, 1000][rng.usize(..4)]));
        let gang = declares && rng.u8(..4) == 0;
        let mut shape = Resources::new(Milli::ONE, 1024).with_gpus(gpus);
        shape.ports = rng.u64(..2);
        self.frameworks.push(Framework {
            id: FrameworkId::new("sim".parse()?, format!("f{at}").parse()?),
            declares,
            reuses_ids: rng.u8(..3) == 0,
            gang,
            shape,
            at_once: rng.u32(2..=if gang { 3 } else { 6 }),
            left: rng.u32(10..40),
            tasks: BTreeMap::new(),
            ended: BTreeSet::new(),
            tries: 0,
            session: None,
            open_calls: BTreeMap::new(),
            calls: 0,
            last_reconcile: 0,
            is_in_doubt: false,
            offers_seen: BTreeSet::new(),
            is_leaving: false,
        });
        self.later(millis(0), Party::Framework(at), Happening::Tick);
        Ok(())
    }

    /// It starts again with the tasks that it had, and no session.
    pub(super) fn restart_framework(&mut self, at: usize) {
        let framework = &mut self.frameworks[at];
        if !framework.is_leaving {
            framework.session = None;
            framework.open_calls.clear();
            framework.tasks.values_mut().for_each(|it| (it.settled, it.kill_sent) = (true, false));
        }
    }

    pub(super) fn tear_down(&mut self, at: usize) {
        let framework = &mut self.frameworks[at];
        if !framework.is_leaving && framework.session.is_some() {
            framework.is_leaving = true;
            framework.session = None;
            framework.open_calls.clear();
            self.referee.on_teardown(&framework.id);
            self.call(at, Verb::Teardown, json!({}));
        }
    }

    fn call(&mut self, at: usize, verb: Verb, body: Value) {
        let framework = &mut self.frameworks[at];
        framework.calls += 1;
        let call = Call {
            from: Party::Framework(at),
            number: framework.calls,
            framework: framework.id.clone(),
            session: framework.session.map(|(session, _)| session),
            verb,
            body,
        };
        if matches!(
            call.verb,
            Verb::Accept | Verb::Kill | Verb::Ack | Verb::Reconcile | Verb::Teardown
        ) {
            framework.open_calls.insert(call.number, (self.now, call.clone()));
        }
        self.call_proxy(call);
    }

    pub(super) fn step_framework(&mut self, at: usize, happening: Happening) {
        match happening {
            Happening::Arrival(message) => match *message {
                Message::Reply(number, verb, outcome) => self.on_reply(at, number, &verb, outcome),
                Message::Event(envelope) => self.on_event(at, envelope),
                _ => {}
            },
            _ => self.on_framework_tick(at),
        }
    }

    fn on_framework_tick(&mut self, at: usize) {
        self.later(TICK, Party::Framework(at), Happening::Tick);
        let framework = &mut self.frameworks[at];
        let overdue =
            framework.open_calls.values_mut().filter(|(sent, _)| self.now >= *sent + REPEAT_AFTER);
        let repeat = |(sent, call): &mut (Time, Call)| {
            *sent = self.now;
            call.clone()
        };
        for call in overdue.map(repeat).collect::<Vec<_>>() {
            self.count("calls repeated");
            self.call_proxy(call);
        }
        let framework = &mut self.frameworks[at];
        if framework.is_leaving {
            return;
        }
        if framework.session.is_none() {
            return self.call(at, Verb::Subscribe, json!({}));
        }
        let is_in_doubt = std::mem::take(&mut framework.is_in_doubt);
        let mut doomed = Vec::new();
        for (id, task) in &mut framework.tasks {
            if task.is_endless && task.runs && !task.kill_sent && self.rng.u8(..8) == 0 {
                task.kill_sent = true;
                self.referee.on_kill_request(&task.label);
                doomed.push(id.clone());
            }
        }
        if !doomed.is_empty() {
            self.call(at, Verb::Kill, json!({ "tasks": doomed }));
        }
        if is_in_doubt {
            self.reconcile(at);
        }
        self.declare(at);
    }

    fn declare(&mut self, at: usize) {
        let it = &self.frameworks[at];
        let want =
            json!({ "id": "w", "count": it.wanted(), "resources": it.shape, "gang": it.gang });
        match it.declares {
            true => self.call(at, Verb::Demand, json!({ "wants": [want] })),
            false => self.call(at, Verb::Heartbeat, json!({})),
        }
    }

    fn reconcile(&mut self, at: usize) {
        let framework = &mut self.frameworks[at];
        framework.open_calls.retain(|_, (_, call)| call.verb != Verb::Reconcile);
        let live: Vec<_> =
            framework.tasks.iter().filter(|(_, it)| it.settled).map(|it| it.0).collect();
        let body = json!({ "tasks": live });
        framework.last_reconcile = framework.calls + 1;
        self.call(at, Verb::Reconcile, body);
    }

    fn on_reply(&mut self, at: usize, number: u64, verb: &Verb, outcome: Result<Value, Problem>) {
        let framework = &mut self.frameworks[at];
        let code = outcome.as_ref().err().map(|problem| problem.code.clone());
        if framework.is_leaving {
            return drop(framework.open_calls.remove(&number));
        }
        if matches!(code, Some(Code::StaleSession | Code::NotSubscribed)) {
            return self.restart_framework(at);
        }
        if let (Verb::Subscribe, Ok(reply), None) = (verb, &outcome, framework.session) {
            framework.session = reply["session"].as_u64().map(|session| (session, 0));
            self.declare(at);
            return self.reconcile(at);
        }
        let Some((_, call)) = framework.open_calls.remove(&number) else { return };
        if *verb != Verb::Accept {
            return;
        }
        for id in
            call.body["tasks"].as_array().into_iter().flatten().filter_map(|it| it["id"].as_str())
        {
            framework.tasks.entry(id.to_owned()).and_modify(|task| task.settled = true);
        }
        let Some(reply) = outcome.ok().and_then(|it| serde_json::from_value::<Accepted>(it).ok())
        else {
            self.count("accepts with an unknown outcome");
            return self.reconcile(at);
        };
        for rejected in reply.rejected {
            if let Some(task) = framework.tasks.remove(&rejected.task) {
                framework.left += 1;
                self.referee.on_refusal(&task.label, &rejected.message);
            }
        }
        // A gap may have come while these were left out of the reconciliation.
        if call.number < framework.last_reconcile {
            self.reconcile(at);
        }
    }

    fn on_event(&mut self, at: usize, envelope: Envelope) {
        let Some((session, seq)) = &mut self.frameworks[at].session else { return };
        if envelope.session != *session {
            return;
        }
        let last = std::mem::replace(seq, envelope.seq.max(*seq));
        self.frameworks[at].is_in_doubt |= last + 1 != envelope.seq;
        // A replaced proxy may speak of an earlier task of the same id.
        if self.frameworks[at].reuses_ids && envelope.seq <= last {
            return;
        }
        match envelope.event {
            Event::Offers(offers) => self.on_offers(at, &offers),
            Event::Updates(updates) => self.on_updates(at, &updates),
            _ => {}
        }
    }

    fn on_offers(&mut self, at: usize, offers: &[Offer]) {
        let (framework, mut tasks) = (&mut self.frameworks[at], Vec::new());
        if !offers.iter().all(|offer| framework.offers_seen.insert(offer.id.clone())) {
            return;
        }
        let may_launch = !framework.gang || framework.tasks.is_empty();
        for offer in offers.iter().filter(|_| may_launch) {
            let plain = offer.without_gpus.as_ref().filter(|_| framework.shape.gpus == Milli::ZERO);
            let slots = framework.shape.times_in(plain.unwrap_or(&offer.resources));
            let is_plain = framework.shape.gpus == Milli::ZERO && framework.shape.ports == 0;
            let gives_ahead = is_plain && !framework.gang && slots > 0 && self.rng.bool();
            let (slots, longest_ms) = if gives_ahead { (1, 400) } else { (slots, 6000) };
            for place in 0..slots + 3 * u64::from(gives_ahead) {
                if framework.tasks.len() as u32 >= framework.wanted() {
                    break;
                }
                let (id, is_endless) = (framework.free_id(), self.rng.u8(..6) == 0);
                let label = format!("{}#{}", framework.id, framework.tries);
                let code = if self.rng.u8(..4) == 0 { self.rng.u8(1..100) } else { 0 };
                let mut command = vec!["sleep".to_owned()];
                if !is_endless {
                    command.extend([self.rng.u64(..longest_ms).to_string(), code.to_string()]);
                }
                tasks.push(json!({
                    "id": id, "offer": offer.id, "command": command, "resources": framework.shape,
                    "labels": { TRY_LABEL: label }, "ahead": place >= slots,
                }));
                let task =
                    Task { label, is_endless, settled: false, runs: false, kill_sent: false };
                framework.tasks.insert(id, task);
                framework.left = framework.left.saturating_sub(1);
            }
        }
        let offers: Vec<_> = offers.iter().map(|offer| &offer.id).collect();
        match tasks.is_empty() {
            true => self.call(at, Verb::Decline, json!({ "offers": offers, "refuse_secs": 2 })),
            false => self.call(at, Verb::Accept, json!({ "offers": offers, "tasks": tasks })),
        }
    }

    fn on_updates(&mut self, at: usize, updates: &[Update]) {
        let (framework, mut acks) = (&mut self.frameworks[at], Vec::new());
        for update in updates {
            let id = update.task.to_string();
            // Until its accept is answered, this may be news of an earlier task of that id.
            if framework.reuses_ids && framework.tasks.get(&id).is_some_and(|it| !it.settled) {
                framework.last_reconcile = framework.calls + 1;
                continue;
            }
            if update.is_final {
                acks.push(json!({ "task": id, "version": update.version }));
            }
            // After a failover it may hear again of a launch that is over.
            let is_over = update.launch.as_ref().is_some_and(|it| framework.ended.contains(it));
            let Some(task) = framework.tasks.get_mut(&id) else { continue };
            if is_over {
                framework.is_in_doubt = true;
                continue;
            }
            task.settled = true;
            task.runs |= update.state == TaskState::Running;
            if update.is_final {
                self.referee.on_final(&task.label, update);
                framework.ended.extend(update.launch.clone());
                framework.ended.extend((update.state == TaskState::Lost).then(|| id.clone()));
                framework.tasks.remove(&id);
            }
        }
        if !acks.is_empty() {
            self.declare(at);
            self.call(at, Verb::Ack, json!({ "updates": acks }));
        }
    }
}
