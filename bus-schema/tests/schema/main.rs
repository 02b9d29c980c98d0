//! The wire formats, checked from outside the crate.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "this is all test code")]

mod damage;
mod golden;
mod internal;
mod parsers;
mod text;

use std::fmt::Debug;

use bus_schema::codec::Encoding;
use proptest::test_runner::{Config, RngSeed};
use serde::Serialize;
use serde::de::DeserializeOwned;

trait Message: Serialize + DeserializeOwned + PartialEq + Debug {}

impl<T: Serialize + DeserializeOwned + PartialEq + Debug> Message for T {}

/// The same cases on every run, unless `PROPTEST_RNG_SEED` picks others.
fn seeded() -> Config {
    let config = Config { failure_persistence: None, ..Config::default() };
    match config.rng_seed {
        RngSeed::Random => Config { rng_seed: RngSeed::Fixed(1), ..config },
        RngSeed::Fixed(_) => config,
    }
}

#[track_caller]
fn assert_round_trips<T: Message>(value: &T) {
    for encoding in [Encoding::Json, Encoding::Bincode] {
        let bytes = encoding.encode(value).unwrap();
        assert_eq!(encoding.decode::<T>(&bytes).as_ref(), Ok(value), "in {encoding:?}");
    }
}
