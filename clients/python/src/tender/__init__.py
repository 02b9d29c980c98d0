"""Submit jobs to a Tender cluster, follow them, and write frameworks.

Start at `connect`, `connect_blocking` or `Executor`.
Every message of the protocol is in `tender.messages`.
"""

from .blocking import Blocking, connect_blocking
from .client import Client, connect
from .connection import Connection
from .driver import Driver
from .errors import (
    BadMessage,
    CannotConnect,
    NoAnswer,
    NotPermitted,
    Refused,
    TakenOver,
    TenderError,
    WorkerLost,
)
from .executor import Executor
from .ledger import Notice, Offers
from .logs import Output
from .messages import JobSpec, Offer, Rescind, Resources, Task, TaskCopy, Update, Want
from .specs import job, resources

__all__ = [
    "BadMessage",
    "Blocking",
    "CannotConnect",
    "Client",
    "Connection",
    "Driver",
    "Executor",
    "JobSpec",
    "NoAnswer",
    "NotPermitted",
    "Notice",
    "Offer",
    "Offers",
    "Output",
    "Refused",
    "Rescind",
    "Resources",
    "TakenOver",
    "Task",
    "TaskCopy",
    "TenderError",
    "Update",
    "Want",
    "WorkerLost",
    "connect",
    "connect_blocking",
    "job",
    "resources",
]
