"""The head, with NATS, the server and an agent, loses power under a stream of submits."""

import json
import random
import time
from collections import Counter

from guests import head, node, wait_until
from jobs import SMALL, wait_for_agents

CUTS = 10
# It runs on the guest that stays up, and notes only what was acknowledged.
STREAM = f"""
cd /var/tmp
note='echo $TENDER_JOB_ID.$TENDER_ATTEMPT >>/var/tmp/ran-$USER; sync /var/tmp/ran-$USER'
until [ -e stop ]; do
    name=$USER-$$-$((count += 1))
    id=$(tender submit {SMALL} --name $name -- sh -c "$note") || {{ sleep 8; continue; }}
    echo $id $name >>told-$USER
    [ $USER != ops ] || {{ tender role set $name --weight 2 && echo $name >>settings; }}
    sleep 2
done
"""
USERS = ("ann", "ops")


def lines(guest, files):
    return guest.root.run(f"cd /var/tmp; cat {files} || true").splitlines()


def test_power_cuts_lose_nothing_that_was_acknowledged():
    seed = time.time_ns()
    print("seed", seed)
    chance = random.Random(seed)
    node.root.run("cd /var/tmp; rm -f stop settings told-* ran-*")
    head.root.run("rm -f /var/tmp/ran-*")
    # Their homes are on the head, so they bring what they need.
    node.root.write("/var/tmp/stream", STREAM)
    for user in USERS:
        getattr(node, user).run(f"cp -rT .tender /var/tmp/login-{user}")
        node.root.run(
            f"systemd-run --collect --unit stream-{user} --uid {user} --setenv HOME=/var/tmp "
            f"--setenv TENDER_ENV_FILE=/var/tmp/login-{user}/env bash /var/tmp/stream"
        )
    # Only what Tender itself has synced is at stake.
    head.root.run("sync")
    try:
        for _ in range(CUTS):
            goal = len(lines(node, "told-*")) + chance.randint(2, 4)
            wait_until(
                "more is submitted", lambda n=goal: len(lines(node, "told-*")) >= n
            )
            head.cut_power(after=chance.uniform(0, 3))
    finally:
        node.root.run("touch /var/tmp/stop")
    wait_for_agents()
    streams = "systemctl is-active stream-ann stream-ops"
    wait_until("the streams end", lambda: not node.root.succeeds(streams))

    def all_ended():
        jobs = json.loads(head.ops.run("tender jobs --json"))
        return all(job["state"] not in ("queued", "running") for job in jobs) and jobs

    jobs = {job["id"]: job for job in wait_until("all jobs end", all_ended)}
    told = [line.split() for line in lines(node, "told-*")]
    assert len(told) >= 2 * CUTS
    assert [(job, jobs.get(job, {}).get("name")) for job, _ in told] == [
        *map(tuple, told)
    ]
    roles = json.loads(head.ops.run("tender roles --json"))
    weighted = {role["name"] for role in roles if role["weight"] == 2}
    assert set() < set(lines(node, "settings")) <= weighted
    ran = Counter(lines(head, "ran-*") + lines(node, "ran-*"))
    assert max(ran.values()) == 1, ran.most_common(3)
    finished = {job for job, _ in told if jobs[job]["state"] == "finished"}
    assert finished <= {attempt.split(".")[0] for attempt in ran}
    print(len(told), "acknowledged:", Counter(jobs[job]["state"] for job, _ in told))
    assert len(finished) == len(told)
