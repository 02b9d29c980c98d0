//! The actor that owns a shard of agents and makes offers on them.
