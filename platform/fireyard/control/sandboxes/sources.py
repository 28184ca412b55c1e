"""Resolving the template, image or checkpoint that a new sandbox or a pool starts from."""

from dataclasses import dataclass, replace

from fireyard.control.images.on_demand import OnDemandImages
from fireyard.control.sandboxes.checkpoint import find_checkpoint
from fireyard.model.builds import DOCKER_TEMPLATE
from fireyard.model.errors import Code, InvalidRequestError, NotFoundError
from fireyard.model.fields import Request
from fireyard.model.pools import PoolSpec
from fireyard.model.sandboxes import DEFAULT_TEMPLATE, CreateSandbox, MachineSize
from fireyard.model.templates import TemplateVersion
from fireyard.store.database import Database
from fireyard.store.images import templates
from fireyard.store.images.templates import TemplateVersionRow
from fireyard.store.lifecycle.inserts import SandboxSource
from fireyard.store.storage import checkpoints
from fireyard.store.tenancy.keys import Caller


@dataclass(frozen=True)
class Sources:
    """Finds what a create request starts from."""

    database: Database
    images: OnDemandImages

    async def for_create(self, caller: Caller, request: CreateSandbox) -> SandboxSource:
        """Return the request's checkpoint, image or template. A new image is converted first."""
        if request.checkpoint:
            return await _from_checkpoint(self.database, caller, request, request.checkpoint)
        if request.image:
            reference, version = await self.images.get(caller, request.image)
            return SandboxSource(reference, version.id, version, size_for(version, request), env={})
        return await source_from_template(self.database, request, caller.project_id)


async def _from_checkpoint(
    database: Database, caller: Caller, request: CreateSandbox, name_or_id: str
) -> SandboxSource:
    if request.volumes:
        detail = (
            "volumes: a sandbox from a checkpoint gets copies of the checkpoint's volumes, and "
            "cannot mount others. Leave `volumes` out."
        )
        raise InvalidRequestError(Code.INVALID_REQUEST, detail, "volumes")
    checkpoint = await find_checkpoint(database, caller, name_or_id)
    template = request.model_dump(include={"template"}, exclude_defaults=True)
    for name, value in (_requested_size(request) | template).items():
        may_grow = name == "disk_mib"
        if value != (actual := getattr(checkpoint, name)) and not (may_grow and value > actual):
            change = "shrink" if may_grow else "change"
            detail = (
                f"{name}: the checkpoint has {actual}, which cannot {change}. Leave `{name}` out."
            )
            raise InvalidRequestError(Code.INVALID_REQUEST, detail, name)
    size = checkpoint.size.model_copy(update=_requested_size(request))
    return replace(checkpoint.source, size=size)


async def source_for_pool(database: Database, spec: PoolSpec) -> SandboxSource:
    """Return the checkpoint or template of a pool, whichever organisation owns it."""
    if spec.checkpoint is None:
        owner = await templates.find_owner(database, spec.template)
        return await source_from_template(database, spec, owner)
    if found := await checkpoints.list_for_platform(database, spec.checkpoint):
        if found[0].volumes:
            detail = "checkpoint: a pool cannot use a checkpoint that has volumes."
            raise InvalidRequestError(Code.INVALID_REQUEST, detail, "checkpoint")
        return found[0].source
    detail = f"There is no checkpoint {spec.checkpoint!r}. A pool needs the checkpoint's id."
    raise NotFoundError(Code.CHECKPOINT_NOT_FOUND, detail, "checkpoint")


async def source_from_template(
    database: Database, request: CreateSandbox | PoolSpec, project_id: str | None = None
) -> SandboxSource:
    """Return the current version of the request's template, at the requested size."""
    template = await find_template(database, request.template, project_id)
    size = size_for(template.release, request)
    is_generic = template.shared and template.name == DEFAULT_TEMPLATE
    return SandboxSource(
        request.template, template.id, template.release, size, env={}, is_generic=is_generic
    )


async def find_template(
    database: Database, reference: str, project_id: str | None, field: str = "template"
) -> TemplateVersionRow:
    """Return the template version that `reference` names for the project."""
    if found := await templates.resolve(database, reference, project_id):
        return found
    advice = "Run `fireyard template list`."
    if reference == DOCKER_TEMPLATE:
        advice = f"Run `fireyard template build {reference} --recipe {reference}`."
    detail = f"There is no template named {reference!r}. {advice}"
    raise NotFoundError(Code.TEMPLATE_NOT_FOUND, detail, field)


def size_for(template: TemplateVersion, request: Request) -> MachineSize:
    """Return the template's default size, with the fields that the request sets."""
    size = template.size.model_copy(update=_requested_size(request))
    if size.disk_mib < template.min_disk_mib:
        detail = (
            f"disk_mib: the template's disk has {template.min_disk_mib} MiB, and cannot shrink."
        )
        raise InvalidRequestError(Code.INVALID_REQUEST, detail, "disk_mib")
    return size


def _requested_size(request: Request) -> dict[str, object]:
    return request.model_dump(include=set(MachineSize.model_fields), exclude_none=True)
