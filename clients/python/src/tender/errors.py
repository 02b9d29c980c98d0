"""Why a request failed."""


class TenderError(Exception):
    """The base of every error that this library raises."""

    @property
    def transient(self) -> bool:
        """Whether the same request may work a little later."""
        return False


class CannotConnect(TenderError):
    """The settings are wrong, NATS cannot be reached, or the client was closed."""


class BadMessage(TenderError):
    """A message cannot be read or written."""


class NoAnswer(TenderError):
    """The request may or may not have been carried out."""

    @property
    def transient(self) -> bool:
        return True


class WorkerLost(TenderError):
    """An executor's workers cannot start, or a call has lost too many of them."""


class Refused(TenderError):
    """The request was turned down. `code` is a stable word, such as `never_fits`."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"

    @property
    def transient(self) -> bool:
        return self.code in ("unavailable", "too_fast")


class NotPermitted(Refused):
    """Tender or NATS does not let this user do that."""


class TakenOver(Refused):
    """Another process has this framework's name now, and its tasks."""
