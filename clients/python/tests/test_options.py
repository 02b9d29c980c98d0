"""Paths, ranges, sizes and times, and what a job inherits."""

import os
import re
from datetime import timedelta
from pathlib import Path

import pytest
import tender
from tender import codec, inherited, values

REPOSITORY = Path(__file__).parents[3]


def rust_list(file, name):
    text = (REPOSITORY / file).read_text()
    return re.findall(
        r'"(.*?)"', re.search(rf"const {name}:.*?=(.*?)];", text, re.DOTALL)[1]
    )


def test_the_variables_left_out_are_those_of_the_command():
    options, job = "clients/cli/src", "bus-schema/src/v1/job.rs"
    theirs = [
        *rust_list(f"{options}/inherited.rs", "LOCAL"),
        *rust_list(f"{options}/inherited.rs", "OF_A_RANK"),
        *rust_list(job, "VARIABLES"),
        *rust_list(job, "GANG_VARIABLES"),
    ]
    assert set(inherited.LEFT_OUT) <= set(theirs)
    assert [
        it for it in theirs if not inherited._is_among(inherited.LEFT_OUT, it)
    ] == []
    assert [*inherited.FOR_AN_IMAGE] == rust_list(f"{options}/image.rs", "INHERITED")


def test_values_are_read_as_people_write_them():
    assert {values.mib(it) for it in ("1.5G", "1536m", "1.5 GiB", "1.5GB")} == {1536}
    times = ["90m", "90M", "1h 30m", "1.5h", "1:30:00", "90:00", "0-1:30", " 5400s"]
    assert {values.seconds(it) for it in [*times, 5400, timedelta(hours=1.5)]} == {5400}
    assert values.indexes(range(1_000_000)) == "0-999999:1"
    assert values.indexes([30, 0, 10, 20, 20, 31]) == "0-30:10,31"
    assert values.indexes(0) == "0"


@pytest.mark.parametrize(
    ("option", "bad", "hint"),
    [
        ("mem", [16, "16", "-1G", "lots"], "'16G'"),
        ("time", ["90", "", "soon", "-5m", "1:2:3:4"], "'90m'"),
        ("array", [[], range(0), [-1], [1.5], range(10**12)], "indexes"),
    ],
)
def test_a_value_that_could_be_misread_is_refused(option, bad, hint):
    for value in bad:
        with pytest.raises(tender.BadMessage, match=hint):
            tender.job(["true"], **{option: value})


def test_no_message_carries_the_clusters_credentials():
    env, needs = {"NATS_PASSWORD": "secret", "KEPT": "1"}, tender.resources()
    for message in (
        tender.JobSpec(resources=needs, env=env),
        tender.Task(id="t", resources=needs, env=env),
        tender.TaskCopy(id="t", env=env),
    ):
        assert codec.parse(codec.encode(message))["env"] == {"KEPT": "1"}


def test_a_job_inherits_as_from_the_command_line(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("COLOUR", "SSH_AUTH_SOCK", "NATS_PASSWORD", "RANK"):
        monkeypatch.setenv(name, "set")
    monkeypatch.setenv("NOT_TEXT", os.fsdecode(b"\xff"))
    line = "echo $PWD $COLOUR $LR -$SSH_AUTH_SOCK$NATS_PASSWORD$RANK-"
    job = tender.job(
        line, mem="64M", env={"LR": 0.1}, output=Path("out-%a"), array=[4, 9]
    )
    with tender.connect_blocking(cluster) as client:
        assert client.wait(client.submit(job)).job.exit_code == 0
    for index in (4, 9):
        assert Path(f"out-{index}").read_text() == f"{tmp_path} set 0.1 --\n"
    bare = tender.job(["true"], inherit=False, gpu_mem="10G")
    assert bare.gpu_mem_mib == 10240
    assert (bare.env, bare.workdir, bare.resources.mem_mib) == ({}, None, 2048)


def test_a_plain_spec_takes_paths_ranges_and_the_whole_environment(
    cluster, tmp_path, monkeypatch
):
    monkeypatch.setenv("NATS_PASSWORD", "secret")
    spec = tender.JobSpec(
        command=[Path("/bin/sleep"), "600"],
        resources=tender.resources(mem="64M"),
        workdir=tmp_path,
        array=range(0, 6, 2),
        time_limit_secs=timedelta(minutes=5),
        env=os.environ,
    )
    with tender.connect_blocking(cluster) as client:
        id = client.submit(spec)
        stored = client.status(id, with_spec=True).spec
        client.cancel(id, [0, 2, 4])
        assert client.wait(id).job.state == "cancelled"
    assert (stored.array, stored.time_limit_secs) == ("0-4:2", 300)
    assert "PATH" in stored.env and "NATS_PASSWORD" not in stored.env
