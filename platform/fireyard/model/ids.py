"""Identifiers and keys. Their alphabets are those that E2B's clients insist on."""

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
    return _spell(secrets.token_bytes(_ID_LENGTH))


def derived_id(*parts: str) -> str:
    """An id that is the same whenever the parts are."""
    return _spell(hashlib.sha256("\0".join(parts).encode()).digest())


def is_id(text: str) -> bool:
    return _ID.fullmatch(text) is not None


def new_api_key() -> str:
    return _KEY_PREFIX + secrets.token_hex(20)


def api_key_in(text: str) -> str:
    """Return the key as it was issued, from a copy with other text around it or no prefix."""
    found = _KEY_DIGITS.search(text)
    return _KEY_PREFIX + found[0].lower() if found else text.strip()


def redact_api_keys(text: str) -> str:
    """Replace everything that is shaped like an API key with `e2b_[removed]`."""
    return _KEY_SHAPE.sub(r"\1[removed]", text)


def hash_api_key(key: str) -> bytes:
    # A key has 160 random bits, so a slow hash would protect it no better.
    return hashlib.sha256(key.encode()).digest()


def _spell(entropy: bytes) -> str:
    return base64.b32encode(entropy).decode().lower()[:_ID_LENGTH]
