//! Limits and guarantees: how much more a role may take.

use std::collections::BTreeMap;

use bus_schema::internal::{RoleTable, Usage};
use bus_schema::{Kind, ResourceSpec, Resources, RoleName};

#[derive(Debug, Clone, Default)]
struct Account {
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
    /// The role whose limit it is, or `None` for the guarantees of others.
    pub scope: Option<RoleName>,
    pub kind: Kind<'a>,
    pub room: u64,
}

/// An account for each role that has a limit or a guarantee. Usage elsewhere counts in the nearest above.
#[derive(Debug, Clone, Default)]
pub struct Quotas {
    accounts: BTreeMap<RoleName, Account>,
    cluster: Account,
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
            quotas.change(
                role,
                &Usage::default(),
                &Usage { all: Resources::default(), firm: guarantee.clone() },
            );
            quotas.accounts.insert(
                role.clone(),
                Account { limit: settings.limit.clone(), guarantee, ..Account::default() },
            );
        }
        quotas
    }

    pub fn is_empty(&self) -> bool {
        self.accounts.is_empty()
    }

    /// The accounts that a role counts in, nearest first.
    fn above(&self, role: &RoleName) -> impl Iterator<Item = (&RoleName, &Account)> {
        let start = (!self.is_empty()).then(|| role.clone());
        std::iter::successors(start, RoleName::parent)
            .filter_map(|role| self.accounts.get_key_value(&role))
    }

    pub fn change(&mut self, role: &RoleName, less: &Usage, more: &Usage) {
        let (mut old_claim, mut new_claim) = (less.firm.clone(), more.firm.clone());
        let mut apply = |account: &mut Account| {
            let before = account.claim();
            account.all += &more.all;
            account.all -= &less.all;
            account.claims += &new_claim;
            account.claims -= &old_claim;
            (old_claim, new_claim) = (before, account.claim());
        };
        for role in std::iter::successors(Some(role.clone()), RoleName::parent) {
            self.accounts.get_mut(&role).map(&mut apply);
        }
        apply(&mut self.cluster);
    }

    /// Whether offers to this role need the ledger's consent.
    pub fn governs(&self, role: &RoleName, preemptible: bool) -> bool {
        (!preemptible && !self.guaranteed.is_empty())
            || self.above(role).any(|(_, account)| !account.limit.is_empty())
    }

    pub fn limit(&self, role: &RoleName, kind: Kind<'_>) -> Option<u64> {
        self.accounts
            .get(role)?
            .limit
            .iter()
            .find(|&(limited, _)| limited == kind)
            .map(|(_, limit)| limit)
    }

    pub fn used(&self, role: &RoleName, kind: Kind<'_>) -> u64 {
        self.accounts.get(role).map_or(0, |account| account.all.get(kind))
    }

    fn own_unused_guarantee(&self, role: &RoleName, kind: Kind<'_>) -> u64 {
        let unused = |account: &Account| {
            account.guarantee.get(kind).saturating_sub(account.claims.get(kind))
        };
        self.above(role).map(|(_, account)| unused(account)).sum()
    }

    /// How much more of a kind `scope` lets this role take; `None` if it sets no bound.
    pub fn room(
        &self,
        scope: Option<&RoleName>,
        role: &RoleName,
        preemptible: bool,
        kind: Kind<'_>,
    ) -> Option<u64> {
        match scope {
            Some(limited) => {
                Some(self.limit(limited, kind)?.saturating_sub(self.used(limited, kind)))
            }
            None if preemptible || self.guaranteed.get(kind) == 0 => None,
            None => {
                let unclaimed = self.total.get(kind).saturating_sub(self.cluster.claims.get(kind));
                Some(unclaimed.saturating_add(self.own_unused_guarantee(role, kind)))
            }
        }
    }

    /// The limits above a role, and then the guarantees of others.
    pub fn scopes(&self, role: &RoleName) -> impl Iterator<Item = Option<&RoleName>> {
        self.above(role).map(|(name, _)| Some(name)).chain((!self.is_empty()).then_some(None))
    }

    pub fn obstacle<'a>(
        &self,
        role: &RoleName,
        preemptible: bool,
        wanted: &'a Resources,
    ) -> Option<Obstacle<'a>> {
        self.scopes(role).find_map(|scope| {
            wanted.iter().find_map(|(kind, amount)| {
                let room =
                    self.room(scope, role, preemptible, kind).filter(|&room| room < amount)?;
                Some(Obstacle { scope: scope.cloned(), kind, room })
            })
        })
    }

    /// How many tasks of a shape the role is still guaranteed, and by which role's guarantee.
    pub fn guaranteed_slots(&self, role: &RoleName, shape: &Resources) -> Option<(&RoleName, u64)> {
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
        role: &RoleName,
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
