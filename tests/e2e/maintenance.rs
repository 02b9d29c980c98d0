//! Draining and forgetting agents.
