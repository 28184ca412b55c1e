"""Translation between E2B's and Fireyard's names for templates, tags and builds."""

import base64
from uuid import UUID

from pydantic import TypeAdapter

from fireyard.control.builds.recipes import list_recipes
from fireyard.control.http.e2b.common.wire import Json, translating
from fireyard.control.wiring import Services
from fireyard.model.errors import Code, NotFoundError
from fireyard.model.fields import TemplateReference
from fireyard.model.templates import DEFAULT_TAG, bare_name, without_default_tag
from fireyard.store.images import builds, templates
from fireyard.store.images.templates import TemplateVersionRow
from fireyard.store.storage import checkpoints
from fireyard.store.storage.checkpoints import CheckpointRow
from fireyard.store.tenancy.keys import Caller

E2B_DEFAULT_TAG = "default"

_REFERENCE: TypeAdapter[str] = TypeAdapter(TemplateReference)
_ID_LENGTH = 20


def to_tag(tag: str) -> str:
    """Return the native tag for an E2B tag."""
    return DEFAULT_TAG if tag == E2B_DEFAULT_TAG else tag


def from_tag(tag: str | None) -> str:
    """Return the E2B tag for a native tag."""
    return E2B_DEFAULT_TAG if tag in (None, DEFAULT_TAG) else str(tag)


def to_reference(text: str, field: str) -> str:
    """Validate an E2B template name, and return the native template reference."""
    name, colon, tag = text.partition(":")
    with translating(field):
        return without_default_tag(_REFERENCE.validate_python(name.lower() + colon + to_tag(tag)))


def as_uuid(build_id: str) -> UUID:
    """Encode a build's id as the UUID that clients expect. The id's 100 bits fit without loss."""
    return UUID(bytes=base64.b32decode(build_id.upper().ljust(26, "A") + "======"))


def from_uuid(uuid: UUID) -> str:
    """Decode a build's id from the UUID that `as_uuid` returned."""
    return base64.b32encode(uuid.bytes).decode().lower()[:_ID_LENGTH]


async def find_version(
    services: Services, caller: Caller, reference: str
) -> TemplateVersionRow | None:
    """Return the template version for a reference, whose tag may be a build's UUID."""
    database = services.database
    if found := await templates.resolve(database, reference, caller.project_id):
        return found
    try:
        build = await builds.find(database, from_uuid(UUID(reference.partition(":")[2])))
    except ValueError:
        return None
    if build is None or build.release_id is None:
        return None
    pinned = f"{bare_name(reference)}@{build.release_id}"
    return await templates.resolve(database, pinned, caller.project_id)


async def find_snapshot(services: Services, caller: Caller, reference: str) -> CheckpointRow | None:
    """Return the snapshot with this id, or the newest snapshot with this name."""
    return next(iter(await checkpoints.find_candidates(services.database, caller, reference)), None)


async def find_source(services: Services, caller: Caller, text: str) -> Json:
    """Return the `CreateSandbox` field for a `templateID`, which names a template or snapshot."""
    reference = to_reference(text, "templateID")
    if template := await find_version(services, caller, reference):
        return {"template": template.name}
    if snapshot := await find_snapshot(services, caller, reference):
        return {"checkpoint": snapshot.id}
    raise template_not_found(reference)


def template_not_found(reference: str) -> NotFoundError:
    """Return the error for a missing template, with the build command if a recipe exists."""
    detail = f"There is no template or snapshot named {reference!r}."
    if reference in list_recipes():
        detail += f" Build it with `fireyard template build {reference} --recipe {reference}`."
    return NotFoundError(Code.TEMPLATE_NOT_FOUND, detail)
