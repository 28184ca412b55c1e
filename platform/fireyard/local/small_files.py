"""Reading a small file that an operator supplies or edits."""

from pathlib import Path

from fireyard.model.limits import MIB
from fireyard.system.programs import HostError

MAX_FILE_BYTES = MIB


def read_small_file(path: Path) -> bytes:
    """Return a file's content. Raise HostError if the file is unreadable or past the limit."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise HostError(f"Cannot read {path}: {error.strerror}.") from None
    if len(content) > MAX_FILE_BYTES:
        raise HostError(f"Cannot read {path}: the file is larger than the limit of 1 MiB.")
    return content
