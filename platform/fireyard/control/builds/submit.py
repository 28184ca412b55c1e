"""Checking a build request, recording the build and starting it."""

import json
from dataclasses import dataclass
from functools import partial

from fireyard.control.builds.compose import with_compose
from fireyard.control.builds.readers import Readers
from fireyard.control.builds.reading import check_dockerfile
from fireyard.control.builds.recipes import with_recipe
from fireyard.control.builds.runner import BuildRunner
from fireyard.control.builds.template_names import names_of, require_may_name, scope_of
from fireyard.control.builds.uploads import Uploads
from fireyard.control.egress.enforcement import Egress
from fireyard.control.sandboxes.checkpoint import find_checkpoint
from fireyard.control.sandboxes.sources import find_template
from fireyard.control.secrets.vault import Vault
from fireyard.model import limits
from fireyard.model.builds import BuildTemplate
from fireyard.model.errors import Code, ConflictError, RateLimitError
from fireyard.model.fields import fingerprint
from fireyard.model.ids import derived_id, new_id
from fireyard.store.database import Database
from fireyard.store.images import builds
from fireyard.store.images.builds import BuildRow
from fireyard.store.tenancy.keys import Caller


@dataclass(frozen=True)
class BuildSubmitter:
    """Accepts build requests, and rejects at once any request that is certain to fail."""

    database: Database
    vault: Vault
    egress: Egress
    uploads: Uploads
    readers: Readers
    runner: BuildRunner

    async def submit(
        self, caller: Caller, request: BuildTemplate, idempotency_key: str | None
    ) -> BuildRow:
        """Start a build, or return the build that this idempotency key has already started."""
        request = with_compose(with_recipe(request))
        await self._require_buildable(caller, request)
        build_id = build_id_for(caller, idempotency_key or new_id())
        logins = {registry: login.model_dump() for registry, login in request.logins.items()}
        encrypted = await self.vault.encrypt(build_id, json.dumps(logins)) if logins else None
        digest = fingerprint(request.model_copy(update={"logins": {}}))
        if added := await builds.add(self.database, build_id, caller, request, digest, encrypted):
            self.runner.start(added)
            return added
        if (earlier := await builds.find(self.database, build_id)) is None:
            detail = (
                f"A project may run {limits.RUNNING_BUILDS} builds at once, and an organisation "
                f"{limits.BUILDS_PER_ORGANISATION}. Wait for a build to end, or cancel one."
            )
            raise RateLimitError(Code.RATE_LIMITED, detail)
        if earlier.request_fingerprint != digest:
            detail = "This Idempotency-Key was already used for a different build."
            raise ConflictError(Code.IDEMPOTENCY_KEY_REUSED, detail, "Idempotency-Key")
        return earlier

    async def _require_buildable(self, caller: Caller, request: BuildTemplate) -> None:
        await require_may_name(self.database, caller, names_of(request), request.shared)
        if request.dockerfile is not None:
            job = partial(check_dockerfile, request.model_copy(update={"logins": {}}))
            seconds = limits.DOCKERFILE_CPU_SECONDS
            await self.readers.read_dockerfile(caller.organisation_id, job, seconds)
        if request.parent:
            scope = scope_of(caller.project_id, request.shared)
            await find_template(self.database, request.parent, scope, "parent")
        if request.checkpoint:
            await find_checkpoint(self.database, caller, request.checkpoint)
        owners = (caller.organisation_id, caller.project_id)
        if network := request.network:
            await self.egress.checks.require_usable(network.policy, caller.network_ceiling, *owners)
        await self.egress.require_known(request.credentials, *owners)
        for field, upload in (("archive", request.archive), ("context", request.context)):
            if upload:
                await self.uploads.find(caller.project_id, upload, field)


def build_id_for(caller: Caller, idempotency_key: str) -> str:
    """Return the id of the build that the idempotency key starts in the caller's project."""
    return derived_id(caller.project_id, idempotency_key)
