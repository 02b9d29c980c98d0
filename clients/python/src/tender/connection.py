"""Where the cluster is and who we are, read as the `tender` command reads them."""

import base64
import dataclasses
import functools
import importlib.util
import io
import json
import os
import re
import shlex
import socket
import ssl
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self
from urllib.parse import unquote, urlsplit

from .errors import CannotConnect

NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_CLUSTER = Path("/etc/tender/cluster")
_LOGIN_SOCKET = "/run/tender-login/socket"
_FILES = ("creds", "nkey", "ca", "cert", "key")
_VARIABLES = {
    **{name: f"NATS_{name.upper()}" for name in ("url", "user", "password", *_FILES)},
    "tender_user": "TENDER_USER",
    "inline_ca": "TENDER_CA",
}
_RENEWED_TOGETHER = (
    ("url",),
    ("user", "password"),
    ("ca", "inline_ca"),
    ("tender_user",),
)


class NoSettings(CannotConnect):
    """Settings are gone from where they were, as opposed to out of reach."""


def _read(what: str, path: str | Path) -> str:
    try:
        return Path(path).read_text(encoding="utf-8")
    except (OSError, ValueError) as error:
        kind = NoSettings if isinstance(error, FileNotFoundError) else CannotConnect
        raise kind(f"cannot read {what} {path}: {error}") from error


def _words(line: str) -> Iterator[str]:
    """As a shell splits it, for which a `#` within a word begins no comment."""
    stream = io.StringIO(line)
    lexer = shlex.shlex(stream, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    while line[stream.tell() :].lstrip()[:1] not in ("", "#"):
        yield next(lexer)


def _settings(text: str, path: str | Path) -> dict[str, str]:
    """As a shell or systemd reads the file, but with nothing expanded."""
    settings = {}
    lines = text.removeprefix("\ufeff").split("\n")
    for number, line in enumerate(lines, 1):
        key, equals, rest = line.partition("=")
        try:
            words = [*_words(f"{key.rstrip()}={rest.lstrip()}")] if equals else []
        except ValueError:
            raise CannotConnect(
                f"cannot read the file {path}: "
                f"line {number} has an unclosed quote or escape"
            ) from None
        key = ""
        for word in words:
            if setting := re.fullmatch(r"(\w+)=(.*)", word, re.ASCII):
                key, settings[setting[1]] = setting[1], setting[2]
            elif key:
                # To systemd, a value with no quotes goes on to the end of its line.
                settings[key] += f" {word}"
    return settings


def _log_in(patience: float) -> str:
    """The credentials that this machine's login service gives our account."""
    try:
        with socket.socket(socket.AF_UNIX) as service:
            service.connect(_LOGIN_SOCKET)
            service.settimeout(patience)
            with service.makefile(encoding="utf-8") as stream:
                answer = stream.read(65536)
    except (OSError, ValueError) as error:
        raise CannotConnect(
            f"this machine's login service does not answer at {_LOGIN_SOCKET} "
            f"({error}): an administrator should look at "
            "`systemctl status tender-login`"
        ) from error
    if not answer:
        raise CannotConnect("this machine's login service hung up")
    if not answer.startswith("NATS_URL="):
        raise NoSettings(answer)
    return answer


def _folder(env: Mapping[str, str], variable: str, in_home: str) -> Path | None:
    if os.path.isabs(env.get(variable, "")):
        return Path(env[variable])
    if os.path.isabs(env.get("HOME", "")):
        return Path(env["HOME"], in_home)
    return None


@dataclass(frozen=True, kw_only=True)
class Connection:
    """How to reach a cluster's NATS servers. Empty means not set."""

    url: str = field(default="", repr=False)
    """One address, or several joined by commas."""
    user: str = ""
    password: str = field(default="", repr=False)
    token: str = field(default="", repr=False)
    creds: str = ""
    """A file with a JWT and its seed."""
    nkey: str = ""
    """A file with an NKey seed."""
    ca: str = ""
    inline_ca: str = field(default="", repr=False)
    """For where that file is out of reach: its certificates in base64, joined by commas."""
    cert: str = ""
    key: str = ""
    tender_user: str = ""
    """Names the user when `user` does not."""
    _source: tuple[Self, Callable[[], Self]] | None = field(
        default=None, repr=False, compare=False
    )
    """What a file or the login service said, and how to ask it again."""

    @classmethod
    def from_env(cls, env: Mapping[str, str] = os.environ) -> Self:
        """From TENDER_ENV_FILE and the NATS_*, or else `tender dev`'s or this machine's."""
        base = cls()
        if env.get("TENDER_ENV_FILE"):
            base = cls.from_env_file(env["TENDER_ENV_FILE"])
        elif env.get("NATS_CONTEXT"):
            base = cls._from_context(env["NATS_CONTEXT"], env)
        found = base._overlaid(env)
        if found.url:
            return found
        if env.get("NATS_CONTEXT") or found != cls(tender_user=found.tender_user):
            raise CannotConnect(
                "the NATS settings name no server: set NATS_URL, or unset the other "
                "NATS_* variables to use the `tender dev` cluster"
            )
        state = _folder(env, "XDG_STATE_HOME", ".local/state")
        if state and os.path.lexists(state / "tender/dev/env"):
            return cls.from_env_file(state / "tender/dev/env")
        if os.access(_CLUSTER / "servers/default/env", os.R_OK):
            return cls.from_env_file(_CLUSTER / "servers/default/env")
        if os.path.exists(_CLUSTER / "login-nodes"):
            # A reconnection waits for it less, since it has settings to fall back on.
            again = functools.partial(cls._from_login_service, 5)
            found = cls._from_login_service(90)
            return dataclasses.replace(found, _source=(found, again))
        raise CannotConnect(
            "no cluster was found: start one with `tender dev`, or set NATS_URL "
            f"(looked in {state or '$HOME/.local/state'}/tender/dev and {_CLUSTER})"
        )

    @classmethod
    def from_env_file(cls, path: str | Path) -> Self:
        """From an `env` file that `tender dev` or `tender init` wrote."""
        read = functools.partial(cls._from_file, Path(path).absolute())
        found = read()
        return dataclasses.replace(found, _source=(found, read))

    @classmethod
    def _from_login_service(cls, patience: float) -> Self:
        return cls()._overlaid(_settings(_log_in(patience), _LOGIN_SOCKET))

    @classmethod
    def _from_file(cls, path: Path) -> Self:
        found = cls()._overlaid(_settings(_read("the file", path), path))
        if not found.url:
            raise CannotConnect(f"{path} has no NATS_URL line")
        # The two may have been copied to another folder together.
        beside = path.parent / Path(found.ca).name
        if found.ca and not os.path.exists(found.ca) and beside.exists():
            return dataclasses.replace(found, ca=str(beside))
        return found

    @classmethod
    def _from_context(cls, name: str, env: Mapping[str, str]) -> Self:
        path = Path(name)
        if not path.is_absolute():
            config = _folder(env, "XDG_CONFIG_HOME", ".config")
            if not config:
                raise CannotConnect(
                    "neither XDG_CONFIG_HOME nor HOME names a folder: set one of them"
                )
            path = config / f"nats/context/{name}.json"
        what = "the NATS_CONTEXT file"
        try:
            context = dict(json.loads(_read(what, path)))
        except (TypeError, ValueError) as error:
            raise CannotConnect(f"cannot read {what} {path}: {error}") from error
        names = ("url", "user", "password", "token", *_FILES)
        found: dict[str, Any] = {name: str(context.get(name) or "") for name in names}
        for file in _FILES:
            if found[file].startswith("~/") and "HOME" in env:
                found[file] = env["HOME"] + found[file][1:]
        return cls(**found)

    def _overlaid(self, env: Mapping[str, str]) -> Self:
        changes: dict[str, Any] = {
            name: env[key] for name, key in _VARIABLES.items() if env.get(key)
        }
        return dataclasses.replace(self, **changes)

    def _renewed(self) -> Self:
        """With what its source says now, except where that had been overridden."""
        if not self._source:
            return self
        old, read = self._source
        new = read()
        if new._speaker() != old._speaker():
            raise NoSettings(f"they are now those of the user {new._speaker()!r}")
        changes = {
            name: getattr(new, name)
            for names in _RENEWED_TOGETHER
            if all(getattr(self, it) == getattr(old, it) for it in names)
            for name in names
        }
        return dataclasses.replace(self, **changes)

    @property
    def address(self) -> str:
        """The addresses with no password in them, for messages."""
        hosts = (it.rpartition("@")[2].strip() for it in self.url.split(","))
        # A mistake may have joined the next setting to it.
        return ",".join(re.split(r"[=\r\n]", host)[0] for host in hosts)

    def _login(self) -> tuple[str, str]:
        for address in self.url.split(","):
            try:
                parts = urlsplit(address if "://" in address else f"nats://{address}")
            except ValueError as error:
                raise CannotConnect(
                    f"{self.address} is not an address like nats://HOST:4222"
                ) from error
            if parts.username and parts.password:
                return (
                    self.user or unquote(parts.username),
                    self.password or unquote(parts.password),
                )
        return self.user, self.password

    def _speaker(self) -> str:
        return next(filter(NAME.fullmatch, (self._login()[0], self.tender_user)), "")

    def speaker(self) -> str:
        """The user that requests speak for."""
        if name := self._speaker():
            return name
        raise CannotConnect(
            "neither NATS_USER nor TENDER_USER is a user name of 1 to 64 letters, "
            "digits, `_` or `-`: set TENDER_USER to your user name in the cluster"
        )

    def options(self) -> dict[str, Any]:
        """Servers, credentials and TLS, for `nats.connect`."""
        options: dict[str, Any] = {"servers": [*map(str.strip, self.url.split(","))]}
        user, password = self._login()
        if password and not user:
            raise CannotConnect("NATS_PASSWORD is set, but NATS_USER is not")
        if password:
            options.update(user=user, password=password)
        if self.token:
            options["token"] = self.token
        if (self.creds or self.nkey) and not importlib.util.find_spec("nkeys"):
            raise CannotConnect(
                "NATS_CREDS and NATS_NKEY need `pip install 'nats-py[nkeys]'`"
            )
        if self.creds:
            _read("the NATS_CREDS file", self.creds)
            options["user_credentials"] = self.creds
        if self.nkey:
            words = _read("the NATS_NKEY file", self.nkey).split()
            seeds = [word for word in words if word.startswith("SU")]
            if not seeds:
                raise CannotConnect(f"the NATS_NKEY file {self.nkey} has no user seed")
            options["nkeys_seed_str"] = seeds[0]
        if bool(self.cert) != bool(self.key):
            raise CannotConnect("set both NATS_CERT and NATS_KEY, or neither")
        if self.ca or self.inline_ca or self.cert:
            options["tls"] = self._tls()
        return options

    def _tls(self) -> ssl.SSLContext:
        try:
            if self.inline_ca and not os.access(self.ca, os.R_OK):
                # Not at once, since the decoder stops at the first one's padding.
                der = b"".join(map(base64.b64decode, self.inline_ca.split(",")))
                # With no data at all, it would trust the system's authorities.
                context = ssl.create_default_context(cadata=der or b"\0")
            else:
                context = ssl.create_default_context(cafile=self.ca or None)
            if self.cert:
                context.load_cert_chain(self.cert, self.key)
        except (OSError, ValueError) as error:
            files = ", ".join(filter(None, (self.ca, self.cert, self.key)))
            raise CannotConnect(
                f"cannot read {files or 'TENDER_CA'}: {error}; check NATS_CA, NATS_CERT and NATS_KEY"
            ) from error
        return context
