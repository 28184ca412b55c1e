"""The guest's end of a tree copy: a program that packs to stdout, or unpacks from stdin.

The agent does not import this module. Control sends its source, and that of the modules that it
imports, to the Python on the agent's drive, and runs it as the caller's user. Tree copies therefore
work with the agent of any snapshot. The result or the error is the last line of stderr, as JSON.
"""

import io
import json
import os
import select
import signal
import sys
from contextlib import closing, suppress
from typing import Any

from .archives import ArchiveError, Entry, Folders, Reader, naming, pack, parts_of, set_time
from .contents import StagedWrite, write_at
from .errors import CallError, printable, translate_os_error

_BUFFER_BYTES = 256 * 1024


class _Stdin(io.RawIOBase):
    """Input that ends after a silence. A fork of the sandbox has this program but no sender."""

    def __init__(self, silence_seconds: float) -> None:
        self._silence_seconds = silence_seconds

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        is_ready = select.select([0], [], [], self._silence_seconds)[0]
        return os.readv(0, [buffer]) if is_ready else 0


def send(path: str, exclude: list[str]) -> dict[str, int]:
    """Write an archive of `path` to stdout."""
    name = os.path.basename(path.rstrip("/"))
    parts = pack(path, "." if name in ("", "..") else name, lambda *_: None, exclude)
    with open(1, "wb", _BUFFER_BYTES, closefd=False) as output:
        try:
            output.writelines(parts)
        except ArchiveError as error:
            raise CallError("stream_lost", str(error)) from error
    return {}


def receive(folder: str, silence_seconds: float) -> dict[str, int]:
    """Unpack the archive on stdin into `folder`, and count its entries."""
    counts = {"files": 0, "bytes": 0, "skipped": 0}
    reader = Reader(io.BufferedReader(_Stdin(silence_seconds), _BUFFER_BYTES))
    with closing(Folders("/", follow_links=True)) as folders:
        for entry in reader:
            parts = parts_of(f"{folder}/{entry.name}")
            if entry.kind == "directory":
                folders.enter(parts, entry)
            elif entry.kind == "other":
                counts["skipped"] += 1
            else:
                path = os.path.join(folders.enter(parts[:-1]), *parts[-1:])
                with naming(path):
                    if not (folders.is_new and _write_new_file(path, entry, reader)):
                        _create(path, entry, reader, folder)
                counts["files"] += entry.kind != "symlink"
                counts["bytes"] += entry.size
    return counts


def _create(path: str, entry: Entry, reader: Reader, folder: str) -> None:
    if entry.kind == "file":
        return _write_file(path, entry, reader)
    if os.path.lexists(path):
        os.unlink(path)
    if entry.kind == "hardlink":
        return os.link(os.path.join(folder, entry.target), path, follow_symlinks=False)
    os.symlink(entry.target, path)
    return set_time(path, entry)


def _write_new_file(path: str, entry: Entry, reader: Reader) -> bool:
    """Write a regular file with no staging, which costs more than a small file's content does.

    Return False, and do nothing, if the entry is not a regular file or the path exists.
    """
    if entry.kind != "file":
        return False
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:
        return False
    try:
        with io.FileIO(descriptor, "w") as file:
            _copy_content(reader, file)
            os.fchmod(descriptor, entry.mode)
            os.utime(descriptor, ns=(entry.modified_ns, entry.modified_ns))
    except BaseException:
        os.unlink(path)
        raise
    return True


def _write_file(path: str, entry: Entry, reader: Reader) -> None:
    # Another user's file can be written, but its mode and time cannot be set.
    is_ours = True
    with suppress(FileNotFoundError):
        is_ours = os.geteuid() in (0, os.stat(path).st_uid)
    with closing(StagedWrite(path, entry.mode if is_ours else None)) as staged:
        _copy_content(reader, staged.file)
        staged.commit()
    if is_ours:
        set_time(path, entry)


def _copy_content(reader: Reader, file: io.FileIO) -> None:
    offset = 0
    for part in reader.content():
        write_at(file, part, offset)
        offset += len(part)


def main(action: str, path_in_hex: str, silence_seconds: str, exclude: str) -> None:
    """Pack or unpack a path, and report the result or the error on stderr."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # Exiting removes a staged file.
    path = os.fsdecode(bytes.fromhex(path_in_hex))
    try:
        if action == "pack":
            counts = send(path, json.loads(exclude))
        else:
            counts = receive(path, float(silence_seconds))
    except OSError as error:
        failure = translate_os_error(error, _shortened(error.filename or path))
    except ArchiveError as error:
        failure = CallError("invalid_request", str(error), "body")
    except CallError as error:
        failure = error
    else:
        return print(json.dumps(counts), file=sys.stderr)
    detail = printable(_shortened(failure.detail))
    sys.exit(json.dumps({"code": failure.code, "detail": detail, "field": failure.field}))


def _shortened(text: str) -> str:
    """Drop the middle of a long text, so that the cause at its end survives the host's limit."""
    return text if len(text) <= 1000 else f"{text[:300]}...{text[-300:]}"
