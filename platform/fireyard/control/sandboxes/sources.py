"""What a new sandbox, or a pool's VMs, are to start from."""

from fireyard.control.sandboxes.checkpoint import Checkpoints
from fireyard.model.errors import Code, InvalidRequestError, NotFoundError
from fireyard.model.fields import Request
from fireyard.model.pools import PoolSpec
from fireyard.model.sandboxes import CreateSandbox, MachineSize
from fireyard.model.templates import TemplateVersion
from fireyard.store.database import Database
from fireyard.store.images import templates
from fireyard.store.images.templates import TemplateVersionRow
from fireyard.store.lifecycle.inserts import SandboxSource
from fireyard.store.storage import checkpoints
from fireyard.store.tenancy.keys import Caller


class Sources:
    def __init__(self, database: Database, saved: Checkpoints) -> None:
        self._database = database
        self._checkpoints = saved

    async def of_create(self, caller: Caller, request: CreateSandbox) -> SandboxSource:
        if request.checkpoint is None:
            return await self.of_template(request, caller.project_id)
        if request.volumes:
            detail = "volumes: a checkpoint brings copies of its own, and can be given no others."
            raise InvalidRequestError(Code.INVALID_REQUEST, detail, "volumes")
        found = await self._checkpoints.find(caller, request.checkpoint)
        named = request.model_dump(include={"template"}, exclude_defaults=True)
        for field, value in (_asked_size(request) | named).items():
            if value != (actual := getattr(found, field)):
                detail = f"{field}: a checkpoint keeps its own, which is {actual}. Leave it out."
                raise InvalidRequestError(Code.INVALID_REQUEST, detail, field)
        return found.origin

    async def of_pool(self, spec: PoolSpec) -> SandboxSource:
        if spec.checkpoint is None:
            owner = await templates.find_owner(self._database, spec.template)
            return await self.of_template(spec, owner)
        if found := await checkpoints.list_for_platform(self._database, spec.checkpoint):
            if found[0].volumes:
                detail = "checkpoint: one that has volumes cannot be kept in a pool."
                raise InvalidRequestError(Code.INVALID_REQUEST, detail, "checkpoint")
            return found[0].origin
        detail = f"There is no checkpoint {spec.checkpoint!r}."
        raise NotFoundError(Code.CHECKPOINT_NOT_FOUND, detail, "checkpoint")

    async def of_template(
        self, request: CreateSandbox | PoolSpec, project_id: str | None = None
    ) -> SandboxSource:
        template = await find_template(self._database, request.template, project_id)
        size = size_for(template.release, request)
        return SandboxSource(request.template, template.id, template.release, size, env={})


async def find_template(
    database: Database, reference: str, project_id: str | None, field: str = "template"
) -> TemplateVersionRow:
    if found := await templates.resolve(database, reference, project_id):
        return found
    raise NotFoundError(
        Code.TEMPLATE_NOT_FOUND, f"There is no template named {reference!r}.", field
    )


def size_for(release: TemplateVersion, request: Request) -> MachineSize:
    size = release.size.model_copy(update=_asked_size(request))
    if size.disk_mib < release.min_disk_mib:
        detail = f"disk_mib: the template's disk has {release.min_disk_mib} MiB, and cannot shrink."
        raise InvalidRequestError(Code.INVALID_REQUEST, detail, "disk_mib")
    return size


def _asked_size(request: Request) -> dict[str, object]:
    return request.model_dump(include=set(MachineSize.model_fields), exclude_none=True)
