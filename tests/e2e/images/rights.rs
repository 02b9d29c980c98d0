use std::process::Command;

use serde_json::json;

use super::*;

#[test]
fn a_container_has_its_users_rights_and_no_more() {
    if !can_run_images() {
        return;
    }
    let cluster = Dev::new().start();
    let _agent = cluster.agent(
        "plain",
        &["--run-as", "nobody", "--allow-new-privileges", "--attribute", "as=nobody"],
    );
    let links = format!("ln -s /theirs way; ln -s {} dev", cluster.path("theirs").display());
    let image = Image::busybox().layer(&links, "gzip").archive(&cluster.path("a.tar"), json!({}));
    let prepare = "mkdir -p mine theirs closed/open; chown nobody mine; echo data >theirs/file
        cp a.tar closed/open; chmod 700 closed; chmod 777 closed/open; ln -s ../closed/open mine/link; chmod 644 a.tar";
    shell(&cluster.path(""), prepare);
    let run = |image: &str, options: &[&str], script| {
        run_in(&cluster, image, &[&["--constraint", "as==nobody"], options].concat(), script)
    };

    let volumes =
        ["--volume", "mine:/out", "--volume", "mine:/in:ro", "--volume", "theirs/file:/etc/one"];
    let script = "whoami; grep -E '^(CapPrm|NoNewPrivs)' /proc/self/status; cat /etc/one
        touch /out/made /made $HOME/made $TENDER_SANDBOX/made && ! touch /in/not && ! touch theirs/not && ! ls closed";
    let seen = run(&image, &volumes, script).success();
    assert_eq!(seen, "nobody\nCapPrm:\t0000000000000000\nNoNewPrivs:\t1\ndata\n");
    assert_eq!(shell(&cluster.path(""), "stat -c %U mine/made"), "nobody\n");

    let refused = |options: &[&str], reason| {
        assert_fails(&run(&image, options, "true"), reason, "Permission denied")
    };
    refused(&["--volume", "closed/open:/in"], "volume_unusable");
    refused(&["--volume", "mine/link:/in"], "volume_unusable");
    refused(&["--workdir", "closed/open"], "workdir_unusable");
    refused(&["--output", "theirs/log"], "output_unusable");
    let insider =
        Process::spawn(Command::new("sleep").arg("600").current_dir(cluster.path("closed/open")));
    refused(&["--output", &format!("/proc/{}/cwd/log", insider.pid())], "output_unusable");
    // A mount point in a volume is made on the host.
    refused(&["--volume", "theirs:/theirs", "--volume", "mine:/way/new"], "volume_unusable");
    assert_eq!(shell(&cluster.path(""), "ls theirs"), "file\n");
    assert_fails(
        &run("oci-archive:closed/open/a.tar", &[], "true"),
        "image_access_denied",
        "Permission denied",
    );

    let mut host = cluster.command(&["run", "--constraint", "as==nobody", "--"]);
    assert_contains(
        &Output::of(host.args(["ls", "agents/plain/images/ready"])).stderr,
        "Permission denied",
    );
}
