//! Sums records into each user's past use in each role. It has no clock and does no I/O.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::f64::consts::LN_2;

use bus_schema::internal::{Epoch, LaunchId, PastUse, ResourceSeconds, Time};
use bus_schema::v1::DEFAULT_HALF_LIFE;
use bus_schema::{RoleName, Seconds, UserName};
use serde::{Deserialize, Serialize};

use crate::{Record, RunTimes};

/// So many ends are remembered, so that one which is told again does not count twice.
const ENDS_REMEMBERED: usize = 200_000;
/// Of the accounts as they are sent and stored, which must fit one message beside the run times.
const MAX_BYTES: usize = 400_000;
const BYTES_PER_ACCOUNT: usize = 110;
/// Well above the time that news of use takes to reach the shards, or shares would swing.
const SHORTEST_HORIZON_SECS: f64 = 10.0;
/// The horizon is at most this part of the half-life, so that the past outweighs the present.
const HORIZONS_A_HALF_LIFE: f64 = 50.0;

type Key = (RoleName, UserName);
/// In the order of [`ResourceSeconds::KINDS`].
type Amounts = [f64; 4];

fn add(sum: &mut Amounts, amounts: &Amounts, times: f64) {
    sum.iter_mut().zip(amounts).for_each(|(sum, amount)| *sum += amount * times);
}

#[derive(Debug, Default)]
struct Account {
    ended: Amounts,
    /// What its running attempts have used, what they hold, and how many they are.
    running: Amounts,
    held: Amounts,
    attempts: usize,
}

impl Account {
    fn total(&self) -> ResourceSeconds {
        ResourceSeconds(std::array::from_fn(|at| (self.ended[at] + self.running[at]) as u64))
    }
}

struct Running {
    key: Key,
    held: Amounts,
    since: Time,
}

/// What the ended attempts add up to. Proxies tell a successor of those that run.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Balance {
    at_ms: Time,
    accounts: Vec<(Key, ResourceSeconds)>,
    runs: (f64, f64),
    run_times: RunTimes,
}

pub struct Books {
    half_life: Seconds,
    /// Past use is kept all the same, in case it is to count again.
    is_left_aside: bool,
    /// All sums are as of then.
    at: Time,
    accounts: BTreeMap<Key, Account>,
    running: BTreeMap<LaunchId, Running>,
    ended: BTreeSet<LaunchId>,
    ended_in_order: VecDeque<LaunchId>,
    /// How many attempts have ended, and how many seconds they ran.
    runs: (f64, f64),
    run_times: RunTimes,
}

impl Books {
    pub fn new(now: Time, half_life: Seconds) -> Self {
        Self::restore(now, half_life, Balance::default())
    }

    pub(crate) fn restore(now: Time, half_life: Seconds, balance: Balance) -> Self {
        let account = |(key, sums): (Key, ResourceSeconds)| {
            (key, Account { ended: sums.0.map(|it| it as f64), ..Account::default() })
        };
        let mut books = Self {
            half_life: DEFAULT_HALF_LIFE,
            is_left_aside: false,
            at: balance.at_ms,
            accounts: balance.accounts.into_iter().map(account).collect(),
            running: BTreeMap::new(),
            ended: BTreeSet::new(),
            ended_in_order: VecDeque::new(),
            runs: balance.runs,
            run_times: balance.run_times,
        };
        books.set_half_life(half_life);
        books.advance(now);
        books
    }

    pub(crate) fn balance(&self) -> Balance {
        let ended = |(key, account): (&Key, &Account)| {
            (key.clone(), ResourceSeconds(account.ended.map(|it| it as u64)))
        };
        Balance {
            at_ms: self.at,
            accounts: self.accounts.iter().map(ended).collect(),
            runs: self.runs,
            run_times: self.run_times.clone(),
        }
    }

    pub fn run_times(&self) -> &RunTimes {
        &self.run_times
    }

    /// What is left now of use at that time.
    fn fading(&self, time: Time) -> f64 {
        ((time.0 as f64 - self.at.0 as f64) / self.half_life.as_millis() as f64).min(1.0).exp2()
    }

    /// For how many seconds it counts now to have held something from one time to another.
    fn seconds(&self, from: Time, to: Time) -> f64 {
        (self.fading(to) - self.fading(from)) * self.half_life.as_millis() as f64 / 1000.0 / LN_2
    }

    /// It applies to all use from now on, and to all that running attempts have used.
    pub fn set_half_life(&mut self, half_life: Seconds) {
        self.is_left_aside = half_life.as_millis() == 0;
        if self.is_left_aside || std::mem::replace(&mut self.half_life, half_life) == half_life {
            return;
        }
        self.accounts.values_mut().for_each(|account| account.running = Amounts::default());
        for Running { key, held, since } in self.running.values() {
            let seconds = self.seconds(*since, self.at);
            add(&mut self.accounts.entry(key.clone()).or_default().running, held, seconds);
        }
    }

    /// For an end that the balance holds already. Tells whether it is new.
    pub(crate) fn remember_end(&mut self, launch: LaunchId) -> bool {
        let is_new = self.ended.insert(launch);
        self.ended_in_order.extend(is_new.then_some(launch));
        if self.ended_in_order.len() > ENDS_REMEMBERED {
            self.ended_in_order.pop_front().map(|oldest| self.ended.remove(&oldest));
        }
        is_new
    }

    /// Tells whether the record is news.
    pub fn enter(&mut self, record: &Record) -> bool {
        let key = (record.role.clone(), record.owner.clone());
        let held = ResourceSeconds::KINDS.map(|kind| record.resources.get(kind) as f64);
        let since = record.started_at_ms;
        let Some(end) = &record.end else {
            let is_new =
                !self.running.contains_key(&record.launch) && !self.ended.contains(&record.launch);
            if is_new {
                let running = Running { key, held, since };
                self.count_running(&running, true);
                self.running.insert(record.launch, running);
            }
            return is_new;
        };
        if let Some(running) = self.running.remove(&record.launch) {
            self.count_running(&running, false);
        }
        if !self.remember_end(record.launch) {
            return false;
        }
        let seconds = self.seconds(since, end.at_ms);
        add(&mut self.accounts.entry(key).or_default().ended, &held, seconds);
        self.runs.0 += 1.0;
        self.runs.1 += end.at_ms.since(since).as_millis() as f64 / 1000.0;
        self.run_times.learn(record);
        true
    }

    fn count_running(&mut self, running: &Running, begins: bool) {
        let (sign, seconds) =
            (if begins { 1.0 } else { -1.0 }, self.seconds(running.since, self.at));
        let account = self.accounts.entry(running.key.clone()).or_default();
        add(&mut account.running, &running.held, sign * seconds);
        add(&mut account.held, &running.held, sign);
        account.attempts = if begins { account.attempts + 1 } else { account.attempts - 1 };
        if account.attempts == 0 {
            // Rounding would leave a trace.
            *account = Account { ended: account.ended, ..Account::default() };
        }
    }

    /// Brings all sums up to this time.
    pub fn advance(&mut self, now: Time) {
        let earlier = self.at;
        self.at = earlier.max(now);
        let (fading, seconds) = (self.fading(earlier), self.seconds(earlier, self.at));
        self.accounts.retain(|_, account| {
            account.ended = account.ended.map(|it| it * fading);
            account.running = account.running.map(|it| it * fading);
            add(&mut account.running, &account.held, seconds);
            account.attempts > 0 || account.total() != ResourceSeconds::default()
        });
        self.runs = (self.runs.0 * fading, self.runs.1 * fading);
        self.merge_small_accounts();
    }

    /// While there are too many, the least used go into their parent roles, so that nobody can hide use by
    /// spreading it over many roles. At the top they are dropped.
    fn merge_small_accounts(&mut self) {
        let mut bytes: usize = self.accounts.keys().map(bytes_of).sum();
        if bytes <= MAX_BYTES {
            return;
        }
        let idle = self.accounts.iter().filter(|(_, account)| account.attempts == 0);
        let mut idle: Vec<_> = idle
            .map(|(key, account)| (key.0.parent().is_none(), account.total().0, key.clone()))
            .collect();
        idle.sort_unstable();
        for (.., key) in idle {
            if bytes <= MAX_BYTES / 8 * 7 {
                return;
            }
            bytes -= bytes_of(&key);
            let Some((account, parent)) = self.accounts.remove(&key).zip(key.0.parent()) else {
                continue;
            };
            let heir = (parent, key.1);
            bytes += if self.accounts.contains_key(&heir) { 0 } else { bytes_of(&heir) };
            add(&mut self.accounts.entry(heir).or_default().ended, &account.ended, 1.0);
        }
    }

    /// As of the last [`Self::advance`]. If not all accounts fit one message, it has the largest.
    pub fn past_use(&self, epoch: Epoch) -> PastUse {
        let mut accounts: Vec<_> =
            self.accounts.iter().map(|(key, it)| (it.total(), key)).collect();
        accounts.retain(|(sums, _)| !self.is_left_aside && *sums != ResourceSeconds::default());
        accounts.sort_by_key(|(sums, _)| std::cmp::Reverse(sums.0));
        let mut room = MAX_BYTES;
        let rows = accounts.into_iter().map_while(|(sums, key)| {
            room = room.checked_sub(bytes_of(key))?;
            Some((key.0.clone(), key.1.clone(), sums))
        });
        let longest = self.half_life.as_millis() as f64 / 1000.0 / HORIZONS_A_HALF_LIFE;
        let typical = (self.runs.1 / self.runs.0.max(1.0)).min(longest).max(SHORTEST_HORIZON_SECS);
        PastUse { epoch, at: self.at, horizon: Seconds::new(typical as u64), rows: rows.collect() }
    }
}

fn bytes_of((role, user): &Key) -> usize {
    BYTES_PER_ACCOUNT + role.as_str().len() + user.as_str().len()
}

#[cfg(test)]
mod tests {
    use bus_schema::internal::{OfferId, ShardId};
    use bus_schema::v1::TaskState;
    use bus_schema::{Kind, Milli, Resources};

    use super::*;
    use crate::{End, Kin};

    const HOUR: u64 = 3_600_000;
    const HALF_LIFE: Seconds = Seconds::new(3600);

    fn record(seq: u64, role: &str, from: u64, to: Option<u64>) -> Record {
        let end = |to| End {
            at_ms: Time(to),
            state: TaskState::Finished,
            reason: None,
            exit_code: Some(0),
            signal: None,
            cpu_secs: None,
            peak_mem_mib: None,
            was_outlived: false,
        };
        Record {
            launch: LaunchId {
                offer: OfferId { shard: ShardId(0), started: Time(0), seq },
                index: 0,
            },
            framework: "ann.sweep".parse().unwrap(),
            task: "t".parse().unwrap(),
            owner: "ann".parse().unwrap(),
            role: role.parse().unwrap(),
            agent: "a".parse().unwrap(),
            resources: Resources::new(Milli::ONE, 1).with_gpus(Milli::ONE),
            gang: None,
            started_at_ms: Time(from),
            end: to.map(end),
        }
    }

    fn gpu_secs(books: &mut Books, at: u64) -> u64 {
        books.advance(Time(at));
        books.past_use(Epoch(1)).rows.iter().map(|row| row.2.get(Kind::Gpus)).sum::<u64>() / 1000
    }

    #[test]
    fn use_counts_while_it_runs_and_halves_with_each_half_life() {
        let mut books = Books::new(Time(0), HALF_LIFE);
        books.enter(&record(1, "lab", 0, None));
        assert_eq!(gpu_secs(&mut books, HOUR), 2596);
        books.enter(&record(1, "lab", 0, Some(HOUR)));
        assert_eq!([1, 2, 3].map(|hours| gpu_secs(&mut books, hours * HOUR)), [2596, 1298, 649]);
        books.set_half_life(Seconds::new(0));
        assert_eq!(gpu_secs(&mut books, 4 * HOUR), 0);
        books.set_half_life(HALF_LIFE);
        assert_eq!(gpu_secs(&mut books, 4 * HOUR), 324);
    }

    #[test]
    fn neither_splitting_work_nor_repeats_nor_failovers_change_the_sum() {
        for seed in 0..50 {
            let rng = &mut fastrand::Rng::with_seed(seed);
            let (mut books, mut from) = (Books::new(Time(0), HALF_LIFE), 0);
            for seq in 0.. {
                let to = (from + rng.u64(1..HOUR / 2)).min(2 * HOUR);
                books.enter(&record(seq, "lab", from, None));
                books.advance(Time(rng.u64(from..=to)));
                if rng.bool() {
                    let stored = serde_json::to_vec(&books.balance()).unwrap();
                    books = Books::restore(
                        Time(to),
                        HALF_LIFE,
                        serde_json::from_slice(&stored).unwrap(),
                    );
                    assert!(books.enter(&record(seq, "lab", from, None)));
                }
                assert!(books.enter(&record(seq, "lab", from, Some(to))));
                assert!(!books.enter(&record(seq, "lab", from, Some(to).filter(|_| rng.bool()))));
                from = to;
                if to == 2 * HOUR {
                    break;
                }
            }
            assert!(gpu_secs(&mut books, 2 * HOUR).abs_diff(3895) <= 1, "seed {seed}");
        }
    }

    #[test]
    fn use_that_is_spread_over_very_many_roles_is_all_kept_and_fits_one_message() {
        let mut books = Books::new(Time(0), Seconds::new(1 << 30));
        for seq in 0..10_000 {
            let mut record = record(seq, &format!("ann/{seq}"), 0, Some(10_000));
            record.resources.gpus = Milli::whole(seq + 1);
            books.enter(&record);
        }
        assert!(gpu_secs(&mut books, 10_000).abs_diff(500_050_000) < 100);
        assert!(serde_json::to_vec(&books.balance()).unwrap().len() < 1 << 20);
    }

    #[test]
    fn a_forecast_rests_on_the_closest_kin_that_has_run_to_its_end() {
        let mut books = Books::new(Time(0), HALF_LIFE);
        let mut preempted = record(2, "lab", 0, Some(1000));
        preempted.end.iter_mut().for_each(|end| end.state = TaskState::Preempted);
        let mut large = record(3, "lab", 0, Some(300_000));
        large.gang = Some(2);
        let mut others = record(4, "lab", 0, Some(800_000));
        others.owner = "bob".parse().unwrap();
        for record in [record(1, "lab", 0, Some(100_000)), preempted, large, others] {
            books.enter(&record);
        }
        let mut times = books.run_times().clone();
        assert!(times.refresh() && !times.refresh());
        let mean = |user: &str, gang| {
            let kin = Kin::of(&user.parse().unwrap(), &record(0, "lab", 0, None).resources, gang);
            (times.forecast(&kin).unwrap().mean().as_millis() + 500) / 1000
        };
        let asked = [("ann", None), ("ann", Some(2)), ("ann", Some(9)), ("cy", None)];
        assert_eq!(asked.map(|(user, gang)| mean(user, gang)), [100, 300, 200, 400]);
    }
}
