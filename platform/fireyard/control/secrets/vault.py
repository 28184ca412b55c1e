from fireyard.control.secrets.envelope import KeyFile, MasterKey, seal, unseal
from fireyard.control.settings import ControlSettings
from fireyard.model.credentials import SecretReference
from fireyard.model.errors import Code, InvalidRequestError
from fireyard.store.egress.credentials import Encrypted


class Vault:
    """Credentials' values. boto3 is slow to load, so it is loaded only where it is needed."""

    def __init__(self, settings: ControlSettings) -> None:
        self.master = _open_master_key(settings)
        self._secrets_manager = None
        if settings.secrets_prefix:
            from fireyard.control.secrets.aws import SecretsManager

            self._secrets_manager = SecretsManager(settings.secrets_prefix)

    async def seal(self, credential_id: str, value: str) -> Encrypted:
        return await seal(self.master, value, {"fireyard": credential_id})

    async def unseal(self, credential_id: str, sealed: Encrypted) -> str:
        return await unseal(self.master, sealed, {"fireyard": credential_id})

    async def follow(self, organisation: str, reference: SecretReference) -> str:
        if self._secrets_manager is None:
            detail = "secret: this platform reads no secrets from Secrets Manager. Give a `value`."
            raise InvalidRequestError(Code.SECRET_UNREADABLE, detail, "secret")
        return await self._secrets_manager.read(organisation, reference)


def _open_master_key(settings: ControlSettings) -> MasterKey:
    if settings.master_key_file is None:
        from fireyard.control.secrets.aws import KmsKey

        return KmsKey(str(settings.master_key_arn))
    try:
        return KeyFile(settings.master_key_file)
    except (OSError, ValueError) as error:
        raise SystemExit(f"Cannot use {settings.master_key_file} as a key: {error}") from error
