//! What others do with the machine: programs on its ports, gangs on its GPUs, and a shutdown.

use bus_schema::v1::TaskState;

use super::*;

impl Seen {
    #[track_caller]
    fn machine(&self) -> &Machine {
        let registered = self.reports().into_iter().find_map(|(_, news)| match news {
            AgentNews::Register { machine, .. } => Some(machine),
            _ => None,
        });
        registered.expect("it did not register")
    }

    #[track_caller]
    fn gpus_out(&self) -> Vec<&str> {
        let out = self.machine().gpus.iter().filter(|gpu| gpu.fault.is_some());
        out.map(|gpu| gpu.uuid.as_str()).collect()
    }
}

impl Rig {
    /// Of the gang that has the GPUs `a` and `b`.
    fn launch_member(&mut self, seq: u64, uuid: &str) -> Seen {
        let gpus = vec!["a".into(), "b".into()];
        let neighbours = Some(Neighbours { id: id(1), members: 2, gpus });
        self.send(&Launch { neighbours, ..self.permitted(on_gpu(seq, uuid, 1000)) })
    }
}

#[test]
fn a_port_that_another_program_has_is_neither_offered_nor_given_until_it_is_free() {
    let mut rig = Rig::new();
    rig.launch(on_port(1, 1));
    let seen = rig.feed(Input::Ports(vec![(1, true), (2, true)]));
    assert_eq!((&seen.machine().ports, seen.machine().total.ports), (&PortSet::range(1, 1), 1));
    assert_eq!(rig.feed(Input::Ports(vec![(2, true)])).0, []);
    let refusal = rig.launch(on_port(2, 2)).status();
    assert_eq!(refusal.result.reason, Some(Reason::NeverStarted));
    assert!(
        refusal.result.message.contains("another program has port 2"),
        "{}",
        refusal.result.message
    );

    assert_eq!(rig.feed(Input::Ports(vec![(2, false)])).machine().total.ports, 2);
    assert_eq!(rig.launch(on_port(3, 2)).started(), [id(3)]);
}

#[test]
fn a_gpu_that_a_gang_can_still_open_goes_to_nobody_also_after_a_restart() {
    let mut rig = Rig::new();
    assert_eq!(rig.launch_member(1, "a").started(), [id(1)]);
    assert_eq!(rig.launch(on_gpu(3, "b", 500)).started(), []);
    assert_eq!(rig.launch_member(2, "b").started(), [id(2)]);

    let seen = rig.end(2, Outcome::Exited(0));
    assert_eq!((seen.gpus_out(), seen.status().result.state), (vec!["b"], TaskState::Finished));
    assert!(matches!(seen.reports()[..], [(_, AgentNews::Register { .. }), _]), "{seen:?}");
    assert_eq!(rig.restart().gpus_out(), ["b"]);
    rig.welcome();
    assert_eq!(rig.launch(on_gpu(4, "b", 1000)).started(), []);

    assert_eq!(rig.end(1, Outcome::Exited(0)).gpus_out(), [""; 0]);
    assert_eq!(rig.launch(on_gpu(5, "b", 1000)).started(), [id(5)]);
}

#[test]
fn a_member_does_not_start_if_a_stranger_has_a_gpu_that_it_would_open() {
    let mut rig = Rig::new();
    rig.launch(on_gpu(3, "b", 1000));
    assert_eq!(rig.launch_member(1, "a").status().result.reason, Some(Reason::NeverStarted));
}

#[test]
fn at_a_shutdown_a_task_has_its_own_grace_and_is_lost_whatever_its_exit_code() {
    let mut rig = Rig::new();
    rig.launch(Allocation { grace: Seconds::new(60), ..allocation(1) });
    rig.feed(Input::Health(Some("it is shutting down".into())));
    let seen = rig.feed(Input::Close(order(Reason::MachineShutdown, None)));
    assert!(
        seen.0.contains(&Effect::Kill {
            launch: id(1),
            grace: Seconds::new(60),
            is_preempted: false
        }),
        "{seen:?}"
    );

    // A health script that passes meanwhile does not have it offered again.
    rig.feed(Input::Health(None));
    assert!(rig.pass(30).machine().draining.is_some());
    let status = rig.end(1, Outcome::Exited(0)).status();
    assert_eq!(
        (status.result.state, status.result.reason),
        (TaskState::Lost, Some(Reason::MachineShutdown))
    );
}
