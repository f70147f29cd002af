"""Every error that Paddock raises on purpose.

PaddockError            says what happened and what to do
├── InvalidInput        a spec, request, file or setting is wrong
├── Unauthenticated     no key, or an unknown one
├── Forbidden           the key may not do this
├── NotFound
├── Conflict            not possible in the present status
├── UnusableModel       the repo cannot work
│   └── LowFidelity     quantizing changed it too much
├── StorageError        full, or not writable
├── ReplicaError        it died, or could not answer
├── Cancelled           nobody wants the work any more
├── Interrupted         a process was killed under a run, which starts over
│   └── Restarting      also Unavailable: a replica is not back yet
│       └── Unresponsive    its process runs, and does not answer
└── Unavailable         a passing cause: the only kind that is retried
    ├── Overloaded
    └── Outage          of the ledger, store, Prefect or Kubernetes, or the Hub's 429: waited out
        └── Unwritable  also StorageError: the ledger is full or read-only
"""

import errno
import os

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class PaddockError(Exception):
    http_status = 500
    stage = ""  # set by the stage of a flow that it passes through first

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.cause} {self.remedy}".strip()


class InvalidInput(PaddockError):
    http_status = 422


class Unauthenticated(PaddockError):
    http_status = 401


class Forbidden(PaddockError):
    http_status = 403


class NotFound(PaddockError):
    http_status = 404


class Conflict(PaddockError):
    http_status = 409


class UnusableModel(PaddockError):
    http_status = 422


class LowFidelity(UnusableModel): ...


class StorageError(PaddockError): ...


class ReplicaError(PaddockError):
    http_status = 502


class Cancelled(PaddockError):
    http_status = 409


class Interrupted(PaddockError):
    http_status = 502


class Unavailable(PaddockError):
    http_status = 503


class Overloaded(Unavailable):
    http_status = 429


class Outage(Unavailable): ...


class Unwritable(Outage, StorageError): ...


class Restarting(Interrupted, Unavailable):
    http_status = 503


class Unresponsive(Restarting): ...


def from_http_status(status: int, message: str, otherwise: type[PaddockError]) -> PaddockError:
    """The error that another Paddock process answered with."""
    kinds = (InvalidInput, Unauthenticated, Forbidden, NotFound, Conflict, Unavailable, Overloaded)
    return next((kind for kind in kinds if kind.http_status == status), otherwise)(message)


def explain(error: BaseException) -> PaddockError:
    """Any exception as an error that a user can read."""
    if isinstance(error, PaddockError):
        return error
    if isinstance(error, MemoryError):
        return PaddockError("The machine ran out of memory.", "Try a smaller model.")
    if any(os.strerror(code) in str(error) for code in _FULL):  # Rust libraries only say so.
        return StorageError(
            f"There is no space left on the disk ({first_line(error)}).",
            "Free some, or tear down submissions, and try again.",
        )
    if isinstance(error, OSError) and error.strerror and error.filename:
        return StorageError(f"{error.filename}: {error.strerror}.")
    return PaddockError(f"Unexpected {type(error).__name__}: {first_line(error)}")


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:400]
