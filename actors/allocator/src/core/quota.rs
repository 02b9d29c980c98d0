//! Limits and guarantees: how much more a role may take.

use std::collections::BTreeMap;

use bus_schema::internal::{RoleTable, Usage};
use bus_schema::{Kind, ResourceSpec, Resources, RoleName};

use super::maps::Lookup;

pub type AccountKey = usize;
/// The account that a role counts in first: its own, or the nearest above.
pub type Nearest = Option<AccountKey>;
/// An account's limit, or with `None` the guarantees of others.
pub type Scope = Option<AccountKey>;

#[derive(Debug, Clone, Default)]
struct Account {
    parent: Nearest,
    limit: ResourceSpec,
    guarantee: Resources,
    all: Resources,
    /// What work that cannot be preempted lays claim to beneath here: what it uses, and the
    /// guarantees of accounts beneath where those are more.
    claims: Resources,
}

impl Account {
    fn claim(&self) -> Resources {
        self.claims.plus(&self.guarantee.minus(&self.claims))
    }
}

/// Why a role may not take an amount.
#[derive(Debug, Clone, PartialEq)]
pub struct Obstacle<'a> {
    pub scope: Scope,
    pub kind: Kind<'a>,
    pub room: u64,
}

/// An account for each role that has a limit or a guarantee. Usage elsewhere counts in the nearest above.
#[derive(Debug, Clone, Default)]
pub struct Quotas {
    /// In the order of their names.
    accounts: Vec<(RoleName, Account)>,
    keys: Lookup<String, AccountKey>,
    /// As an account's, of the whole cluster.
    claims: Resources,
    guaranteed: Resources,
    pub total: Resources,
}

impl Quotas {
    pub fn new(table: &RoleTable, total: Resources) -> Self {
        let mut quotas = Self { total, ..Self::default() };
        // Parents sort before their children, so each guarantee is passed up through finished accounts.
        for (role, settings) in &table.roles {
            if settings.limit.is_empty() && settings.guarantee.is_empty() {
                continue;
            }
            let guarantee = settings.guarantee.over(Resources::default());
            quotas.guaranteed += &guarantee;
            let parent = quotas.nearest(role);
            let claim = Usage { all: Resources::default(), firm: guarantee.clone() };
            quotas.change(parent, &Usage::default(), &claim);
            let account =
                Account { parent, limit: settings.limit.clone(), guarantee, ..Account::default() };
            quotas.keys.insert(role.to_string(), quotas.accounts.len());
            quotas.accounts.push((role.clone(), account));
        }
        quotas
    }

    pub fn is_empty(&self) -> bool {
        self.accounts.is_empty()
    }

    pub fn nearest(&self, role: &RoleName) -> Nearest {
        let start = (!self.is_empty()).then_some(role.as_str());
        std::iter::successors(start, |role| Some(role.rsplit_once('/')?.0))
            .find_map(|role| self.keys.get(role).copied())
    }

    pub fn name(&self, key: AccountKey) -> &RoleName {
        &self.accounts[key].0
    }

    fn lineage(&self, role: Nearest) -> impl Iterator<Item = AccountKey> {
        std::iter::successors(role, |&key| self.accounts[key].1.parent)
    }

    /// The accounts that a role counts in, nearest first.
    fn above(&self, role: Nearest) -> impl Iterator<Item = &(RoleName, Account)> {
        self.lineage(role).map(|key| &self.accounts[key])
    }

    pub fn change(&mut self, role: Nearest, less: &Usage, more: &Usage) {
        let (mut old_claim, mut new_claim) = (less.firm.clone(), more.firm.clone());
        let mut next = role;
        while let Some((_, account)) = next.map(|key| &mut self.accounts[key]) {
            let before = account.claim();
            account.all += &more.all;
            account.all -= &less.all;
            account.claims += &new_claim;
            account.claims -= &old_claim;
            (old_claim, new_claim, next) = (before, account.claim(), account.parent);
        }
        self.claims += &new_claim;
        self.claims -= &old_claim;
    }

    /// Whether offers to this role need the ledger's consent.
    pub fn governs(&self, role: Nearest, preemptible: bool) -> bool {
        (!preemptible && !self.guaranteed.is_empty())
            || self.above(role).any(|(_, account)| !account.limit.is_empty())
    }

    pub fn limit(&self, key: AccountKey, kind: Kind<'_>) -> Option<u64> {
        let limit = &self.accounts[key].1.limit;
        match kind {
            Kind::Cpus => limit.cpus.map(|cpus| cpus.0),
            Kind::Mem => limit.mem_mib,
            _ => limit.iter().find(|&(limited, _)| limited == kind).map(|(_, limit)| limit),
        }
    }

    pub fn used(&self, key: AccountKey, kind: Kind<'_>) -> u64 {
        self.accounts[key].1.all.get(kind)
    }

    fn own_unused_guarantee(&self, role: Nearest, kind: Kind<'_>) -> u64 {
        let unused = |account: &Account| {
            account.guarantee.get(kind).saturating_sub(account.claims.get(kind))
        };
        self.above(role).map(|(_, account)| unused(account)).sum()
    }

    /// What is left beside all guarantees; `None` if nobody is guaranteed this kind.
    pub fn unclaimed(&self, kind: Kind<'_>) -> Option<u64> {
        (self.guaranteed.get(kind) > 0)
            .then(|| self.total.get(kind).saturating_sub(self.claims.get(kind)))
    }

    /// How much more of a kind `scope` lets this role take; `None` if it sets no bound.
    pub fn room(
        &self,
        scope: Scope,
        role: Nearest,
        preemptible: bool,
        kind: Kind<'_>,
    ) -> Option<u64> {
        match scope {
            Some(limited) => {
                Some(self.limit(limited, kind)?.saturating_sub(self.used(limited, kind)))
            }
            None if preemptible => None,
            None => {
                Some(self.unclaimed(kind)?.saturating_add(self.own_unused_guarantee(role, kind)))
            }
        }
    }

    /// The limits above a role, and then the guarantees of others.
    pub fn scopes(&self, role: Nearest) -> impl Iterator<Item = Scope> {
        self.lineage(role).map(Some).chain((!self.is_empty()).then_some(None))
    }

    pub fn obstacle<'a>(
        &self,
        role: Nearest,
        preemptible: bool,
        wanted: &'a Resources,
    ) -> Option<Obstacle<'a>> {
        self.scopes(role).find_map(|scope| {
            wanted.iter().find_map(|(kind, amount)| {
                let room =
                    self.room(scope, role, preemptible, kind).filter(|&room| room < amount)?;
                Some(Obstacle { scope, kind, room })
            })
        })
    }

    /// How many tasks of a shape the role is still guaranteed, and by which role's guarantee.
    pub fn guaranteed_slots(&self, role: Nearest, shape: &Resources) -> Option<(&RoleName, u64)> {
        self.above(role).find_map(|(name, account)| {
            let promised = shape.iter().filter(|&(kind, _)| account.guarantee.get(kind) > 0);
            let unused = account.guarantee.minus(&account.all);
            let slots = promised.map(|(kind, amount)| unused.get(kind) / amount).min()?;
            (slots > 0).then_some((name, slots))
        })
    }

    /// Whether a task of `role` runs within a guarantee that `claimant` has no part in, and so has
    /// borrowed nothing from it, once what is `leaving` each role has gone.
    pub fn is_covered(
        &self,
        role: Nearest,
        task: &Resources,
        claimant: &RoleName,
        leaving: &BTreeMap<RoleName, Resources>,
    ) -> bool {
        self.above(role).filter(|(name, _)| !claimant.is_within(name)).any(|(name, account)| {
            let mut staying = account.all.clone();
            leaving
                .iter()
                .filter(|(role, _)| role.is_within(name))
                .for_each(|(_, gone)| staying -= gone);
            let mut promised = task
                .iter()
                .map(|(kind, _)| kind)
                .filter(|&kind| account.guarantee.get(kind) > 0)
                .peekable();
            promised.peek().is_some()
                && promised.all(|kind| staying.get(kind) <= account.guarantee.get(kind))
        })
    }

    /// The guarantees of a kind that `role` has no part in and that are not used up: whose, how much
    /// is unused, and of how much.
    pub fn unused_by_others(&self, role: &RoleName, kind: Kind<'_>) -> Vec<(&RoleName, u64, u64)> {
        let others = self.accounts.iter().filter(|(name, _)| !role.is_within(name));
        let amounts = others.map(|(name, account)| {
            let promised = account.guarantee.get(kind);
            (name, promised.saturating_sub(account.claims.get(kind)), promised)
        });
        amounts.filter(|&(_, unused, _)| unused > 0).collect()
    }
}
