//! Who holds what, cluster-wide: this shard's own figures and the last that the others sent.

use std::collections::BTreeMap;

use bus_schema::internal::{Capacity, Digest, RoleTable, Usage};
use bus_schema::{FrameworkId, Resources, RoleName};

use super::quota::Quotas;
use super::shares::Shares;

pub fn usage_of(resources: &Resources, preemptible: bool) -> Usage {
    Usage {
        all: resources.clone(),
        firm: if preemptible { Resources::default() } else { resources.clone() },
    }
}

pub fn apply(usage: &mut Usage, less: &Usage, more: &Usage) {
    usage.all += &more.all;
    usage.all -= &less.all;
    usage.firm += &more.firm;
    usage.firm -= &less.firm;
}

#[derive(Default)]
pub struct Accounts {
    pub table: RoleTable,
    pub shares: Shares,
    pub quotas: Quotas,
    /// The same quotas in an empty cluster.
    pub unused_quotas: Quotas,
    pub own: BTreeMap<(RoleName, FrameworkId), Usage>,
    /// Rises with each change in `own`.
    pub edition: u64,
    pub cluster: Capacity,
}

impl Accounts {
    pub fn charge(
        &mut self,
        role: &RoleName,
        framework: &FrameworkId,
        resources: &Resources,
        preemptible: bool,
    ) {
        self.change_own(role, framework, &Usage::default(), &usage_of(resources, preemptible));
    }

    pub fn refund(
        &mut self,
        role: &RoleName,
        framework: &FrameworkId,
        resources: &Resources,
        preemptible: bool,
    ) {
        self.change_own(role, framework, &usage_of(resources, preemptible), &Usage::default());
    }

    fn change_own(&mut self, role: &RoleName, framework: &FrameworkId, less: &Usage, more: &Usage) {
        let key = (role.clone(), framework.clone());
        let usage = self.own.entry(key.clone()).or_default();
        apply(usage, less, more);
        if usage.all.is_empty() {
            self.own.remove(&key);
        }
        self.edition += 1;
        self.change(role, framework, less, more);
    }

    fn change(&mut self, role: &RoleName, framework: &FrameworkId, less: &Usage, more: &Usage) {
        self.shares.change_usage(role, framework, &less.all, &more.all);
        if !self.quotas.is_empty() {
            self.quotas.change(role, less, more);
        }
    }

    pub fn replace_digest(&mut self, old: Option<&Digest>, new: &Digest) {
        let none = Usage::default();
        let mut changes: BTreeMap<_, (&Usage, &Usage)> = BTreeMap::new();
        for (role, framework, usage) in old.iter().flat_map(|digest| &digest.usage) {
            changes.insert((role, framework), (usage, &none));
        }
        for (role, framework, usage) in &new.usage {
            changes.entry((role, framework)).or_insert((&none, &none)).1 = usage;
        }
        for ((role, framework), (less, more)) in
            changes.into_iter().filter(|(_, (less, more))| less != more)
        {
            self.change(role, framework, less, more);
        }
    }

    pub fn adopt<'a>(&mut self, table: RoleTable, peers: impl Iterator<Item = &'a Digest>) {
        self.unused_quotas = Quotas::new(&table, self.cluster.total.clone());
        self.quotas = self.unused_quotas.clone();
        for ((role, _), usage) in &self.own {
            self.quotas.change(role, &Usage::default(), usage);
        }
        for (role, _, usage) in peers.flat_map(|digest| &digest.usage) {
            self.quotas.change(role, &Usage::default(), usage);
        }
        self.shares.reconfigure(&self.cluster.total, Some(&table));
        self.table = table;
    }
}
