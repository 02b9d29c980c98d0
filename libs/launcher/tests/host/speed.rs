use std::time::Instant;

use tender_host::cgroup::DeviceControl;
use tender_launcher::Event;

use crate::support::{Rig, SUCCESS, command};

const LAUNCHES: usize = 3000;
const IN_FLIGHT: usize = 16;

#[test]
#[ignore = "a measurement, which needs an idle machine"]
fn launches_per_second() {
    for control in [DeviceControl::V1Rules, DeviceControl::V2Filter] {
        let Some(mut rig) = Rig::with_devices(control) else { continue };
        let mut waiting = (0..LAUNCHES).map(|n| command(&n.to_string(), &["/bin/true"]));
        let (began, mut ended) = (Instant::now(), 0);
        waiting.by_ref().take(IN_FLIGHT).for_each(|spec| rig.launch(spec));
        while ended < LAUNCHES {
            if let Event::Ended { id, ending } = rig.event() {
                assert_eq!(ending.outcome, SUCCESS);
                ended += 1;
                rig.connection.sender.release(id).unwrap();
                waiting.by_ref().take(1).for_each(|spec| rig.launch(spec));
            }
        }
        println!("{control}: {:.0} launches/s", LAUNCHES as f64 / began.elapsed().as_secs_f64());
    }
}
