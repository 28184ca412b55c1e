"""Finding the stored credential with which to log in to an image's registry."""

from dataclasses import dataclass

from fireyard.control.egress.credential_choice import in_effect
from fireyard.control.secrets.vault import Vault
from fireyard.model.errors import Code, RateLimitError
from fireyard.model.gateway import CredentialRequest
from fireyard.model.image_references import DOCKER_HUB, registry_of, repository_of
from fireyard.model.images import Login
from fireyard.store.database import Database
from fireyard.store.egress import credentials
from fireyard.store.tenancy.keys import Caller

_DOCKER_HUB_HOSTS = (DOCKER_HUB, "registry-1.docker.io", "index.docker.io")
_HTTPS_PORT = 443


@dataclass(frozen=True)
class RegistryLogins:
    """Reads the project's and the organisation's credentials on behalf of a pull."""

    database: Database
    vault: Vault

    async def find(self, caller: Caller, image: str) -> Login | None:
        """Return the best credential that has a user name and covers the image. Record its use."""
        registry, _, port = registry_of(image).partition(":")
        path = f"/v2/{repository_of(image)}/"
        owners = (caller.project_id, caller.organisation_id)
        for credential in in_effect(await credentials.list_owned_by(self.database, *owners), None):
            for host in _DOCKER_HUB_HOSTS if registry == DOCKER_HUB else [registry]:
                request = CredentialRequest(
                    nonce="", host=host, port=int(port or _HTTPS_PORT), method="GET", path=path
                )
                if credential.username and credential.is_for(host, request.port, "GET", path):
                    password = await self._read(caller, credential.id, request)
                    return (
                        Login(username=credential.username, password=password) if password else None
                    )
        return None

    async def _read(
        self, caller: Caller, credential_id: str, request: CredentialRequest
    ) -> str | None:
        use = await credentials.take_use(
            self.database, credential_id, "", caller.project_id, request
        )
        if use is None:  # The credential has just been revoked.
            return None
        if use.outcome == "rate_limited":
            detail = f"The credential for {request.host} has reached its `uses_per_minute`."
            raise RateLimitError(Code.RATE_LIMITED, detail, retry_after=use.wait_seconds)
        return await self.vault.read_credential(credential_id, use)
