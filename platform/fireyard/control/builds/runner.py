"""A build from its request to its outcome. If its replica dies, the leader begins it again."""

import asyncio
import json
import logging
from contextlib import suppress
from functools import partial

from fireyard.control.builds.attempt import Site, delete_sandboxes
from fireyard.control.builds.builder import Builder
from fireyard.control.builds.instructions import BuildError
from fireyard.control.builds.log import BuildLog
from fireyard.control.builds.reading import check_dockerfile
from fireyard.control.builds.recipes import with_recipe
from fireyard.control.builds.template_names import require_may_name, scope_of
from fireyard.control.egress.enforcement import require_within
from fireyard.control.runtime.background import until_first_ends
from fireyard.control.sandboxes.sources import find_template
from fireyard.control.wiring import Services
from fireyard.model import limits
from fireyard.model.builds import BuildTemplate
from fireyard.model.errors import (
    Code,
    ConflictError,
    FireyardError,
    RateLimitError,
    UnavailableError,
)
from fireyard.model.fields import fingerprint
from fireyard.model.ids import derived_id, new_id
from fireyard.model.images import Login
from fireyard.model.templates import TemplateVersion, bare_name
from fireyard.store.images import builds, templates
from fireyard.store.images.builds import BuildRow, Outcome
from fireyard.store.leadership import require_no_replica_older_than
from fireyard.store.tenancy import keys
from fireyard.store.tenancy.keys import Caller

log = logging.getLogger(__name__)

_KNOWN_SINCE_SCHEMA = 5
_MOST_ATTEMPTS = 5
_RENEW_SECONDS = 1


async def begin_build(
    services: Services, caller: Caller, request: BuildTemplate, idempotency_key: str | None
) -> BuildRow:
    """Whatever can be seen to be wrong is refused here."""
    database, request = services.database, with_recipe(request)
    await require_no_replica_older_than(database, _KNOWN_SINCE_SCHEMA, "builds")
    await _require_buildable(services, caller, request)
    build_id = build_id_for(caller, idempotency_key or new_id())
    logins = {registry: login.model_dump() for registry, login in request.logins.items()}
    sealed = await services.vault.seal(build_id, json.dumps(logins)) if logins else None
    asked = fingerprint(request.model_copy(update={"logins": {}}))
    if added := await builds.add(database, build_id, caller, request, asked, sealed):
        services.background.start(run_build(services, added))
        return added
    if (earlier := await builds.find(database, build_id)) is None:
        detail = (
            f"A project may run {limits.RUNNING_BUILDS} builds at once, and an organisation "
            f"{limits.BUILDS_PER_ORGANISATION}. Wait for a build to end, or cancel one."
        )
        raise RateLimitError(Code.RATE_LIMITED, detail)
    if earlier.request_fingerprint != asked:
        detail = "This Idempotency-Key was already used for a different build."
        raise ConflictError(Code.IDEMPOTENCY_KEY_REUSED, detail, "Idempotency-Key")
    return earlier


def build_id_for(caller: Caller, idempotency_key: str) -> str:
    return derived_id(caller.project_id, idempotency_key)


async def cancel_build(services: Services, build: BuildRow) -> None:
    if await builds.finish(services.database, build, Outcome(status="cancelled")):
        await delete_sandboxes(services, build)


async def run_build(services: Services, build: BuildRow) -> None:
    async def keep_the_lease() -> None:
        while True:
            await asyncio.sleep(_RENEW_SECONDS)
            with suppress(UnavailableError):
                if not await builds.renew(services.database, build):
                    return

    await until_first_ends(_attempt(services, build), keep_the_lease())
    latest = await builds.find(services.database, build.id)
    if latest and latest.finished_at:
        await delete_sandboxes(services, build)


async def _require_buildable(services: Services, caller: Caller, request: BuildTemplate) -> None:
    await require_may_name(services.database, caller, _names_of(request), request.shared)
    if request.dockerfile is not None:
        job = partial(check_dockerfile, request.model_copy(update={"logins": {}}))
        seconds = limits.DOCKERFILE_CPU_SECONDS
        await services.readers.read_dockerfile(caller.organisation_id, job, seconds)
    if request.parent:
        scope = scope_of(caller.project_id, request.shared)
        await find_template(services.database, request.parent, scope, "parent")
    if request.network:
        require_within(caller.network_ceiling, request.network.policy, "network")
    owners = (caller.organisation_id, caller.project_id)
    await services.egress.require_known(request.credentials, *owners)
    for field, upload in (("archive", request.archive), ("context", request.context)):
        if upload:
            await services.uploads.find(caller.project_id, upload, field)


async def _attempt(services: Services, build: BuildRow) -> None:
    """If the database is away, the attempt is abandoned, and another is made later."""
    failure = Outcome(status="failed")
    try:
        async with asyncio.timeout(build.request.timeout - build.age_seconds):
            release = await Builder(await _open_site(services, build)).build()
        return await _publish(services, build, release)
    except TimeoutError:
        cause = f"It did not finish within {build.request.timeout} seconds, its `timeout`."
    except BuildError as error:
        cause = str(error)
        if blamed := error.instruction:
            failure = Outcome(status="failed", failed_line=blamed.line, failed_step=blamed.step)
    except (FireyardError, OSError) as error:
        if getattr(error, "code", None) == Code.DATABASE_UNAVAILABLE:
            raise
        cause = str(error)
    except Exception:
        log.exception("build %s failed", build.id)
        cause = "Fireyard failed unexpectedly. The server's log has the cause."
    await delete_sandboxes(services, build)
    await builds.finish(services.database, build, failure.model_copy(update={"error": cause}))
    return None


async def _open_site(services: Services, build: BuildRow) -> Site:
    build_log = BuildLog(services.database, build)
    if build.attempt > _MOST_ATTEMPTS:
        raise BuildError(None, f"It was interrupted {_MOST_ATTEMPTS} times.")
    if build.attempt > 1:
        await build_log.note("The build was interrupted, and goes on from its last cached step.")
        await delete_sandboxes(services, build)
    if (caller := await keys.find_caller(services.database, build.key_id)) is None:
        raise BuildError(None, "The key that asked for it was revoked.")
    request = build.request
    if build.sealed_logins:
        opened = json.loads(await services.vault.unseal(build.id, build.sealed_logins))
        logins = {registry: Login(**login) for registry, login in opened.items()}
        request = request.model_copy(update={"logins": logins})
    return Site(services, build, request, caller, build_log)


async def _publish(services: Services, build: BuildRow, release: TemplateVersion) -> None:
    async with services.database.transaction() as together:
        if await builds.finish(together, build, Outcome(status="ready", release_id=release.id)):
            scope = scope_of(build.project_id, build.shared)
            for name in _names_of(build.request):
                await templates.tag(together, scope, name, release.id)


def _names_of(request: BuildTemplate) -> list[str]:
    return sorted({request.name, *(f"{bare_name(request.name)}:{tag}" for tag in request.tags)})
