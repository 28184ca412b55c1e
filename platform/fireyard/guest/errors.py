"""Errors that the agent reports to the host, with the codes of the public API."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

_CODES = {
    errno.ENOENT: "file_not_found",
    errno.EACCES: "permission_denied",
    errno.EPERM: "permission_denied",
    errno.EROFS: "permission_denied",
    errno.EEXIST: "file_exists",
    errno.ENOTEMPTY: "directory_not_empty",
    errno.ENOSPC: "disk_full",
    errno.EDQUOT: "disk_full",
    errno.EFBIG: "disk_full",
}


class CallError(Exception):
    """A call failed for an expected reason. `field` names the argument at fault."""

    def __init__(self, code: str, detail: str, field: str | None = None) -> None:
        super().__init__(detail)
        self.code = code
        self.detail = detail
        self.field = field


@contextmanager
def translating_os_errors(path: str, field: str = "path") -> Iterator[None]:
    """Raise any OSError in the block as a `CallError` about `path`."""
    try:
        yield
    except OSError as error:
        raise translate_os_error(error, path, field) from error


def translate_os_error(error: OSError, path: str, field: str = "path") -> CallError:
    """Translate an error about `path` into the API's terms."""
    code = _CODES.get(error.errno or 0, "invalid_path")
    return CallError(code, f"{printable(path)}: {error.strerror or error}.", field)


def printable(name: str) -> str:
    """Escape the bytes of a name that are not UTF-8, so that JSON can carry the name."""
    return os.fsencode(name).decode(errors="backslashreplace")
