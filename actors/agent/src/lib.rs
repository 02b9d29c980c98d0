//! The actor that owns one machine and has the last word on every launch.
