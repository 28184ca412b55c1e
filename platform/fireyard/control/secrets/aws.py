"""KMS as the master key, and Secrets Manager as a place for credentials' values."""

import json
import logging
import time
from functools import partial

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from fireyard.control.runtime.fair_threads import FairThreads
from fireyard.control.secrets.envelope import Context
from fireyard.model.credentials import SecretReference, check_value
from fireyard.model.errors import Code, FireyardError, InvalidRequestError, UnavailableError

log = logging.getLogger(__name__)

_SHORT_TIMEOUTS = Config(connect_timeout=3, read_timeout=5, retries={"mode": "standard"})
# Disabling the KMS key stops every credential within this time.
_CACHE_SECONDS = 300
_PERMANENT_ERRORS = (
    "ResourceNotFoundException",
    "AccessDeniedException",
    "InvalidRequestException",
    "InvalidParameterException",
    "ValidationException",
    "DecryptionFailure",
)


class KmsKey:
    """A master key in AWS KMS. Decrypted data keys are cached for five minutes."""

    def __init__(self, key_arn: str) -> None:
        self._key_arn = key_arn
        self._kms = boto3.Session().client("kms", config=_SHORT_TIMEOUTS)
        self._threads = _threads_for("KMS")
        self._unwrapped: dict[tuple[bytes, str], bytes] = {}
        self._cached_since = time.monotonic()

    async def new_data_key(self, context: Context) -> tuple[bytes, bytes]:
        """Ask KMS for a new data key, in plain and in encrypted form."""
        try:
            generate = partial(self._kms.generate_data_key, KeyId=self._key_arn, KeySpec="AES_256")
            made = await self._threads.run(lambda: generate(EncryptionContext=context))
        except (BotoCoreError, ClientError) as error:
            raise _unavailable("KMS", error) from error
        return made["Plaintext"], made["CiphertextBlob"]

    async def unwrap(self, wrapped: bytes, context: Context) -> bytes:
        """Decrypt a data key, from the cache or with KMS."""
        if time.monotonic() - self._cached_since > _CACHE_SECONDS:
            self._unwrapped, self._cached_since = {}, time.monotonic()
        if known := self._unwrapped.get((wrapped, repr(context))):
            return known
        try:
            decrypt = partial(self._kms.decrypt, KeyId=self._key_arn, CiphertextBlob=wrapped)
            decrypted = await self._threads.run(lambda: decrypt(EncryptionContext=context))
        except (BotoCoreError, ClientError) as error:
            raise _unavailable("KMS", error) from error
        return self._unwrapped.setdefault((wrapped, repr(context)), decrypted["Plaintext"])


class SecretsManager:
    """Reads credential values from AWS Secrets Manager."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix.rstrip("/")
        self._secrets = boto3.Session().client("secretsmanager", config=_SHORT_TIMEOUTS)
        self._threads = _threads_for("Secrets Manager")

    async def read(self, organisation: str, reference: SecretReference) -> str:
        """Return a secret's value.

        Control's role can read every tenant's secrets, so each organisation is confined to its own
        name prefix.
        """
        folder = f"{self._prefix}/{organisation}/"
        is_arn = reference.id.startswith("arn:")
        if not (reference.id.split(":", 6)[-1] if is_arn else reference.id).startswith(folder):
            raise _unreadable(f"its name must begin with {folder}")
        try:
            read = partial(self._secrets.get_secret_value, SecretId=reference.id)
            found = await self._threads.run(read)
        except (BotoCoreError, ClientError) as error:
            if (
                isinstance(error, ClientError)
                and error.response["Error"]["Code"] in _PERMANENT_ERRORS
            ):
                raise _unreadable("it does not exist, or the platform may not read it") from None
            raise _unavailable("Secrets Manager", error) from error
        return _value_in(found.get("SecretString"), reference.key)


def _threads_for(service: str) -> FairThreads:
    # botocore keeps ten connections.
    return FairThreads(f"calls to {service}", threads=10, per_tenant=8, waiting_per_tenant=4096)


def _value_in(text: object, key: str | None) -> str:
    if key:
        try:
            text = json.loads(str(text).removeprefix("\ufeff"))[key]
        except (ValueError, KeyError, TypeError):
            raise _unreadable(f"it is not a JSON object with the member {key!r}") from None
    if not isinstance(text, str):
        raise _unreadable("it is not text")
    try:
        return check_value(text)
    except ValueError as error:
        raise _unreadable(f"its value {error}") from None


def _unreadable(cause: str) -> FireyardError:
    return InvalidRequestError(Code.SECRET_UNREADABLE, f"secret: {cause}.", "secret")


def _unavailable(service: str, error: Exception) -> FireyardError:
    log.warning("%s failed: %s", service, error)
    detail = f"{service} did not answer, or refused. The server's log has the cause."
    return UnavailableError(Code.KEYS_UNAVAILABLE, detail)
