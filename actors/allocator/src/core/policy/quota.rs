//! Limits and guarantees: how much more a role may take.

use std::collections::BTreeMap;

use bus_schema::{Kind, Resources, RoleName};

use crate::core::state::keys::{Nearest, Scope};
use crate::core::state::quotas::{Account, Quotas};

/// Why a role may not take an amount.
#[derive(Debug, Clone, PartialEq)]
pub struct Obstacle<'a> {
    pub scope: Scope,
    pub kind: Kind<'a>,
    pub room: u64,
}

/// Whether offers to this role need the ledger's consent.
pub fn governs(quotas: &Quotas, role: Nearest, preemptible: bool) -> bool {
    (!preemptible && !quotas.guaranteed.is_empty())
        || quotas.above(role).any(|(_, account)| !account.limit.is_empty())
}

fn own_unused_guarantee(quotas: &Quotas, role: Nearest, kind: Kind<'_>) -> u64 {
    let unused =
        |account: &Account| account.guarantee.get(kind).saturating_sub(account.claims.get(kind));
    quotas.above(role).map(|(_, account)| unused(account)).sum()
}

/// What is left beside all guarantees; `None` if nobody is guaranteed this kind.
pub fn unclaimed(quotas: &Quotas, kind: Kind<'_>) -> Option<u64> {
    (quotas.guaranteed.get(kind) > 0)
        .then(|| quotas.total.get(kind).saturating_sub(quotas.claims.get(kind)))
}

/// How much more of a kind `scope` lets this role take; `None` if it sets no bound.
pub fn room(
    quotas: &Quotas,
    scope: Scope,
    role: Nearest,
    preemptible: bool,
    kind: Kind<'_>,
) -> Option<u64> {
    match scope {
        Some(limited) => {
            Some(quotas.limit(limited, kind)?.saturating_sub(quotas.used(limited, kind)))
        }
        None if preemptible => None,
        None => {
            Some(unclaimed(quotas, kind)?.saturating_add(own_unused_guarantee(quotas, role, kind)))
        }
    }
}

pub fn obstacle<'a>(
    quotas: &Quotas,
    role: Nearest,
    preemptible: bool,
    wanted: &'a Resources,
) -> Option<Obstacle<'a>> {
    quotas.scopes(role).find_map(|scope| {
        wanted.iter().find_map(|(kind, amount)| {
            let room =
                room(quotas, scope, role, preemptible, kind).filter(|&room| room < amount)?;
            Some(Obstacle { scope, kind, room })
        })
    })
}

/// How many tasks of a shape the role is still guaranteed, and by which role's guarantee.
pub fn guaranteed_slots<'a>(
    quotas: &'a Quotas,
    role: Nearest,
    shape: &Resources,
) -> Option<(&'a RoleName, u64)> {
    quotas.above(role).find_map(|(name, account)| {
        let promised = shape.iter().filter(|&(kind, _)| account.guarantee.get(kind) > 0);
        let unused = account.guarantee.minus(&account.all);
        let slots = promised.map(|(kind, amount)| unused.get(kind) / amount).min()?;
        (slots > 0).then_some((name, slots))
    })
}

/// Whether a task of `role` runs within a guarantee that `claimant` has no part in, and so has
/// borrowed nothing from it, once what is `leaving` each role has gone.
pub fn is_covered(
    quotas: &Quotas,
    role: Nearest,
    task: &Resources,
    claimant: &RoleName,
    leaving: &[&BTreeMap<RoleName, Resources>],
) -> bool {
    quotas.above(role).filter(|(name, _)| !claimant.is_within(name)).any(|(name, account)| {
        let mut staying = account.all.clone();
        leaving
            .iter()
            .flat_map(|part| part.iter())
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
pub fn unused_by_others<'a>(
    quotas: &'a Quotas,
    role: &RoleName,
    kind: Kind<'_>,
) -> Vec<(&'a RoleName, u64, u64)> {
    let others = quotas.accounts.iter().filter(|(name, _)| !role.is_within(name));
    let amounts = others.map(|(name, account)| {
        let promised = account.guarantee.get(kind);
        (name, promised.saturating_sub(account.claims.get(kind)), promised)
    });
    amounts.filter(|&(_, unused, _)| unused > 0).collect()
}
