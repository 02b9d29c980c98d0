//! How many public requests this process has had and refused.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use bus_schema::subject;
use bus_schema::v1::Code;

static STATS: [Mutex<EndpointStats>; 3] = [const { Mutex::new(EndpointStats::NONE) }; 3];

/// A family of the subjects that servers answer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Endpoint {
    Calls,
    Cluster,
    Jobs,
}

#[derive(Debug, Clone)]
pub struct EndpointStats {
    pub requests: u64,
    pub refusals: u64,
    pub last_refusal: Option<Code>,
    /// From each request to its answer, summed.
    pub time: Duration,
}

impl EndpointStats {
    const NONE: Self = Self { requests: 0, refusals: 0, last_refusal: None, time: Duration::ZERO };
}

impl Endpoint {
    pub const ALL: [Self; 3] = [Self::Calls, Self::Cluster, Self::Jobs];

    pub fn name(self) -> &'static str {
        match self {
            Self::Calls => "calls",
            Self::Cluster => "cluster",
            Self::Jobs => "jobs",
        }
    }

    pub fn subject(self) -> &'static str {
        match self {
            Self::Calls => subject::CALLS,
            Self::Cluster => subject::CLUSTER_REQUESTS,
            Self::Jobs => subject::JOB_REQUESTS,
        }
    }

    pub fn stats(self) -> EndpointStats {
        self.lock().clone()
    }

    fn serves(self, subject: &str) -> bool {
        let mut tokens = subject.split('.');
        for part in self.subject().split('.') {
            match tokens.next() {
                Some(_) if part == ">" => return true,
                Some(token) if part == "*" || part == token => {}
                _ => return false,
            }
        }
        tokens.next().is_none()
    }

    fn lock(self) -> MutexGuard<'static, EndpointStats> {
        STATS[self as usize].lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Goes with a request to whoever answers it.
#[derive(Debug, Clone, Default)]
pub(crate) struct Receipt(Option<(Endpoint, Instant)>);

impl Receipt {
    /// Counts a request, if it is for an endpoint.
    pub(crate) fn issue(subject: &str) -> Self {
        let endpoint = Endpoint::ALL.into_iter().find(|it| it.serves(subject));
        Self(endpoint.inspect(|it| it.lock().requests += 1).map(|it| (it, Instant::now())))
    }

    pub(crate) fn answered(&self) {
        if let Some((endpoint, since)) = self.0 {
            endpoint.lock().time += since.elapsed();
        }
    }

    pub(crate) fn refused(&self, code: &Code) {
        self.answered();
        if let Some((endpoint, _)) = self.0 {
            let mut stats = endpoint.lock();
            stats.refusals += 1;
            stats.last_refusal = Some(code.clone());
        }
    }
}
