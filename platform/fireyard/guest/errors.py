"""Refusals that travel back to the host, under the codes of the public API."""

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


class RefusalError(Exception):
    def __init__(self, code: str, detail: str, field: str | None = None) -> None:
        super().__init__(detail)
        self.code = code
        self.detail = detail
        self.field = field


@contextmanager
def refusing_os_errors(path: str, field: str = "path") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise refusal_of(error, path, field) from error


def refusal_of(error: OSError, path: str, field: str = "path") -> RefusalError:
    """Translate an error about `path` into the API's terms."""
    code = _CODES.get(error.errno or 0, "invalid_path")
    return RefusalError(code, f"{printable(path)}: {error.strerror or error}.", field)


def printable(name: str) -> str:
    """Spell the bytes of a name that are not UTF-8 as escapes, which JSON can carry."""
    return os.fsencode(name).decode(errors="backslashreplace")
