//! What the roles that have a limit or a guarantee are using.

use bus_schema::internal::{RoleTable, Usage};
use bus_schema::{Kind, ResourceSpec, Resources, RoleName};

use crate::core::state::keys::{AccountKey, Nearest, Scope};
use crate::core::state::maps::Lookup;

#[derive(Debug, Clone, Default)]
pub struct Account {
    pub parent: Nearest,
    pub limit: ResourceSpec,
    pub guarantee: Resources,
    pub all: Resources,
    /// What work that cannot be preempted lays claim to beneath here: what it uses, and the
    /// guarantees of accounts beneath where those are more.
    pub claims: Resources,
}

impl Account {
    fn claim(&self) -> Resources {
        self.claims.plus(&self.guarantee.minus(&self.claims))
    }
}

/// An account for each role that has a limit or a guarantee. Usage elsewhere counts in the nearest above.
#[derive(Debug, Clone, Default)]
pub struct Quotas {
    /// In the order of their names.
    pub accounts: Vec<(RoleName, Account)>,
    pub keys: Lookup<String, AccountKey>,
    /// As an account's, of the whole cluster.
    pub claims: Resources,
    pub guaranteed: Resources,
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
    pub fn above(&self, role: Nearest) -> impl Iterator<Item = &(RoleName, Account)> {
        self.lineage(role).map(|key| &self.accounts[key])
    }

    pub fn change(&mut self, role: Nearest, less: &Usage, more: &Usage) {
        let mut old_claim = less.firm.clone();
        let mut new_claim = more.firm.clone();
        let mut next = role;
        while let Some((_, account)) = next.map(|key| &mut self.accounts[key]) {
            let before = account.claim();
            account.all += &more.all;
            account.all -= &less.all;
            account.claims += &new_claim;
            account.claims -= &old_claim;
            old_claim = before;
            new_claim = account.claim();
            next = account.parent;
        }
        self.claims += &new_claim;
        self.claims -= &old_claim;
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

    /// The limits above a role, and then the guarantees of others.
    pub fn scopes(&self, role: Nearest) -> impl Iterator<Item = Scope> {
        self.lineage(role).map(Some).chain((!self.is_empty()).then_some(None))
    }
}
