//! What Tender's own command line and its Slurm commands share. This is no public API.

pub mod causes;
pub mod forward;
pub mod image;
pub mod inherited;
pub mod input;
pub mod interrupts;
pub mod keyboard;
pub mod moments;
pub mod progress;
pub mod terminal;
pub mod values;
pub mod whole_machine;
