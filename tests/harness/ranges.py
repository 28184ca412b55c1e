"""Reading a 206 reply, with the standard library's MIME parser."""

import re
from email import message_from_bytes


def parts_of(headers, body):
    """Return the first position and the bytes of each part."""
    if "content-range" in headers:
        parts = [(headers["content-range"], body)]
    else:
        message = message_from_bytes(
            f"Content-Type: {headers['content-type']}\r\n\r\n".encode() + body
        )
        parts = [(p["Content-Range"], p.get_payload(decode=True)) for p in message.get_payload()]
    found = []
    for stated, data in parts:
        first, last = map(int, re.fullmatch(r"bytes (\d+)-(\d+)/\d+", stated).groups())
        assert len(data) == last - first + 1
        found.append((first, data))
    return found
