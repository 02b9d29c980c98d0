//! Registries that misbehave, on loopback.

use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use serde_json::json;
use tempfile::TempDir;

use super::*;
use crate::cache::tests::owner;
use crate::{Cache, Fetched, Source, fetch};

enum Body {
    Whole(String),
    Endless,
    Trickle,
}

/// The status with any headers, and the body.
type Answer = (String, Body);

fn answer(status: &str, body: impl ToString) -> Answer {
    (status.into(), Body::Whole(body.to_string()))
}

/// A sound registry's answer, for an image with no layers.
fn sound(head: &str) -> Answer {
    let config = json!({"rootfs": {}}).to_string();
    let listed = json!({"digest": Digest::of(config.as_bytes()), "size": config.len()});
    answer(
        "200 OK",
        if head.contains("/blobs/") { config } else { json!({"config": listed}).to_string() },
    )
}

struct Rig {
    image: String,
    requests: Arc<Mutex<Vec<Instant>>>,
    registries: Registries,
    folder: TempDir,
}

impl Rig {
    /// `respond` is given a request's head and how many requests came before it.
    fn new(patience: Duration, respond: impl Fn(&str, usize) -> Answer + Send + 'static) -> Self {
        let socket = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = socket.local_addr().unwrap().to_string();
        let (image, requests) = (format!("{address}/app"), Arc::new(Mutex::new(Vec::new())));
        let times = requests.clone();
        std::thread::spawn(move || {
            for mut peer in socket.incoming().map(Result::unwrap) {
                let mut reader = BufReader::new(&peer);
                // TLS is tried first.
                if !reader.fill_buf().unwrap().first().is_some_and(u8::is_ascii_uppercase) {
                    continue;
                }
                let lines = reader.lines().map(Result::unwrap);
                let head: String = lines.take_while(|line| !line.is_empty()).collect();
                let (status, body) = respond(&head, times.lock().unwrap().len());
                times.lock().unwrap().push(Instant::now());
                let status = status.replace("ADDRESS", &address);
                write!(peer, "HTTP/1.1 {status}\r\nConnection: close\r\n\r\n").unwrap();
                match body {
                    _ if head.starts_with("HEAD") => {}
                    // The client need not read it.
                    Body::Whole(text) => drop(peer.write_all(text.as_bytes())),
                    Body::Endless => while peer.write_all(&[b' '; 1 << 16]).is_ok() {},
                    Body::Trickle => {
                        while peer.write_all(b" ").is_ok() {
                            std::thread::sleep(Duration::from_millis(10));
                        }
                    }
                }
            }
        });
        let registries = Registries::new(RegistryPolicy { insecure: Vec::new(), patience });
        Self { image, requests, registries, folder: tempfile::tempdir().unwrap() }
    }

    /// Each time with a cache that is opened afresh, as after a restart.
    fn fetch(&self, user: &str, login: Option<&Login>) -> Result<Fetched, Error> {
        let cache = Cache::open(self.folder.path(), 1 << 20, |_| true).unwrap();
        let source =
            Source::Registry { reference: &self.image, login, registries: &self.registries };
        fetch(&cache, &owner(user), source, &Watch::default())
    }

    fn requests(&self) -> Vec<Instant> {
        self.requests.lock().unwrap().clone()
    }
}

const PATIENT: Duration = Duration::from_secs(60);
const CHALLENGE: &str = "401 No\r\nWWW-Authenticate: Bearer realm=\"http://ADDRESS/token\"";

#[test]
fn a_login_buys_a_token_which_is_renewed_and_a_refusal_is_quoted() {
    let rig = Rig::new(PATIENT, |head, count| {
        let token = if count < 4 { "early" } else { "late" };
        match head.starts_with("GET /token?scope=repository%3Aapp%3Apull") {
            true if head.contains("Basic YW5uOnB3") => answer("200 OK", json!({"token": token})),
            true => answer("401 No", "who are you?"),
            false if head.contains(&format!("Bearer {token}")) => sound(head),
            false => answer(CHALLENGE, ""),
        }
    });
    rig.fetch("ann", Some(&Login { username: "ann".into(), password: "pw".into() })).unwrap();
    // Nor does the cached image stand in for a registry that refuses.
    let error = rig.fetch("ann", None).unwrap_err();
    assert!(error.kind == Kind::AccessDenied && error.message.contains("who are you?"), "{error}");
}

#[test]
fn a_host_that_the_registry_redirects_to_gets_no_credential_and_cannot_ask_for_one() {
    for challenges in [false, true] {
        let heads = Arc::new(Mutex::new(String::new()));
        let seen = heads.clone();
        let mirror = Rig::new(PATIENT, move |head, _| {
            *seen.lock().unwrap() += &head.to_lowercase();
            match head {
                _ if head.contains("/first") => answer("302 On\r\nLocation: /blobs/second", ""),
                _ if challenges => answer(CHALLENGE, ""),
                _ => sound(head),
            }
        });
        let elsewhere = format!("307 On\r\nLocation: http://{}/first", mirror.image);
        let rig = Rig::new(PATIENT, move |head, _| match head {
            _ if !head.contains("Basic YW5uOnB3") => {
                answer("401 No\r\nWWW-Authenticate: Basic", "")
            }
            _ if head.contains("/blobs/") => answer(&elsewhere, ""),
            _ => sound(head),
        });
        let fetched =
            rig.fetch("ann", Some(&Login { username: "ann".into(), password: "pw".into() }));
        assert_eq!(fetched.is_err(), challenges);
        let heads = heads.lock().unwrap();
        assert!(heads.contains("/second") && !heads.contains("authorization"), "{heads}");
        assert!(!heads.contains("/token"), "{heads}");
    }
}

#[test]
fn whatever_is_endless_is_refused() {
    for (endless, status, words) in [
        ("/manifests/latest", "200 OK", "its manifest is over 8.0 MiB"),
        ("/manifests/sha256", "200 OK", "its manifest is over 8.0 MiB"),
        ("/blobs/", "200 OK", "its configuration is corrupt: it is over"),
        ("/token", "200 OK", "is over 1.0 MiB"),
        ("/token", "403 No", "wants a login"),
        ("/manifests/", "404 No", "was not found"),
        ("/manifests/", "503 Busy\r\nRetry-After: 999", "answers 503"),
        (
            "/manifests/",
            "307 Again\r\nLocation: /v2/app/manifests/latest",
            "307 Temporary Redirect",
        ),
    ] {
        let rig = Rig::new(PATIENT, move |head, _| match head {
            _ if head.contains(endless) => (status.into(), Body::Endless),
            _ if head.starts_with("GET /token") => answer("200 OK", json!({"access_token": "t"})),
            _ if head.contains("Bearer t") => sound(head),
            _ => answer(CHALLENGE, ""),
        });
        let error = rig.fetch("ann", None).unwrap_err();
        assert!(error.message.contains(words), "{endless} {status}: {error}");
    }
}

#[test]
fn a_manifest_that_trickles_is_given_up() {
    let rig = Rig::new(Duration::from_secs(1), |_, _| ("200 OK".into(), Body::Trickle));
    let error = rig.fetch("ann", None).unwrap_err();
    assert_eq!(error.kind, Kind::Unreachable, "{error}");
}

#[test]
fn a_busy_registry_is_asked_again_no_sooner_than_it_says() {
    let rig = Rig::new(PATIENT, |head, count| match count {
        1 => answer("429 Slow\r\nRetry-After: 1", ""),
        5 => answer("503 Busy", ""),
        _ => sound(head),
    });
    assert_eq!(rig.fetch("ann", None).unwrap().unconfirmed, None);
    let times = rig.requests();
    assert!(times[2] - times[1] >= Duration::from_secs(1), "{times:?}");
    assert!(times[6] - times[5] >= Duration::from_millis(500), "{times:?}");
}

#[test]
fn a_registry_that_stays_busy_is_given_up() {
    let rig = Rig::new(Duration::from_secs(1), |_, _| answer("503 Busy", "try later"));
    let error = rig.fetch("ann", None).unwrap_err();
    assert!(error.kind == Kind::Busy && error.message.contains("try later"), "{error}");
    assert!(rig.requests().len() <= 3);
}

#[test]
fn while_a_registry_is_busy_its_users_cached_image_runs_and_it_is_left_alone() {
    let rig = Rig::new(PATIENT, |head, count| match count {
        ..5 => sound(head),
        _ => answer("429 Slow\r\nRetry-After: 600", ""),
    });
    let first = rig.fetch("ann", None).unwrap();
    for _ in 0..5 {
        let again = rig.fetch("ann", None).unwrap();
        assert_eq!(again.resolved, first.resolved);
        assert!(again.unconfirmed.unwrap().message.contains("429"));
    }
    assert_eq!(rig.requests().len(), 6);
    assert_eq!(rig.fetch("bob", None).unwrap_err().kind, Kind::Busy);
    assert_eq!(rig.requests().len(), 7);
}

#[test]
fn pauses_double_up_to_a_bound_and_retry_after_may_be_a_date() {
    let (pauses, key, mut now) = (Pauses::default(), Default::default(), Instant::now());
    let delays = [(); 8].map(|()| {
        (0..3).for_each(|_| pauses.extend(&key, now, None, String::new()));
        let until = pauses.current(&key, now).unwrap().until;
        (until - std::mem::replace(&mut now, until)).as_millis()
    });
    assert_eq!(delays, [500, 1000, 2000, 4000, 8000, 16_000, 30_000, 30_000]);
    pauses.extend(&key, now, Some(Duration::MAX), String::new());
    assert_eq!(pauses.current(&key, now).unwrap().until - now, Duration::from_secs(3600));
    let read = |text| session::retry_after(text, SystemTime::UNIX_EPOCH).map(|it| it.as_secs());
    assert_eq!(["7", "Thu, 01 Jan 1970 00:01:00 GMT", "-1"].map(read), [Some(7), Some(60), None]);
}

#[test]
fn plain_http_is_for_loopback_and_listed_registries() {
    let insecure = vec!["lab.example:5000".into()];
    let policy = RegistryPolicy { insecure, patience: Duration::ZERO };
    for registry in ["localhost", "127.0.0.9:5000", "[::1]:5000", "lab.example:5000"] {
        assert!(policy.allows_plain_http(registry), "{registry}");
    }
    for registry in ["lab.example", "localhost.example", "127.0.0.1.example:5000"] {
        assert!(!policy.allows_plain_http(registry), "{registry}");
    }
}
