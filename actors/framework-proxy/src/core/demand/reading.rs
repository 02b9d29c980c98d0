//! Reads and checks the wants of a `demand` call.

use std::collections::BTreeSet;

use bus_schema::internal::RoleTable;
use bus_schema::limits::{MAX_AVOIDED_AGENTS, MAX_GANG, MAX_WANTS};
use bus_schema::v1::{Code, Demanded, Problem, RejectedWant, Trouble, Want, image_problem};
use bus_schema::{Constraint, RoleName, Seconds, WantId, quote};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::Demand;
use crate::core::context::{Context, Outbox};
use crate::core::items::{Item, read_item};

/// As [`bus_schema::v1::Demand`], with each want left unread so that a bad one refuses only itself.
#[derive(Deserialize)]
pub struct RawDemand {
    #[serde(default)]
    wants: Vec<Box<RawValue>>,
    #[serde(default)]
    troubles: Vec<Trouble>,
}

pub fn check_want(want: &Want) -> Result<(), Problem> {
    let too_large = |message| Err(Problem::new(Code::TooLarge, message));
    want.placement().check()?;
    if let Some(problem) = want.placement().problem_outside_gang().filter(|_| !want.gang) {
        return Err(Problem::new(Code::BadRequest, problem));
    }
    if let Some(problem) = want.image.as_deref().and_then(image_problem) {
        return Err(Problem::new(Code::BadRequest, problem));
    }
    if want.urgent && want.preemptible == Some(true) {
        let message = "it is both urgent and preemptible: choose one";
        return Err(Problem::new(Code::BadRequest, message));
    }
    if want.avoid.len() > MAX_AVOIDED_AGENTS {
        let count = want.avoid.len();
        return too_large(format!("it avoids {count} agents and may avoid {MAX_AVOIDED_AGENTS}"));
    }
    if let Some(count) = want.count.filter(|&count| want.gang && count > MAX_GANG) {
        return too_large(format!("the gang has {count} members and may have {MAX_GANG}"));
    }
    Ok(())
}

/// What to say of a time limit that is longer than its role allows.
pub fn over_max_time(roles: &RoleTable, role: &RoleName, asked: Option<Seconds>) -> Option<String> {
    let (asked, (most, set_by)) =
        asked.zip(roles.max_time(role)).filter(|&(asked, (most, _))| asked > most)?;
    Some(format!("it asks for a time limit of {asked}, and role {set_by} allows at most {most}"))
}

pub fn check_urgency(roles: &RoleTable, role: &RoleName) -> Result<(), Problem> {
    let message = format!(
        "work in role {role} may not be urgent: an administrator can allow it with \
         `tender role set {role} --may-preempt true`"
    );
    roles.preempts_after(role).map(drop).ok_or_else(|| Problem::new(Code::NotPermitted, message))
}

fn check_rights(ctx: &Context, want: &Want, default_role: &RoleName) -> Result<(), Problem> {
    if want.user.as_ref().is_some_and(|user| *user != ctx.id.user && !ctx.id.is_batch()) {
        let message = format!("user {} may not want resources for another", ctx.id.user);
        return Err(Problem::new(Code::NotPermitted, message));
    }
    if want.waiting_since_ms.is_some() && !ctx.id.is_batch() {
        let message = "only the batch framework may give `waiting_since_ms`";
        return Err(Problem::new(Code::NotPermitted, message));
    }
    // A job that was taken as urgent goes on as an ordinary one if its role loses the right.
    if want.urgent && !ctx.id.is_batch() {
        check_urgency(&ctx.roles, want.role.as_ref().unwrap_or(default_role))?;
    }
    want.role.as_ref().map_or(Ok(()), |role| ctx.users.require_role(&ctx.id.user, role))
}

/// `ids` are those of the call's earlier wants.
fn read_want(
    ctx: &Context,
    default_role: &RoleName,
    item: &RawValue,
    ids: &mut BTreeSet<WantId>,
) -> Item<Want> {
    let want = read_item::<Want>(item)?;
    let refusal = |problem| (want.id.to_string(), problem);
    check_want(&want).map_err(refusal)?;
    check_rights(ctx, &want, default_role).map_err(refusal)?;
    if !ids.insert(want.id.clone()) {
        let message = "an earlier want in this call has the same id";
        return Err(refusal(Problem::new(Code::BadRequest, message)));
    }
    Ok(want)
}

impl Demand {
    /// Takes note of its troubles, and returns the wants that may be put in force, with the reply.
    pub fn read(
        &mut self,
        ctx: &Context,
        default_role: &RoleName,
        request: RawDemand,
        out: &mut Outbox,
    ) -> Result<(Vec<Want>, Demanded), Problem> {
        if request.wants.len() > MAX_WANTS {
            let count = request.wants.len();
            let message =
                format!("it has {count} wants and may have {MAX_WANTS}: merge those of one shape");
            return Err(Problem::new(Code::TooLarge, message));
        }
        if !request.troubles.is_empty() && !ctx.id.is_batch() {
            let message = "only the batch framework may give `troubles`: use a want's `avoid`";
            return Err(Problem::new(Code::NotPermitted, message));
        }
        self.troubles = request.troubles;
        let (mut reply, mut wants, mut ids) = (Demanded::new(), Vec::new(), BTreeSet::new());
        for item in &request.wants {
            match read_want(ctx, default_role, item, &mut ids) {
                Ok(want) => {
                    for doubt in want.constraints.iter().filter_map(Constraint::doubt) {
                        out.warn(doubt.code, doubt.message);
                    }
                    wants.push(want);
                }
                Err((id, Problem { code, message, .. })) => {
                    reply.rejected.push(RejectedWant::new(id, code, message));
                }
            }
        }
        // With nothing left to put in force, the call fails as a whole and the last demand stands.
        if let Some(first) = reply.rejected.first().filter(|_| wants.is_empty()) {
            let message = format!("want {}: {}", quote(&first.want), first.message);
            return Err(Problem::new(first.code.clone(), message));
        }
        Ok((wants, reply))
    }
}
