//! Calls that may never return. Each gets a thread, which is abandoned if it hangs.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

pub(super) fn one<T: Send + 'static>(
    patience: Duration,
    call: impl FnOnce() -> T + Send + 'static,
) -> Result<T, String> {
    all(patience, [call]).pop().unwrap_or_else(|| Err(silence(patience)))
}

/// Gives up once none has answered for `patience`, since the driver may take them one by one.
pub(super) fn all<T: Send + 'static>(
    patience: Duration,
    calls: impl IntoIterator<Item = impl FnOnce() -> T + Send + 'static>,
) -> Vec<Result<T, String>> {
    let (sender, arrivals) = mpsc::channel();
    let mut answers = Vec::new();
    for (place, call) in calls.into_iter().enumerate() {
        let sender = sender.clone();
        let work = move || sender.send((place, call())).is_ok();
        answers.push(Err(match thread::Builder::new().name("nvml".into()).spawn(work) {
            Ok(_) => silence(patience),
            Err(error) => format!("no thread could be started for NVML: {error}"),
        }));
    }
    drop(sender);
    while let Ok((place, answer)) = arrivals.recv_timeout(patience) {
        answers[place] = Ok(answer);
    }
    answers
}

fn silence(patience: Duration) -> String {
    format!("NVML did not answer within {patience:?}")
}
