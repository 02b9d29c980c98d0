//! What the pages show.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::json;
use tender_bench::{Fleet, FleetOptions};

use super::browser::{ARROW_RIGHT, Browser, ENTER};
use super::submit;
use crate::support::*;

/// Each agent has 8 GPUs.
fn emulated(agents: u32) -> (Cluster, Fleet) {
    let cluster = Dev::new().option("--agents", 0).start();
    let options = FleetOptions { prefix: "gpu".into(), ..FleetOptions::new(agents) };
    let fleet = registered(&cluster, &options);
    (cluster, fleet)
}

fn registered(cluster: &Cluster, options: &FleetOptions) -> Fleet {
    let mut fleet = Fleet::start(&cluster.connection(), options).unwrap();
    fleet.registered().unwrap();
    fleet
}

#[test]
fn the_first_page_says_why_gpus_are_idle_and_keeps_up() {
    let (mut cluster, _fleet) = emulated(4);
    let Some(browser) = Browser::start(&cluster.env["TENDER_HTTP"]) else { return };
    browser.open("/");
    browser.sees("#summary", "32 are free, and nothing waits for a GPU.");
    browser.sees_exactly(32, ".agent .gpu.free");
    browser.evaluate("window.wasNotReloaded = true");

    cluster.run(&["role", "set", "vision", "--limit", "gpus=16"]).success();
    let train = submit(&cluster, "--name train --role vision --gpus 8 --array 1-3 -- sleep 600");
    let idle = "--name notebook --role lab --gpus 2 --env EMULATED_UTILISATION=0 -- sleep 600";
    let notebook = submit(&cluster, idle);
    submit(&cluster, "--name serve --role lab --gpus 0.5 -- sleep 600");
    browser.sees("h1", "17 of 32 GPUs are busy.");
    let because =
        format!("13 are free while job {train} waits because it would exceed its role's limit.");
    browser.sees("#summary", &format!("{because} 2 are allocated but idle."));
    browser.sees(".notes", &format!("Job {notebook} (notebook)"));
    for (count, state) in [(16, "busy"), (1, "partial"), (2, "idle"), (13, "free")] {
        assert_eq!(browser.count(&format!(".agent .gpu.{state}")), count, "{state}");
    }
    browser.sees("#queue", "role vision has a limit of 16 GPUs and holds 16");
    browser.sees("#roles", "16 GPUs, entitled to 16");
    browser.sees_exactly(1, "#use .area-idle");
    assert_eq!(browser.evaluate("window.wasNotReloaded"), true);
    browser.inspect("overview");

    browser.click("#queue td a");
    browser.sees("#why", "It would exceed its role's limit");
    browser.sees("#job", "1 queued, 2 running");
    browser.inspect("waiting-job");
    browser.open("/?state=idle");
    browser.sees_exactly(1, ".agent");
    browser.click(".agent");
    browser.sees("#gpus", "allocated but idle");
    browser.sees("#gpus", "notebook");
    browser.inspect("agent");
    browser.open("/agents/nobody");
    browser.sees("main", "There is no agent nobody");

    browser.open("/");
    browser.sees("h1", "17 of 32");
    cluster.run(&["role", "set", "vision", "--limit", "none"]).success();
    browser.sees("h1", "25 of 32");
    browser.sees("#queue", "Nothing is waiting.");
    cluster.dev.stop(Signal::SIGTERM);
    browser.sees("#banner", "The cluster cannot be reached. This page is ");
    browser.sees("h1", "25 of 32");
    browser.inspect("stale");
}

#[test]
fn frameworks_that_hoard_or_only_decline_stand_out() {
    let (cluster, _fleet) = emulated(6);
    let Some(browser) = Browser::start(&cluster.env["TENDER_HTTP"]) else { return };
    let mut picky = cluster.framework("picky");
    picky.call("subscribe", json!({}));
    for _ in 0..6 {
        let offer = picky.offer();
        picky.call("decline", json!({"offers": [offer["id"]], "refuse_secs": 600}));
    }
    let mut hoarder = cluster.framework("hoarder");
    hoarder.call("subscribe", json!({}));
    hoarder.offer();
    let trainer = cluster.declared_framework("trainer");
    let want = json!({"id": "huge", "resources": {"cpus": 1, "mem_mib": 64, "gpus": 16}});
    trainer.call("demand", json!({"wants": [want]}));

    browser.open("/frameworks");
    browser.sees("tbody tr:nth-child(1)", "hoards offers");
    browser.sees("tbody tr:nth-child(1)", ".hoarder");
    browser.sees("tbody tr:nth-child(2)", "only declines");
    browser.sees("tbody tr:nth-child(2)", ".picky");
    assert_eq!(browser.count("tr.bad, tr.warn"), 2);
    browser.inspect("frameworks");
    browser.click("tr.bad a");
    browser.sees(".callout", "It leaves offers unanswered");
    browser.sees("#offers", "lapsed");
    browser.inspect("framework");

    trainer.call("heartbeat", json!({}));
    browser.open("/");
    browser.sees(".notes", ".hoarder sits on");
    browser.sees("#queue", "want huge");
    browser.sees("#queue", "No agent could ever run it");
}

#[test]
fn markup_stays_text_and_logs_are_live_on_a_cluster_without_gpus() {
    let cluster = Dev::new().start();
    let Some(browser) = Browser::start(&cluster.env["TENDER_HTTP"]) else { return };
    let name = "<script>window.ran=1</script><img src=x onerror=window.ran=1>";
    let script = format!(
        "seq 400000; echo '{name}'; until [ -e go ]; do sleep 0.1; done; \
         printf 'half\\rlater é\\n'; echo oops >&2; exit 3"
    );
    let run =
        |cpus| cluster.run(&["submit", "--name", name, "--cpus", cpus, "--", "sh", "-c", &script]);
    let job = run("3").success();
    (0..3).for_each(|_| drop(run("4").success()));
    let stays_text = |page: &str| {
        assert_eq!(browser.count("main script, main img"), 0);
        assert_eq!(browser.evaluate("window.ran ?? 0"), 0);
        browser.inspect(page);
    };

    browser.open("/");
    browser.sees("h1", "3 of 4 CPUs are allocated.");
    browser.sees("#queue", name);
    browser.sees("#queue", "and 2 more jobs like it");
    assert!(!browser.text("main").contains("GPU"), "{}", browser.text("main"));
    stays_text("cpu-overview");
    browser.click(".agent");
    browser.sees("#tasks", name);
    stays_text("cpu-agent");
    browser.click("nav a[href='/jobs']");
    browser.sees("#jobs", name);
    stays_text("jobs");

    browser.click(&format!("a[href='/jobs/{}']", job.trim()));
    browser.sees("h1", name);
    browser.log_in(cluster.user(), &cluster.env["NATS_PASSWORD"]);
    browser.sees("#command", "seq 400000");
    browser.sees(".log", &format!("\n400000\n{name}\n"));
    browser.sees("#output", "This is only the end.");
    browser.sees("#use", "of 6 GiB");
    stays_text("running-job");
    fs::write(cluster.path("go"), "").unwrap();
    browser.sees(".log", "\nlater é\n");
    browser.sees("#failures", "oops");
    browser.sees("#attempts", "Index 0, attempt 1");
    browser.sees("#history", "Ended as failed");
    stays_text("job");
    browser.click("#output .choice button:last-child");
    browser.sees(".log[aria-label=stderr]", "oops");
    browser.click("nav a[href='/usage']");
    browser.sees("#usage", cluster.user());
    stays_text("usage");
    browser.open("/usage?period=last");
    browser.sees("#usage", "No job ran in this period.");
}

#[test]
fn the_first_page_stays_usable_with_a_thousand_agents() {
    let cluster = Dev::new().option("--agents", 0).start();
    // A rack at a time. Agents repeat their registration until it is answered, so a thousand at once
    // can bury an unoptimised server that has only part of a core.
    let rack = |number| {
        let prefix = format!("rack{number}");
        registered(&cluster, &FleetOptions { prefix, connections: 1, ..FleetOptions::new(100) })
    };
    let _racks: Vec<Fleet> = (0..10).map(rack).collect();
    let Some(browser) = Browser::start(&cluster.env["TENDER_HTTP"]) else { return };
    submit(&cluster, "--name train --gpus 8 --array 1-600 -- sleep 600");
    browser.open("/");
    browser.sees("h1", "4,800 of 8,000 GPUs are busy.");
    browser.sees_exactly(8000, ".agent .gpu");
    let queue_top = browser.evaluate("document.querySelector('#queue').offsetTop");
    assert!(queue_top.as_u64().unwrap() < 900, "the tiles push the queue to {queue_top}");

    // The keyboard's place outlives an update.
    browser.press(".agent", ARROW_RIGHT);
    submit(&cluster, "--name idle --gpus 8 --env EMULATED_UTILISATION=0 -- sleep 600");
    browser.sees_exactly(8, ".agent .gpu.idle");
    assert_eq!(browser.evaluate("document.activeElement.pathname"), "/agents/rack0-002");
    browser.inspect("thousand");

    browser.resize(360, 740);
    browser.click("[data-state=idle]");
    browser.sees_exactly(1, ".agent");
    browser.click("[data-state=idle]");
    browser.press("input[type=search]", "rack7-077");
    browser.sees(".agents", "rack7-077");
    browser.sees_exactly(1, ".agent");
    browser.press(".agent", ENTER);
    browser.sees("h1", "rack7-077");
}
