"""Fitting output and files, which may be of any size, into an agent's context."""

import codecs
import re

from fireyard.model.limits import KIB

OUTPUT_BYTES = 16 * KIB
READ_BYTES = 32 * KIB

_REST_OF_A_CHARACTER = re.compile(rb"[\x80-\xbf]{0,3}")


class OutputExcerpt:
    """The start and the end of a stream, which is all that it holds in memory."""

    def __init__(self) -> None:
        self.cut_bytes = 0
        self._kept = bytearray()

    def add(self, data: bytes) -> None:
        self._kept += data
        if (excess := len(self._kept) - OUTPUT_BYTES) > 0:
            del self._kept[OUTPUT_BYTES // 2 : OUTPUT_BYTES // 2 + excess]
            self.cut_bytes += excess

    def text(self) -> str:
        shown = self._kept.copy()
        if self.cut_bytes:
            note = f"\n[{self.cut_bytes} bytes cut. To see all, send it to a file and read that.]\n"
            shown[OUTPUT_BYTES // 2 : OUTPUT_BYTES // 2] = note.encode()
        return shown.decode(errors="replace")


def whole_characters(data: bytes, is_start: bool, is_end: bool) -> tuple[int, str] | None:
    """The text in a piece of a file, after how many bytes of a split character. None if binary."""
    rest = None if is_start else _REST_OF_A_CHARACTER.match(data)
    skipped = rest.end() if rest else 0
    try:
        text = codecs.getincrementaldecoder("utf-8")().decode(data[skipped:], final=is_end)
    except UnicodeDecodeError:
        return None
    return None if "\0" in text else (skipped, text)
