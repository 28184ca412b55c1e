"""Reads a Dockerfile, and packs its build context. These functions block."""

import gzip
import os
import posixpath
import re
import stat
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from fireyard.model import limits
from fireyard.model.errors import Code, InvalidRequestError
from fireyard.model.text import decode_unicode

IGNORE_FILE = ".dockerignore"

_WILDCARD = re.compile(r"\*\*/?|\*|\?|\[\^?[^\]]+\]|\\.|.", re.DOTALL)
_WILDCARDS = {"**/": "(.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


@dataclass(frozen=True)
class _Rule:
    text: str
    pattern: re.Pattern[str]
    is_exception: bool


def read_text(path: Path) -> str:
    """Read a Dockerfile or .dockerignore in UTF-8 or UTF-16, with any kind of line ending."""
    with path.open("rb") as file:
        data = file.read(4 * limits.DOCKERFILE_BYTES + 1)
    if len(data) > 4 * limits.DOCKERFILE_BYTES:
        raise _invalid(f"{path} is longer than {limits.DOCKERFILE_BYTES} bytes, the limit.")
    try:
        text = decode_unicode(data)
    except UnicodeDecodeError:
        raise _invalid(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    return re.sub(r"\r\n?", "\n", text)


def read_dockerfile(path: Path) -> str:
    """Read a Dockerfile, or explain what to do if there is none."""
    try:
        return read_text(path)
    except FileNotFoundError as error:
        advice = "There is no Dockerfile here. Name one, or another source such as an image"
        raise FileNotFoundError(error.errno, advice, str(path)) from None


def find_ignore_file(folder: Path, dockerfile: Path | None) -> Path | None:
    """Return the .dockerignore that applies to a Dockerfile's context, if there is one."""
    specific = [Path(f"{dockerfile}{IGNORE_FILE}")] if dockerfile else []
    return next(filter(Path.is_file, [*specific, folder / IGNORE_FILE]), None)


def name_in_context(file: Path, folder: Path) -> str:
    """Return a file's path relative to the context. A file of a tar is named that way already."""
    if folder.is_file():
        return file.as_posix()
    file, folder = file.resolve(strict=True), folder.resolve()
    if not file.is_relative_to(folder):
        raise _invalid(f"{file} is outside the build context, {folder}.")
    return file.relative_to(folder).as_posix()


def pack_context(
    folder: Path, ignore_file: Path | None, destination: IO[bytes], keeps_times: bool = True
) -> None:
    """Write the files in `folder` as a gzipped tar, leaving out what `ignore_file` lists.

    The same files always give the same bytes, so an unchanged context is not uploaded again.
    """
    rules = _read_rules(ignore_file) if ignore_file else []
    total = 0
    with (
        gzip.GzipFile("", "wb", 1, destination, mtime=0) as compressed,
        tarfile.open(fileobj=compressed, mode="w|") as archive,
    ):
        for count, (name, status) in enumerate(_walk(folder, "", rules), start=1):
            total += status.st_size
            if count > limits.CONTEXT_ENTRIES or total > limits.UPLOAD_BYTES:
                limit = f"{limits.CONTEXT_ENTRIES} files, of {limits.UPLOAD_BYTES} bytes in all"
                raise _invalid(f"A context may hold {limit}. Exclude more in {IGNORE_FILE}.")
            _add(archive, folder / name, name, status, int(status.st_mtime) * keeps_times)


def _add(
    archive: tarfile.TarFile, path: Path, name: str, status: os.stat_result, modified: int
) -> None:
    member = tarfile.TarInfo(name)
    member.mode, member.mtime = stat.S_IMODE(status.st_mode), modified
    if stat.S_ISREG(status.st_mode):
        member.size = status.st_size
        with path.open("rb") as content:
            archive.addfile(member, content)
    elif stat.S_ISLNK(status.st_mode):
        member.type, member.linkname = tarfile.SYMTYPE, os.readlink(path)
        archive.addfile(member)
    elif stat.S_ISDIR(status.st_mode):
        member.type = tarfile.DIRTYPE
        archive.addfile(member)


def _walk(top: Path, folder: str, rules: list[_Rule]) -> Iterator[tuple[str, os.stat_result]]:
    for child in sorted(os.listdir(top / folder)):
        name = posixpath.join(folder, child)
        status, is_kept = (top / name).lstat(), not _is_ignored(name, rules)
        if is_kept:
            yield name, status
        if stat.S_ISDIR(status.st_mode) and (is_kept or _may_contain_an_exception(name, rules)):
            yield from _walk(top, name, rules)


def _is_ignored(name: str, rules: list[_Rule]) -> bool:
    """Apply the last rule that matches `name` or one of its parent folders."""
    return next((not r.is_exception for r in reversed(rules) if r.pattern.fullmatch(name)), False)


def _may_contain_an_exception(folder: str, rules: list[_Rule]) -> bool:
    return any(
        rule.is_exception and (rule.text.startswith(f"{folder}/") or set(rule.text) & set("*?["))
        for rule in rules
    )


def _read_rules(path: Path) -> list[_Rule]:
    rules = []
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if line.startswith("#") or not (text := line.strip().removeprefix("!").strip()):
            continue
        text = posixpath.normpath(text).lstrip("/")
        parts = (
            _WILDCARDS.get(part) or (part if len(part) > 2 else re.escape(part[-1]))
            for part in _WILDCARD.findall(text)
        )
        try:
            pattern = re.compile("".join(parts) + "(/.*)?", re.DOTALL)
        except re.error as error:
            raise _invalid(f"{path}, line {number}: {error.msg}.") from None
        rules.append(_Rule(text, pattern, is_exception=line.strip().startswith("!")))
    return rules


def _invalid(detail: str) -> InvalidRequestError:
    return InvalidRequestError(Code.INVALID_REQUEST, detail)
