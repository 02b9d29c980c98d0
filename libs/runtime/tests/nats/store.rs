use std::collections::BTreeMap;
use std::time::SystemTime;

use futures_util::future::join_all;
use tender_runtime::RuntimeError;

use crate::with_nats;

#[test]
fn records_are_put_listed_and_deleted_without_a_trace() {
    with_nats(async |nats| {
        let context = nats.context().await;
        let (store, began) = (&context.store, SystemTime::now());
        assert_eq!(store.list::<u32>("role").await.unwrap(), BTreeMap::new());
        for (key, value) in [("role.a", 1), ("role.b.c", 2), ("roles.x", 3), ("role.a", 4)] {
            store.put(key, &value).await.unwrap();
        }
        let listed = store.list::<u32>("role").await.unwrap();
        assert_eq!(listed, [("a".into(), 4), ("b.c".into(), 2)].into());
        store.delete("role.a").await.unwrap();
        assert_eq!(store.get::<u32>("role.a").await, Ok(None));
        assert_eq!(nats.context().await.store.get("role.b.c").await, Ok(Some(2)));
        for (before, messages) in [(began, 3), (SystemTime::now(), 2)] {
            store.purge_markers(before).await.unwrap();
            let stream = context.jetstream.get_stream("KV_tender").await.unwrap();
            assert_eq!(stream.cached_info().state.messages, messages);
        }
    });
}

#[test]
fn a_long_listing_is_complete() {
    with_nats(async |nats| {
        let store = nats.context().await.store;
        let put =
            async |n: u32| store.put(&format!("agent.a{n}"), &"x".repeat(2000)).await.unwrap();
        for hundred in 0..30 {
            join_all((hundred * 100..hundred * 100 + 100).map(put)).await;
        }
        assert_eq!(store.list::<String>("agent").await.unwrap().len(), 3000);
    });
}

#[test]
fn a_bulk_write_leaves_the_keys_that_are_taken() {
    with_nats(async |nats| {
        let store = nats.context().await.store;
        store.put("agent.7", &0).await.unwrap();
        store.put("agent.8", &0).await.unwrap();
        store.delete("agent.8").await.unwrap();
        store.purge_markers(SystemTime::now()).await.unwrap();
        let keys = (0..1000).map(|n| format!("agent.{n}")).collect();
        assert_eq!(store.add_all(keys, &1).await.unwrap(), ["agent.7"]);
        assert_eq!(store.list::<u32>("agent").await.unwrap().values().sum::<u32>(), 999);
        let some = store.list_some::<u32>("agent", |name| name == "7" || name == "8").await;
        assert_eq!(some.unwrap(), [("7".into(), 0), ("8".into(), 1)].into());
    });
}

#[test]
fn of_racing_creators_one_wins() {
    with_nats(async |nats| {
        let store = nats.context().await.store;
        let wins = join_all((0..20).map(async |n| store.create("key", &n).await.unwrap())).await;
        assert_eq!(wins.into_iter().filter(|&won| won).count(), 1);
    });
}

#[test]
fn a_newer_format_is_refused_by_name() {
    with_nats(async |nats| {
        let context = nats.context().await;
        let bucket = context.jetstream.get_key_value("tender").await.unwrap();
        bucket.put("role.a", r#"{"format":2,"record":{"new":true}}"#.into()).await.unwrap();
        let error = context.store.get::<u32>("role.a").await.unwrap_err();
        assert!(matches!(error, RuntimeError::NewerFormat { found: 2, .. }), "{error}");
        assert!(context.store.list::<u32>("role").await.is_err());
    });
}

#[test]
fn what_was_put_and_deleted_stays_so_when_nats_is_killed() {
    with_nats(async |nats| {
        let (mut rng, mut expected) = (fastrand::Rng::with_seed(1), BTreeMap::new());
        for _ in 0..6 {
            let store = nats.context().await.store;
            assert_eq!(store.list::<u32>("role").await.unwrap(), expected);
            for value in 0..200 {
                let name = format!("r{}", rng.u8(..12));
                if rng.u8(..3) == 0 {
                    store.delete(&format!("role.{name}")).await.unwrap();
                    expected.remove(&name);
                } else {
                    store.put(&format!("role.{name}"), &value).await.unwrap();
                    expected.insert(name, value);
                }
            }
            assert_eq!(store.list::<u32>("role").await.unwrap(), expected);
            nats.crash_and_restart();
        }
    });
}
