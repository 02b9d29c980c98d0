//! Forecasts how long a task will run, from the last that ended of its user and size.

use std::collections::{BTreeMap, VecDeque};

use bus_schema::internal::{Forecast, Time};
use bus_schema::{Milli, Resources, UserName};
use serde::{Deserialize, Serialize};

use crate::Record;

const RUNS_KEPT: usize = 30;
/// They all fit one stored value. Those that have had no run for longest make way.
const MAX_KINDS: usize = 1000;

/// The tasks that are taken to be alike. The fewer parts it names, the more tasks it covers.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Kin {
    All,
    User(UserName),
    /// With the GPUs of the whole gang or, for work without any, its CPUs.
    Size {
        user: UserName,
        gpus: Milli,
        cpus: Milli,
    },
}

impl Kin {
    /// From the closest to the widest.
    pub fn of(user: &UserName, resources: &Resources, gang: Option<u32>) -> [Self; 3] {
        let whole = |amount: Milli| Milli(amount.0.saturating_mul(gang.unwrap_or(1).into()));
        let cpus = if resources.gpus > Milli::ZERO { Milli::ZERO } else { whole(resources.cpus) };
        let size = Self::Size { user: user.clone(), gpus: whole(resources.gpus), cpus };
        [size, Self::User(user.clone()), Self::All]
    }

    fn user(&self) -> Option<&UserName> {
        match self {
            Self::All => None,
            Self::User(user) | Self::Size { user, .. } => Some(user),
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
struct Runs {
    /// In seconds, oldest first.
    latest: VecDeque<u32>,
    last_at: Time,
    /// As of the last [`RunTimes::refresh`].
    forecast: Option<Forecast>,
    is_stale: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "Vec<(Kin, Runs)>", into = "Vec<(Kin, Runs)>")]
pub struct RunTimes(BTreeMap<Kin, Runs>);

impl From<Vec<(Kin, Runs)>> for RunTimes {
    fn from(kinds: Vec<(Kin, Runs)>) -> Self {
        Self(kinds.into_iter().collect())
    }
}

impl From<RunTimes> for Vec<(Kin, Runs)> {
    fn from(times: RunTimes) -> Self {
        times.0.into_iter().collect()
    }
}

impl RunTimes {
    pub fn learn(&mut self, record: &Record) {
        let Some(ran) = record.whole_run() else { return };
        for kin in Kin::of(&record.owner, &record.resources, record.gang) {
            let runs = self.0.entry(kin).or_default();
            runs.latest.push_back(u32::try_from(ran.as_millis() / 1000).unwrap_or(u32::MAX));
            if runs.latest.len() > RUNS_KEPT {
                runs.latest.pop_front();
            }
            runs.last_at = record.started_at_ms + ran;
            runs.is_stale = true;
        }
        while self.0.len() > MAX_KINDS {
            let oldest = self.0.iter().min_by_key(|(_, runs)| runs.last_at).map(|it| it.0.clone());
            oldest.map(|kin| self.0.remove(&kin));
        }
    }

    /// Forecasts change only here, so that like requests always have the same. Tells whether any has.
    pub fn refresh(&mut self) -> bool {
        let mut has_changed = false;
        for runs in self.0.values_mut().filter(|runs| runs.is_stale) {
            let new = Forecast::of(runs.latest.iter().copied());
            has_changed |= std::mem::replace(&mut runs.forecast, new) != new;
            runs.is_stale = false;
        }
        has_changed
    }

    pub fn forecast(&self, kin: &[Kin]) -> Option<Forecast> {
        kin.iter().find_map(|kin| self.0.get(kin)?.forecast)
    }

    /// All that forecasts for this user's tasks rest on.
    pub(crate) fn of_user(&self, user: &UserName) -> Self {
        let own = self.0.iter().filter(|(kin, _)| kin.user().is_none_or(|it| it == user));
        Self(own.map(|(kin, runs)| (kin.clone(), runs.clone())).collect())
    }
}
