//! Beyond loopback, the dashboard and the Mesos gateway take passwords only over TLS.

use crate::support::{Lab, assert_contains};

/// NATS' own certificate is valid for the host, so it serves here too.
const TLS: &str = "--tls-cert /etc/tender/cluster/nats/head.lab.test/cert.pem \
                   --tls-key /etc/tender/cluster/nats/head.lab.test/key.pem";

#[test]
fn passwords_cross_the_network_only_over_tls_or_through_a_proxy() {
    let Some(lab) = Lab::up("--agents n1") else { return };
    let line = |command: &str| {
        format!("TENDER_ENV_FILE=/etc/tender/cluster/servers/default/env exec tender {command}")
    };
    let start = |command: String| {
        let mut process = lab.spawn("root@head", &line(&command));
        process.await_saying("is ready");
        process
    };
    let curl = |options: &str| {
        let line = format!(". .tender/env; curl -si -m 3 --cacert .tender/ca.pem {options}");
        lab.run("ann@n1", &line).stdout
    };
    let post = |body: &str, url: &str| {
        curl(&format!("-H content-type:application/json -d \"{body}\" {url}"))
    };
    let login = r#"{\"user\": \"ann\", \"password\": \"$NATS_PASSWORD\"}"#;

    let _secure = start(format!("server --http 0.0.0.0:81 --https 0.0.0.0:82 {TLS}"));
    assert_contains(&curl("http://head:81/healthz"), "200 OK");
    assert_contains(&curl("http://head:81/metrics"), "tender_");
    for refusal in [curl("http://head:81/login"), post(login, "http://head:81/api/session")] {
        assert!(refusal.contains("403") && refusal.contains("only over TLS"), "{refusal}");
    }
    assert_contains(&post(login, "https://head.lab.test:82/api/session"), "; Secure");
    let _proxied = start("server --http 0.0.0.0:83 --behind-proxy".into());
    assert_contains(&post(login, "http://head:83/api/session"), "set-cookie");

    let subscribe = |address: &str| {
        let body = r#"{\"type\": \"SUBSCRIBE\", \"subscribe\": {\"framework_info\": {\"name\": \"x\", \"user\": \"ann\"}}}"#;
        post(body, &format!("-u ann:$NATS_PASSWORD {address}/api/v1/scheduler"))
    };
    let plain = lab.run("root@head", &line("mesos-gateway --listen 0.0.0.0:84"));
    assert_contains(&plain.stderr, "only over TLS");
    let _anonymous = start("mesos-gateway --listen 0.0.0.0:84 --allow-anonymous".into());
    assert_contains(&subscribe("http://head:84"), "takes no passwords");
    let _gateway = start(format!("mesos-gateway --listen 0.0.0.0:85 {TLS}"));
    assert_contains(&subscribe("https://head.lab.test:85"), "SUBSCRIBED");
}
