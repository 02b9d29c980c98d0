//! The launcher's frames, damaged.

use serde::de::DeserializeOwned;
use tender_damage::Damage;

use super::wire::{self, Greeting, Known, Request, Startup};
use super::{Config, Event, relay};

/// A frame's length is believed up to this.
const LONGEST_FRAME: u64 = 8 << 20;

/// Once with its length made to fit, so that the body is reached, and once with that damaged too.
#[track_caller]
fn check<T: DeserializeOwned>(body: &str) {
    let framed = |json: &[u8]| [&(json.len() as u32).to_be_bytes(), json].concat();
    let read = |frame: &[u8]| {
        let taken = matches!(wire::take::<T>(&mut frame.to_vec()), Ok(Some(_)));
        assert_eq!(matches!(wire::read::<T>(&mut &*frame), Ok(Some(_))), taken);
        taken
    };
    let json = format!(r#"{{"version":1,"body":{body}}}"#);
    Damage::default().seeds(400).bytes(&[&json], |json| read(&framed(json)));
    Damage::allowing(LONGEST_FRAME).seeds(200).bytes(&[framed(json.as_bytes())], read);
}

#[test]
fn what_the_launcher_is_told() {
    check::<Request>(
        r#"{"launch":{"allocation":{"id":"1-0-4-0","grace":{"secs":5,"nanos":0},"marks":[],
        "confinement":{"limits":{"cpu_millis":1000,"mem_mib":64,"max_pids":4096},"gpu_minors":[3],
        "extra_devices":[]},"locked_memory":"unlimited","allow_new_privileges":false,"timed":true},
        "process":{"command":["true"],"env":{"A":"b"},"workdir":"/","umask":18,
        "warning":{"signal":"USR1","before_secs":5}}}}"#,
    );
    check::<Request>(r#"{"kill":{"id":"1-0-4-0","grace":{"secs":10,"nanos":0}}}"#);
    check::<Config>(&serde_json::to_string(&Config::new("/agent")).unwrap());
    check::<relay::Request>(r#"{"read":{"exec":"e","offsets":[3,0],"wait":{"secs":2,"nanos":0}}}"#);
}

#[test]
fn what_the_launcher_says() {
    check::<Greeting>(
        r#"{"launcher_pid":7,"launches":2,
        "isolation":{"enforced":{"devices":"v2_filter","roots":["/cg/a"],"caveats":[]}}}"#,
    );
    check::<Known>(r#"["1-0-4-0",{"stuck":{"pids":[8,9]}}]"#);
    check::<Event>(
        r#"{"ended":{"id":"1-0-4-0","ending":{"outcome":{"exited":{"code":3}},"stdout_bytes":1,
        "usage":{"oom_kills":0,"cpu_time":{"secs":1,"nanos":5}},"stderr_bytes":2,"stderr_tail":"x"}}}"#,
    );
    check::<Startup>(r#"{"failed":{"step":"lock","cause":"busy","errno":11}}"#);
    check::<relay::Answer>(r#""done""#);
}
