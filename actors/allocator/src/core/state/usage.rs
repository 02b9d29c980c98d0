//! Who holds what, cluster-wide: this shard's own figures and the last that the others sent.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Index;

use bus_schema::internal::{Allocation, Capacity, Party, RoleTable, ShardId, Usage};
use bus_schema::{FrameworkId, Resources, RoleName, UserName};
use slab::Slab;

use crate::core::state::keys::{AccountKey, Nearest, NodeKey, TenantKey};
use crate::core::state::maps::Lookup;
use crate::core::state::quotas::Quotas;
use crate::core::state::shares::{Rules, Shares};

pub type UsageRow = (Party, Usage);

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

/// A [`Party`], with what it holds.
pub struct Tenant {
    pub role: RoleName,
    pub framework: FrameworkId,
    pub user: UserName,
    /// On this shard.
    pub own: Usage,
    pub node: NodeKey,
    pub account: Nearest,
    /// The requests, offers, launches and other shards' figures that refer to it.
    references: usize,
    /// `own` has changed since the last digest.
    unsent: bool,
}

impl Tenant {
    pub fn party(&self) -> Party {
        Party(self.role.clone(), self.framework.clone(), self.user.clone())
    }

    fn row(&self) -> UsageRow {
        (self.party(), self.own.clone())
    }
}

pub struct Accounts {
    pub table: RoleTable,
    pub shares: Shares,
    pub quotas: Quotas,
    /// The same quotas in an empty cluster.
    pub unused_quotas: Quotas,
    pub cluster: Capacity,
    tenants: Slab<Tenant>,
    keys: Lookup<Party, TenantKey>,
    others: BTreeMap<ShardId, BTreeMap<TenantKey, Usage>>,
    /// For the next digest: the tenants that have changed, and those that have gone.
    unsent: Vec<TenantKey>,
    gone: Vec<UsageRow>,
    /// Kept only while there are quotas: this shard's usage by role, the roles that have changed
    /// since the ledger was last told, and the limits under which something has changed.
    own_by_role: Lookup<RoleName, Usage>,
    pub changed_roles: BTreeSet<RoleName>,
    pub changed_limits: Vec<AccountKey>,
}

impl Index<TenantKey> for Accounts {
    type Output = Tenant;

    fn index(&self, key: TenantKey) -> &Tenant {
        &self.tenants[key]
    }
}

impl Accounts {
    pub fn new(rules: Rules) -> Self {
        Self {
            table: RoleTable::default(),
            shares: Shares::new(rules),
            quotas: Quotas::default(),
            unused_quotas: Quotas::default(),
            cluster: Capacity::default(),
            tenants: Slab::new(),
            keys: Lookup::default(),
            others: BTreeMap::new(),
            unsent: Vec::new(),
            gone: Vec::new(),
            own_by_role: Lookup::default(),
            changed_roles: BTreeSet::new(),
            changed_limits: Vec::new(),
        }
    }

    /// The key is good until it is given to [`Self::let_go`].
    pub fn tenant(&mut self, party: &Party) -> TenantKey {
        let Party(role, framework, user) = party;
        let key = *self.keys.or_insert_with(party.clone(), || {
            self.tenants.insert(Tenant {
                role: role.clone(),
                framework: framework.clone(),
                user: user.clone(),
                own: Usage::default(),
                node: self.shares.pin(party),
                account: self.quotas.nearest(role),
                references: 0,
                unsent: false,
            })
        });
        self.keep(key)
    }

    /// Makes a key good for one more [`Self::let_go`].
    pub fn keep(&mut self, key: TenantKey) -> TenantKey {
        self.tenants[key].references += 1;
        key
    }

    pub fn let_go(&mut self, key: TenantKey) {
        self.tenants[key].references -= 1;
        if self.tenants[key].references == 0 {
            let tenant = self.tenants.remove(key);
            self.shares.unpin(tenant.node);
            self.gone.extend(tenant.unsent.then(|| tenant.row()));
            self.keys.remove(&Party(tenant.role, tenant.framework, tenant.user));
        }
    }

    /// Those that hold something on this shard.
    pub fn own(&self) -> impl Iterator<Item = &Tenant> {
        self.tenants.iter().map(|(_, tenant)| tenant).filter(|tenant| !tenant.own.all.is_empty())
    }

    /// What the tenants hold on the other shards.
    pub fn elsewhere(&self) -> impl Iterator<Item = (ShardId, &Tenant, &Usage)> {
        self.others.iter().flat_map(move |(&shard, rows)| {
            rows.iter().map(move |(&key, usage)| (shard, &self.tenants[key], usage))
        })
    }

    pub fn own_in_role(&self, role: &RoleName) -> Usage {
        self.own_by_role.get(role).cloned().unwrap_or_default()
    }

    pub fn charge(&mut self, key: TenantKey, resources: &Resources, preemptible: bool) {
        self.change_own(key, &Usage::default(), &usage_of(resources, preemptible));
    }

    /// As [`Self::tenant`], and charges it for the launch.
    pub fn charge_for(&mut self, launch: &Allocation) -> TenantKey {
        let Allocation { role, framework, owner, .. } = launch;
        let key = self.tenant(&Party(role.clone(), framework.clone(), owner.clone()));
        self.charge(key, &launch.resources, launch.preemptible);
        key
    }

    pub fn refund(&mut self, key: TenantKey, resources: &Resources, preemptible: bool) {
        self.change_own(key, &usage_of(resources, preemptible), &Usage::default());
    }

    fn change_own(&mut self, key: TenantKey, less: &Usage, more: &Usage) {
        let tenant = &mut self.tenants[key];
        apply(&mut tenant.own, less, more);
        if !std::mem::replace(&mut tenant.unsent, true) {
            self.unsent.push(key);
        }
        if !self.quotas.is_empty() {
            let usage = self.own_by_role.or_insert_with(tenant.role.clone(), Usage::default);
            apply(usage, less, more);
            if usage.all.is_empty() {
                self.own_by_role.remove(&tenant.role);
            }
            self.changed_roles.insert(tenant.role.clone());
        }
        self.change(key, less, more);
    }

    fn change(&mut self, key: TenantKey, less: &Usage, more: &Usage) {
        let Tenant { node, account, .. } = self.tenants[key];
        self.shares.change_usage(node, less, more);
        if !self.quotas.is_empty() {
            self.quotas.change(account, less, more);
            self.changed_limits.extend(self.quotas.scopes(account).flatten());
        }
    }

    pub fn own_rows(&self) -> Vec<UsageRow> {
        self.own().map(Tenant::row).collect()
    }

    /// Those that have changed since the last call. Of two for one tenant, the later holds.
    pub fn take_changed_rows(&mut self) -> Vec<UsageRow> {
        let mut rows = std::mem::take(&mut self.gone);
        for key in self.unsent.drain(..) {
            if let Some(tenant) = self.tenants.get_mut(key).filter(|tenant| tenant.unsent) {
                tenant.unsent = false;
                rows.push(tenant.row());
            }
        }
        rows
    }

    /// Takes another shard's figures. If they are `whole`, it holds nothing else.
    pub fn note_usage(&mut self, shard: ShardId, rows: Vec<UsageRow>, whole: bool) {
        let mut known = self.others.remove(&shard).unwrap_or_default();
        let none = Usage::default();
        let mut unlisted = if whole { std::mem::take(&mut known) } else { BTreeMap::new() };
        for (party, usage) in rows {
            let key = self.tenant(&party);
            let old = known.remove(&key).or_else(|| unlisted.remove(&key));
            if old.as_ref() != Some(&usage) {
                self.change(key, old.as_ref().unwrap_or(&none), &usage);
            }
            old.into_iter().for_each(|_| self.let_go(key));
            if usage == none {
                self.let_go(key);
            } else {
                known.insert(key, usage);
            }
        }
        for (key, usage) in unlisted {
            self.change(key, &usage, &none);
            self.let_go(key);
        }
        self.others.insert(shard, known);
    }

    pub fn adopt(&mut self, table: RoleTable) {
        self.unused_quotas = Quotas::new(&table, self.cluster.total.clone());
        self.quotas = self.unused_quotas.clone();
        (self.own_by_role, self.changed_roles, self.changed_limits) = Default::default();
        let none = Usage::default();
        for (_, tenant) in &mut self.tenants {
            tenant.account = self.quotas.nearest(&tenant.role);
            if !self.quotas.is_empty() && !tenant.own.all.is_empty() {
                self.quotas.change(tenant.account, &none, &tenant.own);
                let usage = self.own_by_role.or_insert_with(tenant.role.clone(), Usage::default);
                apply(usage, &none, &tenant.own);
            }
        }
        for (&key, usage) in self.others.values().flatten() {
            self.quotas.change(self.tenants[key].account, &none, usage);
        }
        self.shares.reconfigure(&self.cluster.total, Some(&table));
        self.table = table;
    }
}
