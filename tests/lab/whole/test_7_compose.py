"""deploy/docker-compose.yml on pure cgroup v2. It comes last, since Docker changes the guest's firewall."""

import json
import subprocess

import pytest
from conftest import as_documented
from guests import HERE, head, node, wait_until
from jobs import wait_for_agents
from test_3_without_root import LIMITED, LIMITS

REPOSITORY = HERE / "../../.."
IMAGES = ["tender-test/base", "tender-test/nats"]
UNITS = {head: "tender-{agent,login,keeper,server,nats}", node: "tender-{agent,login}"}
BUILD = """cp /usr/bin/tender .
docker build -f deploy/Dockerfile --target prebuilt --build-arg BASE_IMAGE=tender-test/base -t localhost/tender .
echo NATS_IMAGE=tender-test/nats >deploy/.env
"""
CLI = "cd deploy; docker compose run --rm cli"


def on_host(*command):
    return subprocess.check_output(command, cwd=REPOSITORY)


@pytest.fixture
def docker():
    """On `node`, where NATS' ports are free."""
    on_host("tests/tools/compose")
    node.root.run("tar -x", on_host("tar", "-c", "LICENSE", "deploy"))
    # An older package, given with --from, brings it along.
    node.root.attempt("systemctl stop nats-server")
    # Emulated CPUs cannot carry two clusters.
    for guest, units in UNITS.items():
        guest.root.run(f"systemctl stop {units}")
    node.root.run("systemctl start docker")
    try:
        node.root.run("docker load", on_host("docker", "save", *IMAGES))
        node.root.run(BUILD)
        yield
    finally:
        node.root.attempt("cd deploy; docker compose logs --tail 5")
        node.root.attempt("cd deploy; docker compose --profile cli down --volumes")
        node.root.run("systemctl stop docker.socket docker containerd")
        node.root.run("ip link delete docker0")
        for guest, units in UNITS.items():
            guest.root.run(f"systemctl start {units}")
        wait_for_agents()


def test_compose_runs_the_main_job_with_limits(docker):
    assert node.root.run("docker info --format {{.CgroupVersion}}") == "2\n"
    node.root.run("cd deploy; docker compose up -d")

    def three_agents_are_up():
        rows = json.loads(node.root.attempt(f"{CLI} agents --json").stdout or "[]")
        return [row["state"] for row in rows] == ["active"] * 3

    wait_until("three agents are up", three_agents_are_up)
    main_job = "tender run --local --array 1-8 -- sh -c 'echo task $TENDER_TASK_INDEX'"
    printed = as_documented(node.root, main_job, tender=CLI, **{" --local": ""})
    assert sorted(printed.splitlines()) == [f"task {n}" for n in range(1, 9)]
    assert node.root.run(f"{CLI} run {LIMITED}") == LIMITS
    greedy = node.root.attempt(f"{CLI} run --mem 32M -- tail /dev/zero")
    assert greedy.returncode == 137
    assert "out_of_memory" in greedy.stderr
