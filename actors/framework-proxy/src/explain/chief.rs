//! Which of a request's causes it chiefly waits for.

use bus_schema::v1::{Cause, Finding, Standing};

/// These keep it from room that there is, strongest first.
const IN_THE_WAY: [Cause; 9] = [
    Cause::Reclaiming,
    Cause::OfferWindow,
    Cause::Pace,
    Cause::OpenOffer,
    Cause::Hold,
    Cause::Headroom,
    Cause::Filtered,
    Cause::Gang,
    Cause::Fits,
];
/// These are named whether or not the agents that they rule out have anything free.
const BARRIERS: [Cause; 6] = [
    Cause::Reservation,
    Cause::Constraint,
    Cause::Avoided,
    Cause::NoImages,
    Cause::Draining,
    Cause::Unreachable,
];

/// `with_room` are the causes of those agents that have enough free.
pub fn of<'a>(standing: &'a Standing, with_room: &[Cause]) -> Option<&'a Finding> {
    let first = |causes: &[Cause]| {
        causes.iter().find_map(|cause| standing.causes.iter().find(|it| it.code == *cause))
    };
    if standing.never_fits {
        return first(&[Cause::Constraint, Cause::Avoided, Cause::NeverFits])
            .or(standing.causes.first());
    }
    let barriers: Vec<_> = BARRIERS.into_iter().filter(|it| with_room.contains(it)).collect();
    first(Standing::RULES)
        // On a full cluster it would wait without the guarantee too.
        .or_else(|| first(&[Cause::Guarantee]).filter(|_| with_room.contains(&Cause::Fits)))
        .or_else(|| first(&IN_THE_WAY))
        .or_else(|| first(&barriers))
        .or_else(|| first(&[Cause::Busy, Cause::Draining, Cause::Unreachable, Cause::Reservation]))
        .or(standing.causes.first())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chief(causes: &[Cause], with_room: &[Cause]) -> Cause {
        let mut standing = Standing::new(String::new());
        standing.causes = causes.iter().map(|it| Finding::new(it.clone(), String::new())).collect();
        of(&standing, with_room).unwrap().code.clone()
    }

    #[test]
    fn a_guarantee_or_a_barrier_is_blamed_only_if_it_keeps_the_request_from_room() {
        use Cause::{Busy, Constraint, Draining, Fits, Guarantee, Limit};
        assert_eq!(chief(&[Busy, Guarantee], &[]), Busy);
        assert_eq!(chief(&[Busy, Fits, Guarantee], &[Fits]), Guarantee);
        assert_eq!(chief(&[Busy, Constraint, Draining], &[Draining]), Draining);
        assert_eq!(chief(&[Busy, Constraint], &[]), Busy);
        assert_eq!(chief(&[Busy, Limit], &[]), Limit);
    }
}
