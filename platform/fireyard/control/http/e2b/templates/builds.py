"""Routes for `Template.build`, which announces a build, uploads files, starts it and polls it."""

import hashlib
import time
from typing import Annotated, Literal
from uuid import UUID

from fastapi import APIRouter, Query, Request
from pydantic import Field

from fireyard.control.builds.submit import build_id_for
from fireyard.control.builds.template_names import require_may_name
from fireyard.control.http.e2b.common import tokens
from fireyard.control.http.e2b.common.dependencies import TheCaller
from fireyard.control.http.e2b.common.errors import at_capacity
from fireyard.control.http.e2b.common.wire import (
    Body,
    Json,
    Unsupported,
    invalid,
    only,
    translating,
)
from fireyard.control.http.e2b.network.policy import Egress, to_policy
from fireyard.control.http.e2b.templates import build_steps, names
from fireyard.control.http.shared.dependencies import IdempotencyKey, TheServices
from fireyard.control.wiring import Services
from fireyard.model import limits
from fireyard.model.builds import BuildTemplate, LogEntry
from fireyard.model.errors import AuthenticationError, Code, NotFoundError, RateLimitError
from fireyard.model.fields import Sha256, Tag
from fireyard.model.ids import derived_id, new_id
from fireyard.model.image_references import registry_of
from fireyard.model.images import Login
from fireyard.model.sandboxes import DEFAULT_TEMPLATE, MemoryMib, Vcpus
from fireyard.model.templates import DEFAULT_TAG, bare_name
from fireyard.store.e2b import builds as announced
from fireyard.store.e2b.builds import Announcement
from fireyard.store.images import builds, templates
from fireyard.store.images.builds import BuildRow
from fireyard.store.images.templates import TemplateVersionRow
from fireyard.store.storage import uploads
from fireyard.store.tenancy.keys import Caller

router = APIRouter()

STATUSES = {"building": "building", "ready": "ready", "failed": "error", "cancelled": "error"}

_BASE_IMAGES = ("e2bdev/base", "e2bdev/base:latest")
_UPLOAD_URL_SECONDS = 3600
_MOST_LOG_ENTRIES = limits.BUILD_LOG_BYTES


class Announce(Body):
    """A request that reserves a build's id, and gives the template's name and size."""

    name: str = Field(max_length=255)
    tags: Annotated[list[Tag], Field(max_length=16)] = []
    cpu_count: Vcpus | None = None
    memory_mib: MemoryMib | None = Field(None, alias="memoryMB")
    min_free_disk_mb: Annotated[int | None, only(0)] = None
    max_cpu_count: Unsupported = None
    max_memory_mib: Unsupported = Field(None, alias="maxMemoryMB")


class _Password(Body):
    type: Literal["registry"]
    username: str
    password: str = Field(repr=False)


class _ServiceAccount(Body):
    type: Literal["gcp"]
    service_account_json: str = Field(repr=False)


class Start(Body):
    """A request to start an announced build."""

    from_image: str | None = Field(None, max_length=500)
    from_template: str | None = Field(None, max_length=255)
    from_image_registry: _Password | _ServiceAccount | None = Field(None, discriminator="type")
    steps: Annotated[list[build_steps.Step], Field(max_length=limits.BUILD_INSTRUCTIONS)] = []
    start_cmd: str | None = None
    ready_cmd: str | None = None
    force: bool = False


@router.post("/v3/templates", status_code=202)
async def announce_build(
    services: TheServices, caller: TheCaller, body: Announce, key: IdempotencyKey = None
) -> Json:
    """Record a build's name, tags and size, and return the build's id."""
    reference = names.to_reference(body.name, "name")
    if "@" in reference:
        raise invalid("name", "write it as name, or name:tag")
    name, own_tag = bare_name(reference), body.name.partition(":")[2]
    tags = list(dict.fromkeys(map(names.to_tag, filter(None, [own_tag, *body.tags]))))
    tags = tags or [DEFAULT_TAG]
    await require_may_name(services.database, caller, [f"{name}:{tag}" for tag in tags], False)
    announcement = Announcement(
        idempotency_key=derived_id(key or new_id(), body.model_dump_json()),
        name=name,
        tags=tags,
        vcpus=body.cpu_count,
        memory_mib=body.memory_mib,
    )
    build_id = build_id_for(caller, announcement.idempotency_key)
    await announced.announce(services.database, build_id, caller.project_id, announcement)
    return {
        "templateID": name,
        "buildID": names.as_uuid(build_id),
        "public": False,
        "names": [name],
        "aliases": [name],
        "tags": list(map(names.from_tag, tags)),
    }


@router.get("/templates/{template}/files/{files_hash}", status_code=201)
async def offer_upload(
    http: Request, services: TheServices, caller: TheCaller, files_hash: Sha256
) -> Json:
    """Return an upload URL. The URL holds a token, because clients upload without an API key."""
    subject = f"{files_hash}{int(time.time()) + _UPLOAD_URL_SECONDS}"
    token = tokens.issue(services, "upload", subject, caller.id)
    scheme = "https" if http.headers.get("x-forwarded-proto") == "https" else http.url.scheme
    found = await uploads.find(services.database, caller.project_id, _upload_name(files_hash))
    url = http.url.replace(scheme=scheme, path="/templates/files", query=f"token={token}")
    return {"present": found is not None, "url": str(url)}


@router.put("/templates/files")
async def take_upload(http: Request, services: TheServices, token: str = "") -> Json:
    """Store the files for a COPY step."""
    caller, subject = await tokens.redeem(services, "upload", token)
    files_hash, expiry = subject[:64], int(subject[64:])
    if expiry < time.time():
        detail = "The upload's URL has expired. Start the build again."
        raise AuthenticationError(Code.UNAUTHENTICATED, detail)
    size = int(http.headers.get("content-length", 0))
    name = _upload_name(files_hash)
    await services.uploads.put(caller, name, size, http.stream(), is_only_a_name=True)
    return {}


@router.post("/v2/templates/{template}/builds/{build_uuid}", status_code=202)
async def start_build(
    services: TheServices, caller: TheCaller, build_uuid: UUID, body: Start
) -> Json:
    """Translate the template's steps, and start the announced build."""
    build_id = names.from_uuid(build_uuid)
    announcement = await _find_announcement(services, caller, build_id)
    parent = await _find_parent(services, caller, body, announcement.name)
    prepared = build_steps.preparation(parent.release if parent else None, body.steps)
    contexts = {s.files_hash: _upload_name(s.files_hash) for s in body.steps if s.files_hash}
    user = next((step.user for step in reversed(prepared) if step.user), "root")
    first_tag, *tags = announcement.tags
    with translating():
        request = BuildTemplate(
            name=f"{announcement.name}:{first_tag}".removesuffix(f":{DEFAULT_TAG}"),
            tags=tags,
            parent=parent.name if parent else None,
            image=None if parent else body.from_image,
            logins=_logins_of(body),
            steps=[*prepared, *build_steps.translate(body.steps, user, contexts)],
            init="auto",  # E2B's sandboxes boot systemd.
            start=build_steps.in_login_shell(body.start_cmd) if body.start_cmd else None,
            ready=build_steps.in_login_shell(body.ready_cmd) if body.ready_cmd else None,
            ready_seconds=limits.READY_SECONDS,
            vcpus=announcement.vcpus,
            memory_mib=announcement.memory_mib,
            network=to_policy(Egress(), has_internet=True, maximum=caller.network_ceiling),
            no_cache=body.force or any(step.force for step in body.steps),
        )
    counted = announcement.model_copy(update={"added_steps": len(prepared)})
    await announced.announce(services.database, build_id, caller.project_id, counted)
    try:
        await services.build_submitter.submit(caller, request, announcement.idempotency_key)
    except RateLimitError as error:
        raise RateLimitError(error.code, at_capacity("template builds", error.detail)) from error
    return {}


@router.get("/templates/{template}/builds/{build_uuid}/status")
async def show_build(
    services: TheServices,
    caller: TheCaller,
    build_uuid: UUID,
    offset: Annotated[int, Query(alias="logsOffset", ge=0, lt=2**31)] = 0,
) -> Json:
    """Get a build's status and all its remaining log, since clients stop at a final status."""
    build_id = names.from_uuid(build_uuid)
    announcement = await announced.find(services.database, build_id, caller.project_id)
    build = await builds.find(services.database, build_id)
    if build is None or build.project_id != caller.project_id:
        name = (await _find_announcement(services, caller, build_id)).name
        return _status(name, build_uuid, "waiting", [])
    log = await builds.read_log(services.database, build_id, offset, _MOST_LOG_ENTRIES)
    status = _status(bare_name(build.name), build_uuid, STATUSES[build.status], log)
    if build.status in ("failed", "cancelled"):
        step = _failed_step(build, announcement.added_steps if announcement else 0)
        status["reason"] = {"message": build.error or "The build was cancelled.", "step": step}
    return status


def _upload_name(files_hash: str) -> str:
    """Return an upload's name. The client's hash is not the tar's, so it gets its own namespace."""
    return hashlib.sha256(f"e2b files {files_hash}".encode()).hexdigest()


async def _find_announcement(services: Services, caller: Caller, build_id: str) -> Announcement:
    if found := await announced.find(services.database, build_id, caller.project_id):
        return found
    raise NotFoundError(Code.NOT_FOUND, f"There is no build {names.as_uuid(build_id)}.")


async def _find_parent(
    services: Services, caller: Caller, body: Start, own_name: str
) -> TemplateVersionRow | None:
    """Return the template to build on, if any.

    As in a Dockerfile, an image's name may be a template's. E2B's base image is the shared `base`.
    """
    if (body.from_image is None) == (body.from_template is None):
        raise invalid("fromImage", "give exactly one of fromImage and fromTemplate")
    if body.from_template:
        reference = names.to_reference(body.from_template, "fromTemplate")
        if parent := await names.find_version(services, caller, reference):
            return parent
        raise names.template_not_found(reference)
    if body.from_image in _BASE_IMAGES and (
        base := await templates.resolve(services.database, DEFAULT_TEMPLATE)
    ):
        return base.model_copy(update={"name": f"{DEFAULT_TEMPLATE}@{base.id}"})
    if body.from_image and bare_name(body.from_image) != own_name:
        return await templates.resolve(services.database, body.from_image, caller.project_id)
    return None


def _logins_of(body: Start) -> dict[str, Login]:
    registry = registry_of(body.from_image or "")
    match body.from_image_registry:
        case _Password(username=username, password=password):
            return {registry: Login(username=username, password=password)}
        case _ServiceAccount(service_account_json=key):
            return {registry: Login(username="_json_key", password=key)}
    return {}


def _failed_step(build: BuildRow, added_steps: int) -> str:
    if build.failed_step and build.failed_step > added_steps:
        return str(build.failed_step - added_steps)
    return "finalize" if str(build.error).startswith("The template does not start") else "base"


def _status(name: str, build_uuid: UUID, status: str, log: list[LogEntry]) -> Json:
    entries = [{"timestamp": e.at, "level": "info", "message": e.text.rstrip("\n")} for e in log]
    return {
        "templateID": name,
        "buildID": build_uuid,
        "status": status,
        "logs": [entry["message"] for entry in entries],
        "logEntries": entries,
    }
