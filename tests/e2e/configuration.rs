//! The files of options for the server and the agent.

use std::fs;

use crate::support::{Dev, Output, assert_contains, scratch, tender};

#[test]
fn an_agent_takes_options_from_its_file_however_that_was_saved_and_flags_replace_them() {
    let cluster = Dev::new().option("--agents", 0).start();
    cluster.run(&["manual", "."]).success();
    let own = "attribute = [\"rack=r1\", \"room=é 2\"]\nport_range = \"30000-30004\"\nresources = \"cpus=9\"\n\
               allow-busy-gpus = true\nlauncher-scope = false\n";
    let text = fs::read_to_string(cluster.path("agent.toml")).unwrap() + own;
    fs::write(cluster.path("agent.toml"), format!("\u{feff}{}", text.replace('\n', "\r\n")))
        .unwrap();
    let _agent = cluster.agent("a", &["--config", "agent.toml", "--resources", "cpus=3,gpus=0"]);
    let row = &cluster.list(&["agents"])[0];
    assert_eq!([&row["attributes"]["rack"], &row["attributes"]["room"]], ["r1", "é 2"]);
    assert_eq!([&row["total"]["cpus"], &row["total"]["ports"]], [3, 5]);
    assert_eq!(row["version"], env!("CARGO_PKG_VERSION"));
}

#[test]
fn a_mistake_in_a_file_is_named_with_its_line() {
    let folder = scratch();
    let path = folder.path().join("server.toml");
    let start = || Output::of(tender(&["server", "--config"]).arg(&path));
    assert_contains(&start().stderr, "cannot read");
    for (line, words) in [
        ("shard = 4", "line 2: \"shard\" is no option; the nearest is shards"),
        ("shards = 0", "line 2: invalid value '0' for '--shards"),
        ("shards = [1]", "line 2: shards takes a text in quotes"),
        ("open = \"yes\"", "line 2: open is true or false"),
        ("http = 127.0.0.1:80", "line 2"),
        ("[server]", "line 2: \"server\" is no option"),
    ] {
        fs::write(&path, format!("# Ours\n{line}\n")).unwrap();
        let run = start();
        assert_eq!(run.code, 1, "{run:?}");
        assert_contains(&run.stderr, "server.toml");
        assert_contains(&run.stderr, words);
    }
}
