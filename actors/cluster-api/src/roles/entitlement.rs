//! What each role would get, were every role that holds or waits to want all that it may have.

use std::collections::{BTreeMap, BTreeSet};

use bus_schema::v1::RoleRow;
use bus_schema::{Kind, Milli, ResourceSpec, Resources, RoleName};

/// One party's claim on one resource.
#[derive(Debug, Clone, Copy)]
struct Claim {
    weight: Milli,
    least: u64,
    most: u64,
}

/// A role's own frameworks stand as one child beside its sub-roles.
const OWN_FRAMEWORKS: Claim = Claim { weight: Milli::ONE, least: 0, most: u64::MAX };
/// Fine enough that rounding a level loses less than one unit at any weight.
const LEVEL_BITS: u32 = 50;

/// `rows` holds the parent of each of its roles. `contenders` hold or wait, in that very role.
pub fn fill(
    rows: &mut BTreeMap<RoleName, RoleRow>,
    contenders: &BTreeSet<RoleName>,
    total: &Resources,
) {
    for (kind, amount) in total.iter().filter(|&(kind, _)| kind != Kind::Ports) {
        let mut pools = BTreeMap::from([(None, amount)]);
        // A parent sorts before its children, so its pool is known when their turn comes.
        for (parent, children) in claims(rows, contenders, kind) {
            let own = parent.as_ref().filter(|it| contenders.contains(it)).map(|_| OWN_FRAMEWORKS);
            let claims: Vec<_> = children.iter().map(|&(_, claim)| claim).chain(own).collect();
            let parts = divide(pools.get(&parent).copied().unwrap_or(0), &claims);
            for ((role, _), part) in children.into_iter().zip(parts) {
                if let Some(row) = rows.get_mut(&role) {
                    row.entitlement.set(kind, part);
                }
                pools.insert(Some(role), part);
            }
        }
    }
}

/// By parent. A role that does not contend claims only what is guaranteed, there or beneath.
fn claims(
    rows: &BTreeMap<RoleName, RoleRow>,
    contenders: &BTreeSet<RoleName>,
    kind: Kind<'_>,
) -> BTreeMap<Option<RoleName>, Vec<(RoleName, Claim)>> {
    let named = |spec: &ResourceSpec| spec.iter().find(|it| it.0 == kind).map(|it| it.1);
    let mut families: BTreeMap<_, Vec<(RoleName, Claim)>> = BTreeMap::new();
    for (role, row) in rows.iter().rev() {
        let children = families.get(&Some(role.clone())).map_or(&[][..], Vec::as_slice);
        let sum = |of: fn(&Claim) -> u64| {
            children.iter().fold(0u64, |sum, (_, claim)| sum.saturating_add(of(claim)))
        };
        let limit = named(&row.limit).unwrap_or(u64::MAX);
        let least = sum(|it| it.least).max(named(&row.guarantee).unwrap_or(0)).min(limit);
        let wanted = if contenders.contains(role) { u64::MAX } else { sum(|it| it.most) };
        let claim = Claim { weight: row.weight, least, most: wanted.clamp(least, limit) };
        families.entry(role.parent()).or_default().push((role.clone(), claim));
    }
    families
}

/// Raises all parts in step with their weights, each within its bounds, until the pool is used up.
fn divide(pool: u64, claims: &[Claim]) -> Vec<u64> {
    let parts = |level: u128| {
        claims.iter().map(move |claim| {
            let part = level.saturating_mul(claim.weight.0.into()) >> LEVEL_BITS;
            u64::try_from(part).unwrap_or(u64::MAX).clamp(claim.least, claim.most).min(pool)
        })
    };
    let fits = |level| parts(level).map(u128::from).sum::<u128>() <= pool.into();
    let bits = (0..LEVEL_BITS + u64::BITS - pool.leading_zeros()).rev();
    parts(bits.fold(0, |level, bit| if fits(level | 1 << bit) { level | 1 << bit } else { level }))
        .collect()
}

#[cfg(test)]
mod tests {
    use bus_schema::internal::{RoleTable, RoleUse};
    use bus_schema::v1::RoleSettings;

    use super::*;

    /// Of 24 GPUs. Each role comes with its weight, guarantee, limit and whether it contends.
    fn gpus(roles: &[(&str, u64, u64, u64, bool)]) -> String {
        let (mut table, mut uses) = (RoleTable::default(), Vec::new());
        for &(name, weight, guarantee, limit, contends) in roles {
            let (role, mut settings) = (name.parse::<RoleName>().unwrap(), RoleSettings::new());
            settings.weight = Some(Milli::whole(weight));
            settings.guarantee.gpus = Some(Milli::whole(guarantee));
            settings.limit.gpus = Some(Milli::whole(limit));
            table.roles.insert(role.clone(), settings);
            let (used, offered) = Default::default();
            uses.extend(contends.then_some(RoleUse { role, used, offered }));
        }
        let total = Resources::new(Milli::whole(96), 1024).with_gpus(Milli::whole(24));
        let rows = crate::roles::rows(&table, &total, uses, &Default::default()).into_values();
        rows.map(|row| format!("{}={}", row.name, row.entitlement.gpus))
            .collect::<Vec<_>>()
            .join(" ")
    }

    #[test]
    fn contenders_divide_by_weight() {
        let roles = [("a", 2, 0, 99, true), ("b", 1, 0, 99, true), ("c", 5, 0, 99, false)];
        assert_eq!(gpus(&roles), "a=16 b=8 c=0");
    }

    #[test]
    fn guarantees_and_limits_come_before_weights() {
        assert_eq!(gpus(&[("a", 1, 0, 4, true), ("b", 1, 0, 99, true)]), "a=4 b=20");
        assert_eq!(gpus(&[("a", 1, 18, 99, true), ("b", 9, 0, 99, true)]), "a=18 b=6");
        assert_eq!(gpus(&[("a", 1, 6, 99, false), ("b", 1, 0, 99, true)]), "a=6 b=18");
        assert_eq!(gpus(&[("a", 1, 50, 99, true), ("b", 1, 0, 99, true)]), "a=24 b=0");
    }

    #[test]
    fn sub_roles_divide_their_parents_part_with_its_own_frameworks() {
        let roles = [("a", 1, 0, 99, true), ("a/x", 2, 0, 99, true), ("a-b", 1, 0, 99, true)];
        assert_eq!(gpus(&roles), "a=12 a-b=12 a/x=8");
        assert_eq!(gpus(&[("a/x", 1, 0, 2, true), ("b", 1, 0, 99, true)]), "a=2 a/x=2 b=22");
    }
}
