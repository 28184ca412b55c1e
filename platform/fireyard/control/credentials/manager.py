"""Creating, rotating and revoking credentials."""

from fireyard.control.egress.enforcement import Egress
from fireyard.control.runtime.idempotency import idempotent_id
from fireyard.control.sandboxes.lookup import find_sandbox
from fireyard.control.secrets.platform_secrets import PlatformSecrets
from fireyard.control.secrets.vault import Vault
from fireyard.model import limits
from fireyard.model.credentials import CreateCredential, Scope, UpdateCredential
from fireyard.model.errors import (
    Code,
    ConflictError,
    ForbiddenError,
    InvalidRequestError,
    NotFoundError,
)
from fireyard.model.ids import is_id
from fireyard.store.database import Database
from fireyard.store.egress import credentials
from fireyard.store.egress.credentials import CredentialRow, Encrypted, Owner
from fireyard.store.tenancy import organisations
from fireyard.store.tenancy.keys import Caller


class Credentials:
    """Manages credentials on behalf of callers, and checks their permissions."""

    def __init__(
        self,
        database: Database,
        vault: Vault,
        secrets: PlatformSecrets,
        egress: Egress,
    ) -> None:
        self._database = database
        self._vault = vault
        self._secrets = secrets
        self._egress = egress

    async def create(
        self, caller: Caller, request: CreateCredential, idempotency_key: str | None
    ) -> CredentialRow:
        """Store a credential, and return once the affected gateways know of it."""
        _require_may_change(caller, request.effective_scope)
        owner = await self._find_owner(caller, request)
        # The request holds the secret value, so the id is derived from a keyed digest of it.
        digest = self._secrets.digest(request.model_dump_json())
        credential_id = idempotent_id(idempotency_key, owner.id, digest)
        encrypted = await self._encrypt_or_check_source(caller, credential_id, request)
        created = await credentials.create(
            self._database, credential_id, owner, request, encrypted, caller.id
        )
        if not (created := created or await credentials.find(self._database, credential_id)):
            await self._find_owner(caller, request)
            owned = await credentials.list_owned_by(self._database, owner.id)
            if any(other.name == request.name for other in owned):
                detail = f"The {request.effective_scope} already has a credential {request.name!r}."
                raise ConflictError(Code.ALREADY_EXISTS, detail, "name")
            most = limits.CREDENTIALS_PER_SCOPE
            detail = f"The {request.effective_scope} has {most} credentials, the limit. Revoke one."
            raise InvalidRequestError(Code.INVALID_REQUEST, detail)
        await self._egress.enforce_for_owner(owner.id)
        return created

    async def find(self, caller: Caller, credential_id: str) -> CredentialRow:
        """Return a credential that the caller can see."""
        found = is_id(credential_id) and await credentials.find(self._database, credential_id)
        if not (found and found.is_visible_to(caller)):
            detail = f"There is no credential with the id {credential_id[:64]!r}."
            raise NotFoundError(Code.CREDENTIAL_NOT_FOUND, detail)
        return found

    async def update(
        self, caller: Caller, credential_id: str, changes: UpdateCredential
    ) -> CredentialRow:
        """Change a credential. This applies at once: gateways fetch values for each request."""
        credential = await self.find(caller, credential_id)
        _require_may_change(caller, credential.scope)
        encrypted = await self._encrypt_or_check_source(caller, credential.id, changes)
        updated = await credentials.update(
            self._database, credential.id, changes, encrypted, caller.id
        )
        if updated:
            return updated
        raise NotFoundError(Code.CREDENTIAL_NOT_FOUND, f"Credential {credential.id} was revoked.")

    async def revoke(self, caller: Caller, credential_id: str) -> None:
        """Revoke a credential, and return once the affected gateways have dropped it."""
        credential = await self.find(caller, credential_id)
        _require_may_change(caller, credential.scope)
        await credentials.revoke(self._database, credential.id)
        await self._egress.enforce_for_owner(credential.owner_id)

    async def _encrypt_or_check_source(
        self, caller: Caller, credential_id: str, request: CreateCredential | UpdateCredential
    ) -> Encrypted | None:
        if request.secret:
            # A caller who chooses both a secret and a host can send that secret to themselves.
            if not caller.is_admin:
                detail = "Only an admin may refer to a secret in Secrets Manager."
                raise ForbiddenError(Code.FORBIDDEN, detail, "secret")
            await self._vault.read_external(caller.organisation, request.secret)
        return await self._vault.encrypt(credential_id, request.value) if request.value else None

    async def _find_owner(self, caller: Caller, request: CreateCredential) -> Owner:
        organisation_id = caller.organisation_id
        if request.sandbox:
            sandbox = await find_sandbox(self._database, caller, request.sandbox)
            return Owner(sandbox.id, organisation_id, sandbox.project_id)
        if request.scope == "organisation":
            return Owner(organisation_id, organisation_id, None)
        name = request.project or caller.project
        project_id = await organisations.find_project_id(self._database, organisation_id, name)
        if project_id is None or not (caller.is_admin or project_id == caller.project_id):
            raise NotFoundError(Code.NOT_FOUND, f"There is no project named {name!r}.", "project")
        return Owner(project_id, organisation_id, project_id)


def _require_may_change(caller: Caller, scope: Scope) -> None:
    if scope == "organisation" and not caller.is_admin:
        detail = "Only an admin may change the credentials of the whole organisation."
        raise ForbiddenError(Code.FORBIDDEN, detail)
