//! A lab's work, by ordinary users on several hosts, with default settings.

mod cores;
mod gangs;
mod joining;
mod placement;
mod ports;
mod preemption;
mod pytorch;
mod recipes;
mod sessions;
mod slices;
mod tls;
mod upkeep;
mod waste;
