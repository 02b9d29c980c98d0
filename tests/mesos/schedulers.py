"""One simple scheduler on each real client library, and a bare HTTP caller."""

import base64
import http.client
import json
import os
import threading
import time

import pymesos
from avmesos.client import MesosClient

GATEWAY = os.environ["GATEWAY"]
PATH = "/api/v1/scheduler"
LIVE = ("TASK_STAGING", "TASK_RUNNING")


def wait_for(what, answer):
    deadline = time.monotonic() + 60
    while not (found := answer()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return found


def task(name, script=None, cpus=0.1, gpus=0, **fields):
    amounts = {"cpus": cpus, "mem": 64, "gpus": gpus}
    resources = [
        {"name": kind, "type": "SCALAR", "scalar": {"value": amount}}
        for kind, amount in amounts.items()
    ]
    info = {"name": name, "task_id": {"value": name}, "resources": resources}
    return info | {"command": {"value": script}} | fields


def scalars(holder):
    return {
        r["name"]: r["scalar"]["value"] for r in holder["resources"] if "scalar" in r
    }


class Scheduler:
    """Launches what is in `waiting` on the first offer that holds it."""

    def __init__(self):
        self.id = None
        self.subscriptions = 0
        self.waiting, self.offers, self.updates, self.errors = [], [], [], []
        self.refuse_seconds = 0.2

    def fill(self, offer):
        left, chosen = scalars(offer), []
        for info in list(self.waiting):
            needs = scalars(info)
            if all(left.get(kind, 0) >= amount for kind, amount in needs.items()):
                left = {kind: left[kind] - needs.get(kind, 0) for kind in left}
                self.waiting.remove(info)
                chosen.append(info | {"agent_id": offer["agent_id"]})
        self.offers.append(offer)
        return chosen

    def await_state(self, name, state):
        def found():
            own = [u for u in self.updates if u["task_id"]["value"] == name]
            match = next((u for u in own if u["state"] == state), None)
            assert match or all(u["state"] in LIVE for u in own), own
            return match

        return wait_for(f"{name} to be {state}", found)

    def run(self, info, state="TASK_FINISHED"):
        self.waiting.append(info)
        return self.await_state(info["name"], state)


class Pymesos(Scheduler, pymesos.Scheduler):
    def __init__(self, waiting=(), login=(None, None), acks=True, **info):
        super().__init__()
        self.waiting += waiting
        self.driver = pymesos.MesosSchedulerDriver(
            self,
            {"user": "root", "name": "Test: pymesos"} | info,
            GATEWAY,
            implicit_acknowledgements=acks,
            principal=login[0],
            secret=login[1],
        )
        self.driver.start()
        wait_for("pymesos to subscribe", lambda: self.subscriptions)

    def registered(self, driver, framework_id, master):
        self.id = framework_id["value"]
        self.subscriptions += 1

    def reregistered(self, driver, master):
        self.registered(driver, {"value": driver.framework_id}, master)

    def resourceOffers(self, driver, offers):
        filters = {"refuse_seconds": self.refuse_seconds}
        for offer in offers:
            tasks = self.fill(offer)
            launch = {"type": "LAUNCH", "launch": {"task_infos": tasks}}
            driver.acceptOffers(offer["id"], [launch], filters)

    def statusUpdate(self, driver, status):
        self.updates.append(status)

    def error(self, driver, message):
        self.errors.append(message)
        driver.stop(failover=True)

    def kill(self, status):
        self.driver.killTask(status["task_id"])

    def stop(self, failover=False):
        self.driver.stop(failover)
        self.driver.join()


class Decliner(Pymesos):
    def resourceOffers(self, driver, offers):
        self.offers += offers
        for offer in offers:
            driver.declineOffer(offer["id"], {"refuse_seconds": 5})


class Avmesos(Scheduler):
    """Unlike pymesos, it does not add GPU_RESOURCES to its capabilities."""

    def __init__(self, waiting=(), login=(None, None)):
        super().__init__()
        self.waiting += waiting
        self.client = MesosClient([f"http://{GATEWAY}"], frameworkName="avmesos")
        self.client.set_credentials(*login)
        self.client.on(MesosClient.SUBSCRIBED, self.on_subscribed)
        self.client.on(MesosClient.OFFERS, self.on_offers)
        self.client.on(MesosClient.UPDATE, lambda it: self.updates.append(it["status"]))
        threading.Thread(target=self.client.register, daemon=True).start()
        wait_for("avmesos to subscribe", lambda: self.id)

    def on_subscribed(self, driver):
        self.driver, self.id = driver, driver.frameworkId

    def on_offers(self, offers):
        for offer in offers:
            if tasks := self.fill(offer.get_offer()):
                offer.accept(tasks)
            else:
                offer.decline({"filters": {"refuse_seconds": self.refuse_seconds}})

    def kill(self, status):
        self.driver.kill(status["agent_id"]["value"], status["task_id"]["value"])

    def stop(self):
        self.client.tearDown()
        self.driver.tearDown()


def post(body, headers=(), login=None):
    headers = {"Content-Type": "application/json"} | dict(headers)
    if login:
        pair = base64.b64encode(":".join(login).encode()).decode()
        headers["Authorization"] = f"Basic {pair}"
    connection = http.client.HTTPConnection(GATEWAY, timeout=60)
    connection.request(
        "POST", PATH, body if isinstance(body, bytes) else json.dumps(body), headers
    )
    response = connection.getresponse()
    response.connection = connection
    return response


def expect(response, status, words=""):
    assert response.status == status, (response.status, response.read(1000))
    text = response.read().decode()
    assert words in text, text


def subscription(suppressed=(), **info):
    body = {
        "framework_info": {"name": "bare"} | info,
        "suppressed_roles": list(suppressed),
    }
    return {"type": "SUBSCRIBE", "subscribe": body}


class Bare:
    """Reads an event only when it is asked to."""

    def __init__(self, login=None, **info):
        self.stream = post(subscription(**info), login=login)
        assert self.stream.status == 200, self.stream.read()
        self.headers = {"Mesos-Stream-Id": self.stream.headers["Mesos-Stream-Id"]}
        self.id = self.next("SUBSCRIBED")["framework_id"]

    def next(self, kind):
        while True:
            event = json.loads(
                self.stream.read(int(self.stream.readline())).decode("ascii")
            )
            if event["type"] == kind:
                return event[kind.lower()]

    def offer(self):
        return self.next("OFFERS")["offers"][0]

    def status(self):
        return self.next("UPDATE")["status"]

    def call(self, kind, login=None, **body):
        call = {"type": kind, "framework_id": self.id, kind.lower(): body}
        return post(call, self.headers, login)

    def launch(self, offer, info):
        launch = {"type": "LAUNCH", "launch": {"task_infos": [info]}}
        expect(self.call("ACCEPT", offer_ids=[offer["id"]], operations=[launch]), 202)
