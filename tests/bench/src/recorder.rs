//! Samples that several threads add to while a measurement lasts.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Several minutes at the highest rate that a benchmark reaches.
const MAX_SAMPLES: usize = 16 << 20;

#[derive(Debug, Default)]
pub struct Recorder(Mutex<Option<Vec<f64>>>);

impl Recorder {
    fn lock(&self) -> MutexGuard<'_, Option<Vec<f64>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn start(&self) {
        *self.lock() = Some(Vec::new());
    }

    pub fn add(&self, sample: f64) {
        if let Some(samples) = self.lock().as_mut().filter(|it| it.len() < MAX_SAMPLES) {
            samples.push(sample);
        }
    }

    pub fn stop(&self) -> Vec<f64> {
        self.lock().take().unwrap_or_default()
    }
}
