//! Damaged input gives an error or another value: never a panic, an abort or a huge allocation.

use bus_schema::codec::{Encoding, read_body};
use bus_schema::v1::{Accept, Reconcile};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::TestRunner;
use tender_damage::Damage;

use crate::{Message, seeded};

/// What is likeliest to upset a decoder: huge lengths in bincode, and odd numbers and nesting in JSON.
const NASTY: &[&[u8]] = &[
    b"\xfd\xff\xff\xff\xff\xff\xff\xff\xff",
    b"\xfc\xff\xff\xff\x7f",
    b"-",
    b"e999",
    b"99999999999999999999",
    b".0001",
    b"\\ud800",
    b"\\u0000",
    b"[[[[[[[[",
];

/// bincode believes a length up to its limit of 16 messages, and serde reserves up to 1 MiB for a list.
const BINCODE_ALLOWANCE: u64 = 20 << 20;
/// Overlapping ranges of a million indexes are merged one by one.
const JSON_ALLOWANCE: u64 = 16 << 20;

pub fn survives_damage<T: Message>(value: &T) {
    let patch = prop_oneof![vec(any::<u8>(), 0..3), select(NASTY).prop_map(Vec::from)];
    let edits = vec((any::<Index>(), 0..3usize, patch), 1..3);
    for encoding in [Encoding::Json, Encoding::Bincode] {
        let whole = encoding.encode(value).unwrap();
        for cut in 0..whole.len() {
            assert!(encoding.decode::<T>(&whole[..cut]).is_err(), "{value:?} cut at {cut}");
        }
        assert!(encoding.decode::<T>(&[&whole[..], b"\x01"].concat()).is_err());
        let outcome = TestRunner::new(seeded()).run(&edits, |edits| {
            let mut bytes = whole.clone();
            for (at, removed, patch) in edits {
                let at = at.index(bytes.len() + 1);
                bytes.splice(at..bytes.len().min(at + removed), patch);
            }
            drop(read_body::<T>(&bytes));
            if let Ok(other) = encoding.decode::<T>(&bytes) {
                // Whatever gets in can be passed on.
                let again = encoding.decode::<T>(&encoding.encode(&other).unwrap());
                prop_assert_eq!(again, Ok(other));
            }
            Ok(())
        });
        outcome.unwrap();
        let damage = match encoding {
            Encoding::Bincode => Damage::allowing(BINCODE_ALLOWANCE),
            _ if has_indexes(&whole) => Damage::allowing(JSON_ALLOWANCE),
            _ => Damage::default(),
        };
        damage.seeds(150).bytes(&[whole], |bytes| {
            drop(read_body::<T>(bytes));
            encoding.decode::<T>(bytes).is_ok()
        });
    }
}

fn has_indexes(json: &[u8]) -> bool {
    ["\"array\"", "indexes\""].iter().any(|key| String::from_utf8_lossy(json).contains(key))
}

#[test]
fn a_few_bytes_cannot_ask_for_a_huge_list_or_text() {
    assert!(Encoding::Bincode.decode::<Reconcile>(NASTY[0]).is_err());
    assert!(Encoding::Bincode.decode::<Reconcile>(&[b"\x01", NASTY[0]].concat()).is_err());
}

#[test]
fn deep_nesting_does_not_overflow_the_stack() {
    let body = format!(r#"{{"unknown": {}"#, "[".repeat(400_000));
    assert!(read_body::<Accept>(body.as_bytes()).is_err());
    assert!(Encoding::Json.decode::<Accept>(body.as_bytes()).is_err());
}
