"""The child process in which control reads tenants' Dockerfiles and contexts.

The process takes one job at a time on stdin, and replies on stdout. The kernel enforces the limits,
so they hold for BuildKit's parser and the decompressors too.
"""

import os
import pickle
import resource
import signal
import struct
import sys
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import IO, Literal

from fireyard.control.builds.instructions import BuildError
from fireyard.model import limits
from fireyard.model.errors import FireyardError

LENGTH = struct.Struct(">I")
ReplyKind = Literal["item", "end", "error", "too_large", "out_of_memory"]

_NICENESS = 10
_INHERITED_DESCRIPTORS = 4096
# Planning and pickling recurse a few times for each stage that another stage copies from.
_RECURSION_LIMIT = 20 * limits.BUILD_INSTRUCTIONS


@dataclass(frozen=True)
class Job:
    """A picklable function that yields results, and its limit on CPU time."""

    produce: Callable[[], Iterable[object]]
    cpu_seconds: float


def encode(message: object) -> bytes:
    """Return the message as one frame."""
    data = pickle.dumps(message)
    return LENGTH.pack(len(data)) + data


def main() -> None:
    """Set the process's limits, and run jobs until stdin closes."""
    # uvloop passes on every inheritable descriptor, such as the lock on control's pid file.
    os.closerange(3, _INHERITED_DESCRIPTORS)
    resource.setrlimit(resource.RLIMIT_DATA, (limits.BUILD_READER_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    sys.setrecursionlimit(_RECURSION_LIMIT)
    os.nice(_NICENESS)
    while prefix := sys.stdin.buffer.read(LENGTH.size):
        job: Job = pickle.loads(sys.stdin.buffer.read(*LENGTH.unpack(prefix)))
        # By default, SIGPROF ends the process.
        signal.setitimer(signal.ITIMER_PROF, job.cpu_seconds)
        _run(job, sys.stdout.buffer)
        signal.setitimer(signal.ITIMER_PROF, 0)


def _run(job: Job, output: IO[bytes]) -> None:
    ending: tuple[ReplyKind, Exception | None] = ("end", None)
    try:
        for item in job.produce():
            if len(frame := encode(("item", item))) > limits.BUILD_PLAN_BYTES:
                ending = ("too_large", None)
                break
            output.write(frame)
            output.flush()
    except MemoryError:
        ending = ("out_of_memory", None)
    except (BuildError, FireyardError, OSError) as error:
        ending = ("error", error)
    except Exception:  # noqa: BLE001 - control raises it again, and logs it
        ending = ("error", RuntimeError(traceback.format_exc()))
    output.write(encode(ending))
    output.flush()
