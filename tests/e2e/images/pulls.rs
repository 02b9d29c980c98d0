use std::fs;
use std::io::{Read, copy};
use std::net::{TcpListener, TcpStream};
use std::thread::spawn;

use serde_json::json;

use super::registry::PASSWORD;
use super::*;

#[test]
fn a_wrong_name_and_a_corrupt_layer_name_their_cause() {
    if !can_run_images() {
        return;
    }
    let (cluster, registry, image) = (Dev::new().start(), Registry::open(), Image::busybox());
    let (name, _) = registry.push("app", &image, json!({}));
    let run = |name: &str| run_in(&cluster, name, &[], "true");
    assert_fails(&run(&name.replace("app", "apq")), "image_not_found", "check its name and tag");
    assert_fails(&run(&name.replace("app", "App")), "image_not_found", "lower case");
    assert_fails(
        &run(&name.replace("latest", "other")),
        "image_not_found",
        "only for [linux/s390x]",
    );
    assert_fails(&run("my app"), "is not an image", "ubuntu:24.04");

    let stored = registry.stored(&image.layers[0]);
    let whole = fs::read(&stored).unwrap();
    fs::write(&stored, [&whole[..999], &[!whole[999]], &whole[1000..]].concat()).unwrap();
    assert_fails(&run(&name), "image_corrupt", "layer 1 of 1 is corrupt");
    fs::write(&stored, whole).unwrap();
    run(&name).success();
}

#[test]
fn a_login_opens_an_image_to_its_user_alone_and_is_never_shown() {
    if !can_run_images() {
        return;
    }
    let (cluster, registry) = (Dev::new().start(), Registry::private());
    let (name, digest) = registry.push("app", &Image::busybox(), json!({}));
    let with_login = |password: &str, args: &[&str]| {
        let auth = shell(&cluster.path(""), &format!("printf ann:{password} | base64"));
        let config = json!({"auths": {&registry.address: {"auth": auth.trim()}}});
        fs::write(cluster.path("config.json"), config.to_string()).unwrap();
        Output::of(cluster.command(args).env("DOCKER_CONFIG", cluster.path("")))
    };
    let env = ["run", "--image", &name, "--", "env"];
    assert_fails(&cluster.run(&env), "image_access_denied", "docker login");
    assert_fails(&with_login("wrong", &env), "image_access_denied", "refused the login of ann");
    assert!(!with_login(PASSWORD, &env).success().contains(PASSWORD));

    let job = with_login(PASSWORD, &["submit", "--image", &name, "--", "sleep", "600"]).success();
    let question = json!({"id": job.trim(), "with_spec": true}).to_string();
    let subject = format!("tender.v1.api.{}.job.status", cluster.user());
    let answer = cluster.framework("asker").request(&subject, &[], question.as_bytes());
    let answer = String::from_utf8_lossy(&answer.payload);
    assert!(answer.contains(&name) && !answer.contains(PASSWORD), "{answer}");
    assert!(!cluster.dev.stderr().contains(PASSWORD));
    assert_eq!(shell(&cluster.dir(), &format!("grep -rl {PASSWORD} agents || true")), "");

    let mut bob = Framework::connect_as(&cluster.connection(), "bob", "borrower");
    bob.call("subscribe", json!({"suppressed": true}));
    bob.call("demand", json!({"wants": []}));
    bob.call("revive", json!({}));
    for (id, image) in
        [("tag", name.clone()), ("digest", name.replace(":latest", &format!("@{digest}")))]
    {
        let end = bob.run(json!({"id": id, "command": ["true"], "image": image}));
        assert_eq!(end["reason"], "image_access_denied", "{end}");
    }
}

#[test]
fn twenty_tasks_that_start_together_pull_once() {
    if !can_run_images() {
        return;
    }
    let (cluster, registry, image) = (Dev::new().start(), Registry::open(), Image::busybox());
    let (name, digest) = registry.push("app", &image, json!({}));
    let script =
        "touch here.$TENDER_TASK_INDEX; until [ $(ls here.* | wc -l) = 20 ]; do sleep 0.2; done";
    run_in(&cluster, &name, &["--array", "1-20", "--cpus", "0.2"], script).success();
    assert_eq!(registry.downloads_of(&image.layers[0]), 1);

    // A tag is looked up afresh, and a digest needs no registry.
    registry.push("app", &image.layer("touch newer", "gzip"), json!({}));
    run_in(&cluster, &name, &[], "test -e /newer").success();
    drop(registry);
    run_in(&cluster, &name.replace(":latest", &format!("@{digest}")), &[], "test ! -e /newer")
        .success();
}

/// The address of a way to the registry on which each connection stalls after half a MiB.
fn stalling(registry: &Registry) -> String {
    let (listener, behind) = (TcpListener::bind("127.0.0.1:0").unwrap(), registry.address.clone());
    let address = listener.local_addr().unwrap().to_string();
    spawn(move || {
        for client in listener.incoming() {
            let (client, server) = (client.unwrap(), TcpStream::connect(&behind).unwrap());
            let (to_client, from_server) =
                (client.try_clone().unwrap(), server.try_clone().unwrap());
            spawn(move || copy(&mut &client, &mut &server));
            spawn(move || copy(&mut from_server.take(1 << 19), &mut &to_client));
        }
    });
    address
}

#[test]
fn a_long_pull_shows_its_progress_holds_up_nothing_and_can_be_killed() {
    if !can_run_images() {
        return;
    }
    let (cluster, registry) =
        (Dev::new().option("--pull-timeout", "10m").start(), Registry::open());
    let (name, _) = registry.push("app", &Image::busybox(), json!({}));
    let slow = name.replace(&registry.address, &stalling(&registry));
    let mut run = cluster.spawn(&["run", "--image", &slow, "--", "true"]);
    let mut framework = cluster.declared_framework("watcher");
    framework.launch(json!({"id": "t", "command": ["true"], "image": slow}), &[]);
    let progress = "0.5 MiB of 1.0 MiB downloaded, at layer 1 of 1";
    let is_told =
        |it: &serde_json::Value| it["message"].as_str().is_some_and(|it| it.contains(progress));
    assert_eq!(framework.next(|_, it| is_told(it)).1["state"], "staging");
    wait_until("tender run to show progress", || run.stderr().contains(progress));
    assert_contains(&cluster.run(&["why", "1"]).success(), progress);
    cluster.run(&["run", "--", "true"]).success();

    framework.call("kill", json!({"tasks": ["t"]}));
    assert_eq!(framework.final_update("t")["state"], "killed");
    run.press_ctrl_c();
    assert_eq!(run.wait().code, 130);
    wait_until("the pull to be cleared away", || {
        fs::read_dir(cluster.dir().join("agents/dev-1/images/work")).unwrap().count() == 0
    });
}

#[test]
fn a_registry_that_says_nothing_is_given_up() {
    if !can_run_images() {
        return;
    }
    let cluster = Dev::new().option("--pull-timeout", "300ms").start();
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let name = format!("{}/app", silent.local_addr().unwrap());
    assert_fails(
        &run_in(&cluster, &name, &[], "true"),
        "image_pull_failed",
        "has sent nothing for 300ms",
    );
}

#[test]
fn an_agent_that_cannot_run_images_is_not_chosen_and_why_says_so() {
    if !can_run_images() {
        return;
    }
    let cluster = Dev::new().env("TENDER_RUNC", "/nonexistent").start();
    let image = Image::busybox().archive(&cluster.path("a.tar"), json!({"Cmd": ["true"]}));
    let why_not = "1 agent cannot run images: dev-1 (TENDER_RUNC is /nonexistent";
    assert_contains(&cluster.run(&["submit", "--image", &image]).stderr, why_not);

    let mut classic = cluster.framework("classic");
    classic.call("subscribe", json!({}));
    let (offer, resources) = (classic.offer(), json!({"cpus": 1, "mem_mib": 128}));
    assert_eq!(offer["runs_images"], false);
    let task = json!({"id": "t", "command": ["true"], "image": image, "resources": resources});
    let reply = classic.call("accept", json!({"offers": [offer["id"]], "tasks": [task]}));
    assert_contains(&reply["rejected"].to_string(), "cannot run images");
    classic.call("teardown", json!({}));

    let mut declared = cluster.declared_framework("declared");
    declared
        .call("demand", json!({"wants": [{"id": "w", "image": image, "resources": resources}]}));
    assert_contains(&cluster.run(&["why", "--framework", "declared"]).success(), why_not);
    let mut able =
        cluster.command(&["agent", "--name", "able", "--run-as", "root", "--dir", "agents/able"]);
    let _able = Process::spawn(able.args(["--resources", "gpus=0"]));
    let (_, offer) = declared.next(|kind, it| kind == "offers" && it["want"] == "w");
    assert_eq!((&offer["agent"], &offer["runs_images"]), (&json!("able"), &json!(true)));
    // It has its want's image, and that image's command.
    declared.call(
        "accept",
        json!({"offers": [offer["id"]], "tasks": [{"id": "t", "resources": resources}]}),
    );
    assert_eq!(declared.final_update("t")["state"], "finished");
}
