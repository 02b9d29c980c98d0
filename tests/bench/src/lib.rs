//! Emulated agents, for tests and measurements at scale.
