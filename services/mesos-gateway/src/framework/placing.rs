//! Gives each task of an accept one of its offers: Mesos pools them, and Tender does not.

use bus_schema::limits::{MAX_CALL_BYTES, MAX_TASKS_PER_ACCEPT};
use bus_schema::v1::{Accept, Offer, Task};
use bus_schema::{Milli, PortSet, quote};

use crate::wire::status::Refusal;
use crate::wire::task::Launch;

const MAX_TASK_BYTES: usize = MAX_CALL_BYTES - 64 * 1024;

pub struct Placing {
    pub accept: Accept,
    /// What is left of those of its offers that are open.
    left: Vec<Offer>,
    bytes: usize,
}

fn holds(offer: &Offer, task: &Task, ports: &PortSet) -> bool {
    task.resources.fits_in(&offer.resources)
        && ports.iter().all(|it| offer.port_ranges.contains(it))
}

fn spares_headroom(offer: &Offer, task: &Task) -> bool {
    task.resources.gpus > Milli::ZERO
        || offer.without_gpus.as_ref().is_none_or(|plain| task.resources.fits_in(plain))
}

impl Placing {
    pub fn new(named: Vec<String>, open: Vec<Offer>) -> Self {
        let mut accept = Accept::new();
        accept.offers = named;
        Self { accept, left: open, bytes: 0 }
    }

    /// Returns the task's agent, if its offer is open.
    pub fn add(&mut self, launch: &Launch) -> Result<Option<String>, Refusal> {
        let (task, ports) = launch.task.as_deref().map_err(|it| Refusal::Invalid(it.clone()))?;
        let too_many = || {
            Refusal::Dropped(format!(
                "one ACCEPT launches at most {MAX_TASKS_PER_ACCEPT} tasks and {MAX_TASK_BYTES} bytes: launch it on the next offer"
            ))
        };
        if self.accept.tasks.len() == MAX_TASKS_PER_ACCEPT {
            return Err(too_many());
        }
        if self.accept.tasks.iter().any(|other| other.id == task.id) {
            return Err(Refusal::Invalid("an earlier task of this call has the same id".into()));
        }
        let (mut task, chosen) = (task.clone(), self.choose(launch, task, ports)?);
        match chosen {
            Some(at) if task.image.is_some() && !self.left[at].runs_images => {
                return Err(Refusal::Dropped(format!(
                    "agent {} cannot run images: launch it on another, and run `tender doctor` there",
                    self.left[at].agent
                )));
            }
            Some(at) => {
                task.offer = Some(self.left[at].id.clone());
                task.port_numbers = ports.iter().collect();
            }
            // The cluster says what became of the offer, and gives a slow framework longer for the next.
            None => task.offer = self.stale_offer().cloned(),
        }
        let bytes = serde_json::to_vec(&task).map_err(|it| Refusal::Invalid(it.to_string()))?.len();
        if bytes > MAX_TASK_BYTES {
            let message = format!("the task has {bytes} bytes and may have {MAX_TASK_BYTES}");
            return Err(Refusal::Invalid(message));
        }
        if self.bytes + bytes > MAX_TASK_BYTES {
            return Err(too_many());
        }
        self.bytes += bytes;
        let agent = chosen.map(|at| {
            let offer = &mut self.left[at];
            if spares_headroom(offer, &task) {
                offer.resources -= &task.resources;
                if task.resources.gpus == Milli::ZERO {
                    offer.without_gpus.iter_mut().for_each(|plain| *plain -= &task.resources);
                }
                for port in ports.iter() {
                    offer.port_ranges.remove(port);
                }
            }
            offer.agent.to_string()
        });
        self.accept.tasks.push(task);
        Ok(agent)
    }

    fn stale_offer(&self) -> Option<&String> {
        if self.left.len() == self.accept.offers.len() {
            return None;
        }
        self.accept.offers.iter().find(|&name| self.left.iter().all(|open| open.id != *name))
    }

    /// `None` means a stale offer.
    fn choose(
        &self,
        launch: &Launch,
        task: &Task,
        ports: &PortSet,
    ) -> Result<Option<usize>, Refusal> {
        let is_there =
            |offer: &&Offer| launch.agent.as_ref().is_none_or(|it| it == offer.agent.as_str());
        let fitting = || {
            let offers = self.left.iter().enumerate();
            offers.filter(|(_, offer)| is_there(offer) && holds(offer, task, ports))
        };
        // One that needs headroom goes to the cluster, which then stops offering it to this framework.
        let best = fitting().find(|it| spares_headroom(it.1, task)).or_else(|| fitting().next());
        if best.is_some() || self.stale_offer().is_some() {
            return Ok(best.map(|(at, _)| at));
        }
        let (there, asked) =
            (self.left.iter().filter(is_there).collect::<Vec<_>>(), &task.resources);
        Err(match there[..] {
            [] => Refusal::Invalid(format!(
                "the call names no offer of its agent {}",
                quote(launch.agent.as_deref().unwrap_or_default())
            )),
            [only] if asked.fits_in(&only.resources) => Refusal::Invalid(format!(
                "it asks for ports that its offer lacks: {:?} are left",
                only.port_ranges.ranges()
            )),
            [only] => Refusal::Invalid(format!(
                "it asks for {asked}, and what is left of its offer is {}",
                only.resources
            )),
            _ => Refusal::Dropped(format!(
                "it asks for {asked}, and must fit in one offer: decline small offers, and a whole one follows"
            )),
        })
    }
}

#[cfg(test)]
mod tests {
    use bus_schema::Resources;
    use serde_json::json;

    use super::*;

    #[test]
    fn tasks_are_spread_over_the_offers_of_their_agent() {
        let offer = |(id, agent): (&str, &str)| {
            let has = Resources::new(Milli::whole(2), 64);
            Offer::new(id.into(), agent.parse().unwrap(), "r".parse().unwrap(), has)
        };
        let open = [("1", "a"), ("2", "b"), ("3", "a")].map(offer);
        let mut placing = Placing::new(open.iter().map(|it| it.id.clone()).collect(), open.into());
        let mut add = |id: &str, agent: &str, cpus: u32| {
            let scalar = |name: &str, value: u32| json!({"name": name, "scalar": {"value": value}});
            let info = json!({
                "task_id": {"value": id}, "agent_id": {"value": agent}, "command": {"value": "true"},
                "resources": [scalar("cpus", cpus), scalar("mem", 1)],
            });
            placing.add(&Launch::read(info).unwrap())
        };
        assert!(matches!(add("spans", "a", 3), Err(Refusal::Dropped(_))));
        assert!(matches!(add("exceeds", "b", 3), Err(Refusal::Invalid(_))));
        assert!(matches!(add("elsewhere", "c", 1), Err(Refusal::Invalid(_))));
        for (id, cpus) in [("x", 1), ("y", 2), ("z", 1)] {
            assert_eq!(add(id, "a", cpus), Ok(Some("a".into())));
        }
        let offers = placing.accept.tasks.iter().map(|task| task.offer.as_deref().unwrap());
        assert_eq!(offers.collect::<Vec<_>>(), ["1", "3", "1"]);
    }

    #[test]
    fn an_image_on_an_agent_that_runs_none_may_be_tried_elsewhere() {
        let add = |runs_images| {
            let (agent, role) = ("a".parse().unwrap(), "r".parse().unwrap());
            let mut offer = Offer::new("1".into(), agent, role, Resources::new(Milli::ONE, 1));
            offer.runs_images = runs_images;
            let one = |name: &str| json!({"name": name, "scalar": {"value": 1}});
            let info = json!({
                "task_id": {"value": "t"}, "resources": [one("cpus"), one("mem")],
                "container": {"type": "DOCKER", "docker": {"image": "app"}},
            });
            Placing::new(vec![offer.id.clone()], vec![offer]).add(&Launch::read(info).unwrap())
        };
        assert!(matches!(add(false), Err(Refusal::Dropped(_))));
        assert_eq!(add(true), Ok(Some("a".into())));
    }
}
