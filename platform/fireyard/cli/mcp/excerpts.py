"""Cuts output and files of any size down to what fits in an agent's context."""

import codecs
import re

from fireyard.model.limits import KIB

OUTPUT_BYTES = 16 * KIB
READ_BYTES = 32 * KIB

_REST_OF_A_CHARACTER = re.compile(rb"[\x80-\xbf]{0,3}")


def whole_characters(data: bytes, is_start: bool, is_end: bool) -> tuple[int, str] | None:
    """Decode a piece of a file, leaving out a character that is split at either end.

    Return the number of bytes skipped at the start, and the text. Return None for binary data.
    """
    rest = None if is_start else _REST_OF_A_CHARACTER.match(data)
    skipped = rest.end() if rest else 0
    try:
        text = codecs.getincrementaldecoder("utf-8")().decode(data[skipped:], final=is_end)
    except UnicodeDecodeError:
        return None
    return None if "\0" in text else (skipped, text)
