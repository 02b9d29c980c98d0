"""A whole Tender framework: it runs one task, and needs only nats-py and JSON.

set -a; . ~/.local/state/tender/dev/env; set +a; python3 examples/framework.py
"""

import asyncio
import json
import os
import sys
from typing import Any

import nats

NEEDS = {"cpus": 1, "mem_mib": 128}
TASK = {"id": "hello", "command": ["echo", "hello"], "resources": NEEDS}


async def main() -> int:
    user = os.environ["NATS_USER"]
    bus = await nats.connect(
        os.environ["NATS_URL"],
        user=user,
        password=os.environ["NATS_PASSWORD"],
        inbox_prefix=f"_INBOX_{user}",
    )

    async def call(verb: str, **body: object) -> Any:
        subject = f"tender.v1.call.{user}.example.{verb}"
        answer = await bus.request(subject, json.dumps(body).encode(), timeout=5)
        reply = json.loads(answer.data)
        if "error" in reply:
            sys.exit(f"{verb} was refused: {reply['error']['message']}")
        print(verb, reply)
        return reply

    events = await bus.subscribe(f"tender.v1.event.{user}.example")
    await call("subscribe")
    declined = launched = False
    async for message in events.messages:
        event = json.loads(message.data)["event"]
        for offer in event.get("offers", []):
            fits = all(offer["resources"][kind] >= NEEDS[kind] for kind in NEEDS)
            if declined and fits and not launched:
                reply = await call("accept", offers=[offer["id"]], tasks=[TASK])
                launched = bool(reply["accepted"])
            else:
                await call("decline", offers=[offer["id"]], refuse_secs=5)
            if not declined:
                # Only to show the verbs: reviving also clears the filter just set.
                await call("suppress")
                await call("revive")
                declined = True
        for update in event.get("updates", []):
            print("task", update["task"], update["state"], "on", update["agent"])
            if update["final"]:
                seen = {"task": update["task"], "version": update["version"]}
                await call("ack", updates=[seen])
                await call("teardown")
                await bus.close()
                return 0 if update["state"] == "finished" else 1
        if "heartbeat" in event:
            await call("heartbeat")
    return 1


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
