//! Role settings, and the listing of roles.

mod entitlement;
mod standing;

use std::collections::BTreeMap;

use bus_schema::internal::{PastUse, RoleTable, RoleUse};
use bus_schema::limits::MAX_ROLE_SETTINGS;
use bus_schema::v1::{Code, Problem, RoleRow, RoleSettings, SetRole};
use bus_schema::{Kind, Milli, Resources, RoleName, Seconds};

/// The table with one role changed, and that role's new settings.
pub fn set_role(table: &RoleTable, change: SetRole) -> Result<(RoleTable, RoleSettings), Problem> {
    let mut settings = table.roles.get(&change.name).cloned().unwrap_or_default();
    settings.weight = change.weight.or(settings.weight).filter(|&weight| weight != Milli::ONE);
    settings.guarantee = change.guarantee.unwrap_or(settings.guarantee);
    settings.limit = change.limit.unwrap_or(settings.limit);
    let time = |new: Option<Seconds>, old| new.or(old).filter(|&time| time > Seconds::new(0));
    settings.default_time_secs = time(change.default_time_secs, settings.default_time_secs);
    settings.max_time_secs = time(change.max_time_secs, settings.max_time_secs);
    settings.idle_gpu_timeout_secs =
        time(change.idle_gpu_timeout_secs, settings.idle_gpu_timeout_secs);
    settings.may_preempt = change.may_preempt.or(settings.may_preempt);
    settings.min_run_time_secs = change.min_run_time_secs.or(settings.min_run_time_secs);
    settings.max_priority = change.max_priority.or(settings.max_priority);
    if settings.max_priority.is_some_and(|most| most < 0) {
        let message = "a maximum priority cannot be below 0, at which no user outranks another";
        return Err(Problem::new(Code::BadRequest, message));
    }
    // Beneath another role, even these values override what that has set.
    if change.name.parent().is_none() {
        settings.may_preempt.take_if(|may| !*may);
        settings.min_run_time_secs.take_if(|least| least.as_millis() == 0);
        settings.max_priority.take_if(|most| *most == 0);
    }
    if let Some((default, most)) = settings
        .default_time_secs
        .zip(settings.max_time_secs)
        .filter(|(default, most)| default > most)
    {
        let message = format!(
            "role {} would have a default time limit of {default} and a maximum of {most}: change both at once",
            change.name
        );
        return Err(Problem::new(Code::BadRequest, message));
    }
    if settings.weight == Some(Milli::ZERO) {
        return Err(Problem::new(
            Code::BadRequest,
            "a weight must be above 0: to keep a role from running, give it the limit cpus=0",
        ));
    }
    let guarantee = settings.guarantee.over(Resources::default());
    if let Some((kind, limit)) =
        settings.limit.iter().find(|&(kind, limit)| guarantee.get(kind) > limit)
    {
        let (guaranteed, limit) = (kind.describe(guarantee.get(kind)), kind.number(limit));
        let message = format!(
            "role {} would be guaranteed {guaranteed} and limited to {limit}: change both at once",
            change.name
        );
        return Err(Problem::new(Code::BadRequest, message));
    }
    let mut table = RoleTable { revision: table.revision + 1, ..table.clone() };
    if settings == RoleSettings::default() {
        table.roles.remove(&change.name);
    } else {
        table.roles.insert(change.name, settings.clone());
    }
    if table.roles.len() > MAX_ROLE_SETTINGS {
        return Err(Problem::new(
            Code::TooLarge,
            format!("{MAX_ROLE_SETTINGS} roles have settings already: clear some first"),
        ));
    }
    Ok((table, settings))
}

pub fn set_half_life(table: &RoleTable, half_life: Seconds) -> Result<RoleTable, Problem> {
    const SHORTEST: Seconds = Seconds::new(60);
    const LONGEST: Seconds = Seconds::new(365 * 86_400);
    if half_life.as_millis() > 0 && !(SHORTEST..=LONGEST).contains(&half_life) {
        let message = format!(
            "a half-life must be from {SHORTEST} to {LONGEST}, or 0 to leave past use aside, and not {half_life}"
        );
        return Err(Problem::new(Code::BadRequest, message));
    }
    Ok(RoleTable { revision: table.revision + 1, half_life: Some(half_life), ..table.clone() })
}

/// The warning for guarantees that add up to more than the cluster has.
pub fn overpromise(table: &RoleTable, total: &Resources) -> Option<Problem> {
    let guaranteed = |role: &RoleName| {
        table.roles.get(role).is_some_and(|settings| !settings.guarantee.is_empty())
    };
    let mut promised = Resources::default();
    for (role, settings) in &table.roles {
        if !std::iter::successors(role.parent(), RoleName::parent).any(|above| guaranteed(&above)) {
            promised += &settings.guarantee.over(Resources::default());
        }
    }
    let kind = promised.shortage_in(total)?;
    let (promised, total) = (kind.describe(promised.get(kind)), kind.number(total.get(kind)));
    let message = format!(
        "guarantees now add up to {promised} and the cluster has {total}, so other roles get that only for preemptible work"
    );
    Some(Problem::new(Code::NeverFits, message))
}

/// Every role that has settings, holds something, waits or has past use, and the roles above those.
pub fn rows(
    table: &RoleTable,
    total: &Resources,
    uses: Vec<RoleUse>,
    past: &PastUse,
) -> BTreeMap<RoleName, RoleRow> {
    let unused = |role: &RoleName| RoleUse {
        role: role.clone(),
        used: Resources::default(),
        offered: Resources::default(),
    };
    let contenders = uses.iter().map(|it| it.role.clone()).collect();
    let mut rows = BTreeMap::new();
    let known = table.roles.keys().chain(past.rows.iter().map(|(role, ..)| role));
    for RoleUse { role, used, offered } in known.map(unused).chain(uses) {
        for role in std::iter::successors(Some(role), RoleName::parent) {
            let row = rows.entry(role.clone()).or_insert_with(|| RoleRow::new(role, Milli::ONE));
            row.used += &used;
            row.offered += &offered;
        }
    }
    for (role, row) in &mut rows {
        let settings = table.roles.get(role).cloned().unwrap_or_default();
        row.weight = settings.weight.unwrap_or(Milli::ONE);
        row.guarantee = settings.guarantee;
        row.limit = settings.limit;
        row.default_time_secs = settings.default_time_secs;
        row.max_time_secs = settings.max_time_secs;
        row.may_preempt = table.preempts_after(role).is_some();
        row.min_run_time_secs = table.preempts_after(role).unwrap_or_default();
        row.max_priority = table.max_priority(role);
        row.idle_gpu_timeout_secs = table.idle_gpu_timeout(role);
        let shared = row.used.iter().filter(|&(kind, _)| kind != Kind::Ports);
        let parts = shared.filter_map(|(kind, used)| {
            used.saturating_mul(Milli::ONE.0).checked_div(total.get(kind))
        });
        row.share = Milli(parts.max().unwrap_or(0));
    }
    entitlement::fill(&mut rows, &contenders, total);
    standing::fill(&mut rows, past, total);
    rows
}
