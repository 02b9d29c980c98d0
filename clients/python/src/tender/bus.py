"""One user's connection to NATS, and how a request is made on it."""

import asyncio
import contextlib
import logging
import re
import ssl
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, TypeVar

import nats.errors
from nats.aio.client import Client, Srv
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from . import codec
from .connection import NAME, Connection, NoSettings
from .errors import CannotConnect, NoAnswer, NotPermitted, Refused, TenderError
from .messages import Refusal, Warnings

T = TypeVar("T")
log = logging.getLogger("tender")
# asyncio says this at the close of each connection on which nats-py has started TLS.
logging.getLogger("asyncio").addFilter(
    lambda record: "from eof_received() has no effect" not in str(record.msg)
)

ANSWER_TIMEOUT = 5.0
"""For one try, beyond any wait that it asks for."""
OUTAGE_PATIENCE = 600.0
"""How long an outage may last before we stop waiting for a job."""
POLL_MS = 2000
"""Short, since a request that a dying server took with it is repeated only after this."""
REFUSED_PAUSE = 1.0
"""Before another try with a login that was refused, which may yet be replaced."""
TRIES = 3
"""A reload of NATS turns away whoever is halfway in, as if the password were wrong."""
SERVER = "the Tender server"
TRACEPARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}(-[!-~]*)?")


def check_name(what: str, name: str) -> str:
    """NATS lets `.`, `*` and `>` into any subject."""
    if not NAME.fullmatch(name):
        rule = "use 1 to 64 letters, digits, `_` or `-`"
        raise Refused("bad_request", f"{name!r:.80} is not a valid {what}: {rule}")
    return name


def trace_headers(traceparent: str | None) -> dict[str, str]:
    if not traceparent:
        return {}
    if not TRACEPARENT.fullmatch(traceparent):
        rule = "write 00-<32 hex digits>-<16 hex digits>-01, in lower case"
        raise Refused("bad_request", f"{traceparent!r:.80} is no traceparent: {rule}")
    return {"traceparent": traceparent}


async def persist(attempt: Callable[[], Awaitable[T]], patience: float) -> T:
    """Repeats a request that is safe to repeat, while the cluster cannot answer it."""
    deadline, delay, told = time.monotonic() + patience, 0.01, False
    while True:
        try:
            return await attempt()
        except TenderError as error:
            if not error.transient or time.monotonic() >= deadline:
                raise
            if not told:
                log.warning("%s; trying again for %d s", error, patience)
                told = True
        await asyncio.sleep(delay)
        delay = min(delay * 2, 0.5)


class _Nats(Client):
    """nats-py, made to outlive a rotation of secrets, for which it has no public hooks."""

    connection: Connection
    is_current = True
    """Whether no newer login than the one last tried is to be had."""
    _url = ""
    _problem = ""

    async def _process_err(self, err_msg: str) -> None:
        # NATS says this as it cuts off a login that was replaced, or revoked. nats-py
        # would close for good, but only a reconnection can tell the two apart.
        if "authorization violation" in err_msg:
            await self.force_reconnect()
        else:
            await super()._process_err(err_msg)

    async def _connect_to_server(self, s: Srv) -> None:
        """Begins each try. If it raises, nats-py goes on to the next server."""
        if "authorization violation" in str(self.last_error).lower():
            await asyncio.sleep(REFUSED_PAUSE)
        try:
            now = await _off_the_loop(self.connection._renewed)
            options = now.options()
        except CannotConnect as error:
            if str(error) != self._problem:
                log.warning("keeping the settings that were read before: %s", error)
            self.is_current, self._problem = isinstance(error, NoSettings), str(error)
        else:
            self.is_current, self._problem = True, ""
            servers = options.pop("servers")
            self.options.update(options)
            if now.url != (self._url or self.connection.url):
                self.set_server_pool(servers)
                self._url = now.url
                raise nats.errors.Error(f"NATS has moved to {now.address}")
        await super()._connect_to_server(s)


async def _off_the_loop(work: Callable[[], T]) -> T:
    try:
        running = asyncio.get_running_loop().run_in_executor(None, work)
    except RuntimeError:
        # Python lends no threads as it exits, when an executor may still have calls.
        return work()
    return await running


class Bus:
    def __init__(self, user: str, traceparent: str | None = None) -> None:
        self.user = user
        self._headers = trace_headers(traceparent)
        self._nats = _Nats()
        self._last_error: Exception | None = None
        # NATS answers a denied request with silence, and tells why only out of band.
        self._watchers: dict[asyncio.Future[NotPermitted], str] = {}
        # It says so once for the inbox and the login, which all requests share.
        self._inbox_denial: NotPermitted | None = None
        self._login_denial: NotPermitted | None = None
        self._refusals = 0

    @classmethod
    async def dial(cls, connection: Connection, traceparent: str | None) -> "Bus":
        deadline, tries = time.monotonic() + 2, 0
        while True:
            bus, tries = cls(connection.speaker(), traceparent), tries + 1
            try:
                await bus._connect(connection)
                return bus
            except CannotConnect:
                # A slower failure is of the network.
                if tries == TRIES or time.monotonic() > deadline:
                    raise

    async def _connect(self, connection: Connection) -> None:
        options = {**connection.options(), "reconnect_time_wait": 0.25}
        self._nats.connection = connection
        try:
            await self._nats.connect(
                **options,
                inbox_prefix=f"_INBOX_{self.user}",
                error_cb=self._on_error,
                disconnected_cb=self._on_disconnected,
                reconnected_cb=self._on_reconnected,
                allow_reconnect=False,
                max_reconnect_attempts=1,
                connect_timeout=5,
                ping_interval=5,
            )
        except (nats.errors.Error, OSError, ValueError) as error:
            cause = self._last_error or error
            await self.close()
            remedy = "check NATS_URL, or start a cluster with `tender dev`"
            if "authorization" in str(cause).lower():
                remedy = "check NATS_USER and NATS_PASSWORD, or your other credentials"
            elif isinstance(cause, ssl.SSLError):
                remedy = (
                    "check NATS_CA, NATS_CERT and NATS_KEY, and if the cluster's "
                    "secrets were rotated, get a new password file and ca.pem"
                )
            raise CannotConnect(
                f"cannot connect to NATS at {connection.address}: "
                f"{str(cause) or type(cause).__name__}; {remedy}"
            ) from error
        # The first connection fails at once, and later ones are tried for ever.
        self._nats.options.update(allow_reconnect=True, max_reconnect_attempts=-1)

    async def close(self) -> None:
        # It flushes to a server that may be gone, and then there is nothing to close.
        with contextlib.suppress(OSError):
            if self._nats.options:
                await self._nats.close()

    def _not_permitted(self, cause: Exception) -> NotPermitted:
        message = f"{self.user} is not permitted to do that; NATS says: {cause}"
        return NotPermitted("not_permitted", message)

    async def _on_error(self, error: Exception) -> None:
        self._last_error, text = error, str(error).lower()
        log.debug("NATS: %r", error)
        denial = self._not_permitted(error)
        if "authorization violation" in text and self._nats.is_current:
            self._refusals += 1
            if self._refusals < TRIES:
                return
            self._login_denial = denial
        elif "permissions violation" not in text:
            return
        elif f'"_inbox_{self.user.lower()}.' in text:
            self._inbox_denial = denial
        of_all = denial in (self._login_denial, self._inbox_denial)
        for watcher, subject in self._watchers.items():
            if (of_all or f'"{subject.lower()}"' in text) and not watcher.done():
                watcher.set_result(denial)

    async def _on_disconnected(self) -> None:
        self._inbox_denial = None

    async def _on_reconnected(self) -> None:
        self._login_denial, self._refusals = None, 0

    def _why_closed(self) -> TenderError:
        cause = self._nats.last_error
        after = f" after {cause}" if cause else ""
        return CannotConnect(f"the connection is closed{after}: connect again")

    @contextlib.contextmanager
    def denial_of(self, subject: str) -> Iterator[asyncio.Future[NotPermitted]]:
        """Completes when NATS denies this subject, our inbox or our login."""
        if denial := self._login_denial or self._inbox_denial:
            raise denial.with_traceback(None)
        watcher = asyncio.get_running_loop().create_future()
        self._watchers[watcher] = subject
        try:
            yield watcher
        finally:
            del self._watchers[watcher]

    async def _send(
        self, subject: str, who: str, sending: Callable[[], Awaitable[T]]
    ) -> T:
        with self.denial_of(subject) as denial:
            sent = asyncio.ensure_future(sending())
            try:
                await asyncio.wait((sent, denial), return_when=asyncio.FIRST_COMPLETED)
                if denial.done():
                    raise denial.result()
                return sent.result()
            except nats.errors.MaxPayloadError as error:
                raise Refused(
                    "too_large", "the request is too large for NATS"
                ) from error
            except nats.errors.ConnectionClosedError as error:
                raise self._why_closed() from error
            except (nats.errors.Error, OSError) as error:
                raise NoAnswer(
                    f"{who} is not answering ({error}): check that it is running"
                ) from error
            finally:
                if not sent.cancel() and not sent.cancelled():
                    # So that asyncio does not report a failure that a denial outranked.
                    sent.exception()

    async def subscribe(
        self, subject: str, on_message: Callable[[Msg], Awaitable[None]]
    ) -> Subscription:
        """A denial of it reaches `denial_of` ahead of the answer to any later request."""
        return await self._send(
            subject, "NATS", lambda: self._nats.subscribe(subject, cb=on_message)
        )

    async def unsubscribe(self, subscription: Subscription) -> None:
        if not self._nats.is_closed:
            await subscription.unsubscribe()

    async def _exchange(
        self,
        subject: str,
        payload: bytes,
        timeout: float,
        headers: dict[str, str],
        who: str,
    ) -> dict[str, Any]:
        sent = {**self._headers, **headers} or None

        async def request() -> Msg:
            # nats-py would keep it, and send it long after its caller had given up.
            deadline = time.monotonic() + timeout
            while self._nats.is_reconnecting or self._nats.is_connecting:
                if time.monotonic() > deadline:
                    raise nats.errors.Error(
                        "NATS cannot be reached, or these credentials are from "
                        "before a rotation of the cluster's secrets"
                    )
                await asyncio.sleep(0.02)
            return await self._nats.request(subject, payload, timeout, headers=sent)

        message = await self._send(subject, who, request)
        return codec.parse(message.data)

    async def request(
        self,
        subject: str,
        body: object,
        reply: type[T],
        *,
        wait_ms: int = 0,
        headers: dict[str, str] | None = None,
        who: str = SERVER,
    ) -> T:
        """It is tried once."""
        payload, timeout = codec.encode(body), ANSWER_TIMEOUT + wait_ms / 1000
        answer = await self._exchange(subject, payload, timeout, headers or {}, who)
        if answer.get("error") is not None:
            problem = codec.decode(Refusal, answer).error
            kind = NotPermitted if problem.code == "not_permitted" else Refused
            raise kind(problem.code, problem.message)
        for warning in codec.decode(Warnings, answer).warnings:
            log.warning("%s: %s", warning.code, warning.message)
        return codec.decode(reply, answer)
