"""Envelope encryption: each value has its own data key, which the master key encrypts.

A value is bound to its context, so a value that is copied to another row cannot be decrypted there.
"""

import base64
import hashlib
import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Literal, Protocol

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from fireyard.model.errors import Code, UnavailableError
from fireyard.model.fields import Model
from fireyard.store.egress.credentials import Encrypted

Context = dict[str, str]

_KEY_BYTES = 32
_KEY_LINE = re.compile(f"[0-9a-fA-F]{{{2 * _KEY_BYTES}}}")
_KEYS_IN_FILE = 16
_NONCE_BYTES = 12


class MasterKey(Protocol):
    """The key that encrypts data keys: a file on one machine, or KMS on AWS."""

    async def new_data_key(self, context: Context) -> tuple[bytes, bytes]:
        """Return a new data key, in plain and in encrypted form."""

    async def unwrap(self, wrapped: bytes, context: Context) -> bytes:
        """Decrypt a data key."""


class KeyFile:
    """A master key file, with one key on each line. It is read at every use, so it may change.

    The first line is the encryption key. The other lines are old keys, used only to decrypt.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        _read_keys(path)

    def fingerprints(self) -> list[str]:
        """Return a hash of each key, current key first."""
        return [hashlib.sha256(key.hex().encode()).hexdigest() for key in self._keys()]

    async def new_data_key(self, context: Context) -> tuple[bytes, bytes]:
        """Return a new data key, in plain form and encrypted with the first key."""
        key = os.urandom(_KEY_BYTES)
        return key, _aes_encrypt(self._keys()[0], key, context)

    async def unwrap(self, wrapped: bytes, context: Context) -> bytes:
        """Decrypt a data key with whichever key encrypted it."""
        *newer, oldest = self._keys()
        for key in newer:
            with suppress(UnavailableError):
                return _aes_decrypt(key, wrapped, context)
        return _aes_decrypt(oldest, wrapped, context)

    def _keys(self) -> list[bytes]:
        try:
            return _read_keys(self.path)
        except (OSError, ValueError) as error:
            detail = f"The master key's file cannot be used: {error}."
            raise UnavailableError(Code.KEYS_UNAVAILABLE, detail) from None


def _read_keys(path: Path) -> list[bytes]:
    lines = path.read_text("utf-8-sig").split()
    if not (0 < len(lines) <= _KEYS_IN_FILE and all(map(_KEY_LINE.fullmatch, lines))):
        raise ValueError(
            f"it must hold 1 to {_KEYS_IN_FILE} lines of {2 * _KEY_BYTES} hexadecimal digits"
        )
    return list(map(bytes.fromhex, lines))


class _Envelope(Model):
    format_version: Literal[1] = 1
    wrapped_key: str
    ciphertext: str


async def encrypt(master: MasterKey, value: str, context: Context) -> Encrypted:
    """Encrypt a value for storage."""
    key, wrapped = await master.new_data_key(context)
    return _Envelope(
        wrapped_key=base64.b64encode(wrapped).decode(),
        ciphertext=base64.b64encode(_aes_encrypt(key, value.encode(), context)).decode(),
    ).model_dump()


async def decrypt(master: MasterKey, encrypted: Encrypted, context: Context) -> str:
    """Decrypt a stored value."""
    envelope = _Envelope.model_validate(encrypted)
    key = await master.unwrap(base64.b64decode(envelope.wrapped_key), context)
    return _aes_decrypt(key, base64.b64decode(envelope.ciphertext), context).decode()


def _aes_encrypt(key: bytes, plain: bytes, context: Context) -> bytes:
    nonce = os.urandom(_NONCE_BYTES)
    return nonce + AESGCM(key).encrypt(nonce, plain, _associated_data(context))


def _aes_decrypt(key: bytes, data: bytes, context: Context) -> bytes:
    try:
        return AESGCM(key).decrypt(
            data[:_NONCE_BYTES], data[_NONCE_BYTES:], _associated_data(context)
        )
    except InvalidTag:
        detail = "Cannot decrypt a stored secret: it was altered, or the master key differs."
        raise UnavailableError(Code.KEYS_UNAVAILABLE, detail) from None


def _associated_data(context: Context) -> bytes:
    return json.dumps(context, sort_keys=True).encode()
