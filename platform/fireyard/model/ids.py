"""Ids and API keys. Both use only the characters that E2B's clients accept."""

import base64
import hashlib
import re
import secrets

_ID = re.compile(r"[a-z0-9]{1,64}")
_ID_LENGTH = 20
_KEY_PREFIX = "e2b_"
_KEY_DIGITS = re.compile(r"[0-9a-f]{40}(?![0-9a-f])", re.IGNORECASE)
# The SQL function `redact_api_keys` has the same pattern. Part of a key counts as a key.
_KEY_SHAPE = re.compile(f"({_KEY_PREFIX})[0-9a-f]{{8,}}", re.IGNORECASE)


def new_id() -> str:
    """Return a random id of 20 lower-case letters and digits."""
    return _encode_id(secrets.token_bytes(_ID_LENGTH))


def derived_id(*parts: str) -> str:
    """Return an id that depends only on `parts`."""
    return _encode_id(hashlib.sha256("\0".join(parts).encode()).digest())


def is_id(text: str) -> bool:
    """Return whether `text` has the form of an id."""
    return _ID.fullmatch(text) is not None


def new_api_key() -> str:
    """Return a random API key: `e2b_` and 40 hexadecimal digits."""
    return _KEY_PREFIX + secrets.token_hex(20)


def api_key_in(text: str) -> str:
    """Return the key as it was issued, from a copy with other text around it or no prefix."""
    found = _KEY_DIGITS.search(text)
    return _KEY_PREFIX + found[0].lower() if found else text.strip()


def redact_api_keys(text: str) -> str:
    """Replace everything that is shaped like an API key with `e2b_[removed]`."""
    return _KEY_SHAPE.sub(r"\1[removed]", text)


def hash_api_key(key: str) -> bytes:
    """Return the hash under which a key is stored."""
    # A key has 160 random bits, so a slow hash would protect it no better.
    return hashlib.sha256(key.encode()).digest()


def _encode_id(entropy: bytes) -> str:
    return base64.b32encode(entropy).decode().lower()[:_ID_LENGTH]
