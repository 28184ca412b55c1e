"""The one place where control encrypts, decrypts and fetches secret values."""

from fireyard.control.secrets.envelope import KeyFile, MasterKey, decrypt, encrypt
from fireyard.control.settings import ControlSettings
from fireyard.model.credentials import SecretReference
from fireyard.model.errors import Code, InvalidRequestError
from fireyard.store.egress.credentials import Encrypted, ValueSource


class Vault:
    """Encrypts values with the master key, and reads secrets from AWS Secrets Manager.

    boto3 is slow to import, so it is imported only if AWS is configured.
    """

    def __init__(self, settings: ControlSettings) -> None:
        self.master = _open_master_key(settings)
        self._secrets_manager = None
        if settings.secrets_prefix:
            from fireyard.control.secrets.aws import SecretsManager

            self._secrets_manager = SecretsManager(settings.secrets_prefix)

    async def encrypt(self, row_id: str, value: str) -> Encrypted:
        """Encrypt a value for the row with this id."""
        return await encrypt(self.master, value, {"fireyard": row_id})

    async def decrypt(self, row_id: str, encrypted: Encrypted) -> str:
        """Decrypt the value of the row with this id."""
        return await decrypt(self.master, encrypted, {"fireyard": row_id})

    async def read_external(self, organisation: str, reference: SecretReference) -> str:
        """Read one of the organisation's secrets from Secrets Manager."""
        if self._secrets_manager is None:
            detail = "secret: this platform reads no secrets from Secrets Manager. Give a `value`."
            raise InvalidRequestError(Code.SECRET_UNREADABLE, detail, "secret")
        return await self._secrets_manager.read(organisation, reference)

    async def read_credential(self, credential_id: str, source: ValueSource) -> str:
        """Return a credential's value, from the database or from Secrets Manager."""
        if source.sealed:
            return await self.decrypt(credential_id, source.sealed)
        reference = SecretReference(id=str(source.secret_id), key=source.secret_key)
        return await self.read_external(source.organisation, reference)


def _open_master_key(settings: ControlSettings) -> MasterKey:
    if settings.master_key_file is None:
        from fireyard.control.secrets.aws import KmsKey

        return KmsKey(str(settings.master_key_arn))
    try:
        return KeyFile(settings.master_key_file)
    except (OSError, ValueError) as error:
        raise SystemExit(f"Cannot use {settings.master_key_file} as a key: {error}") from error
