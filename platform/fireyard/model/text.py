"""Decode text that must arrive exactly as it was written, such as a Dockerfile or a secret."""

import json


def decode_unicode(data: bytes) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, with or without a byte-order mark.

    Raises `UnicodeDecodeError` for anything else. A legacy code page can only be guessed, and a
    wrong guess would silently change a command or a password.
    """
    return data.decode(json.detect_encoding(data))
