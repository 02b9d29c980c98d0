//! A lab's work, by ordinary users on several hosts, with default settings.

mod gangs;
mod joining;
mod placement;
mod ports;
mod preemption;
mod pytorch;
mod recipes;
mod sessions;
mod tls;
mod upkeep;
mod waste;
