//! What each role has used lately, and how that compares with its due.

use std::collections::BTreeMap;

use bus_schema::internal::{PastUse, ResourceSeconds};
use bus_schema::limits::MAX_QUANTITY;
use bus_schema::v1::RoleRow;
use bus_schema::{Kind, Milli, Resources, RoleName, Seconds};

/// `rows` holds every role of `past`, and those above them.
pub fn fill(rows: &mut BTreeMap<RoleName, RoleRow>, past: &PastUse, total: &Resources) {
    let mut sums: BTreeMap<RoleName, ResourceSeconds> = BTreeMap::new();
    for (role, _, used) in &past.rows {
        for role in std::iter::successors(Some(role.clone()), RoleName::parent) {
            sums.entry(role).or_default().add(used);
        }
    }
    // As in the allocators, a role is weighed by the resource of which it has used the largest part.
    let dominant = |role: &RoleName| {
        let used = sums.get(role).copied().unwrap_or_default();
        let kinds = ResourceSeconds::KINDS.into_iter().filter(|&kind| total.get(kind) > 0);
        kinds.map(|kind| used.get(kind) as f64 / total.get(kind) as f64).fold(0.0, f64::max)
    };
    let mut families: BTreeMap<Option<RoleName>, (f64, f64)> = BTreeMap::new();
    for (role, row) in rows.iter() {
        let (used, weight) = families.entry(role.parent()).or_default();
        *used += dominant(role);
        *weight += row.weight.0 as f64;
    }
    for (role, row) in rows {
        let used = sums.get(role).copied().unwrap_or_default();
        // Both are counted in thousandths.
        let seconds = |kind| Seconds::from_millis(used.get(kind).min(MAX_QUANTITY * 1000));
        row.past_cpu_secs = seconds(Kind::Cpus);
        row.past_gpu_secs = seconds(Kind::Gpus);
        let (all, weight) = families[&role.parent()];
        let standing = dominant(role) / all * weight / row.weight.0 as f64;
        row.standing = (all > 0.0).then(|| Milli((standing * 1000.0).round() as u64));
    }
}

#[cfg(test)]
mod tests {
    use bus_schema::internal::RoleTable;

    use super::*;

    #[test]
    fn a_role_stands_by_its_weight_among_its_siblings() {
        let mut table = RoleTable::default();
        table.roles.entry("a".parse().unwrap()).or_default().weight = Some(Milli::whole(3));
        let row = |(role, gpu_secs): (&str, u64)| {
            (
                role.parse().unwrap(),
                "ann".parse().unwrap(),
                ResourceSeconds([0, 0, gpu_secs * 1000, 0]),
            )
        };
        let rows = [("a/x", 30), ("a/y", 10), ("b", 40)].map(row).into();
        let total = Resources::new(Milli::ONE, 1).with_gpus(Milli::ONE);
        let rows =
            crate::roles::rows(&table, &total, Vec::new(), &PastUse { rows, ..PastUse::default() });
        let told = |row: &RoleRow| {
            format!(
                "{} {} {}",
                row.name,
                row.past_gpu_secs.as_millis() / 1000,
                row.standing.unwrap()
            )
        };
        let told: Vec<_> = rows.values().map(told).collect();
        assert_eq!(told, ["a 40 0.667", "a/x 30 1.5", "a/y 10 0.5", "b 40 2"]);
    }
}
