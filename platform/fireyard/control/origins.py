"""What a new sandbox, or a pool's VMs, are to start from."""

from fireyard.control.checkpoints import Checkpoints
from fireyard.model.errors import Code, InvalidRequestError, NotFoundError
from fireyard.model.pools import PoolSpec
from fireyard.model.sandboxes import CreateSandbox, MachineSize
from fireyard.store import checkpoints, templates
from fireyard.store.births import Origin
from fireyard.store.database import Database
from fireyard.store.keys import Caller


class Origins:
    def __init__(self, database: Database, saved: Checkpoints) -> None:
        self._database = database
        self._checkpoints = saved

    async def of_create(self, caller: Caller, request: CreateSandbox) -> Origin:
        if request.checkpoint is None:
            return await self.of_template(request)
        found = await self._checkpoints.find(caller, request.checkpoint)
        named = request.model_dump(include={"template"}, exclude_defaults=True)
        for field, value in (_asked_size(request) | named).items():
            if value != (actual := getattr(found, field)):
                detail = f"{field}: a checkpoint keeps its own, which is {actual}. Leave it out."
                raise InvalidRequestError(Code.INVALID_REQUEST, detail, field)
        return found.origin

    async def of_pool(self, spec: PoolSpec) -> Origin:
        if spec.checkpoint is None:
            return await self.of_template(spec)
        if found := await checkpoints.list_for_platform(self._database, spec.checkpoint):
            return found[0].origin
        detail = f"There is no checkpoint {spec.checkpoint!r}."
        raise NotFoundError(Code.CHECKPOINT_NOT_FOUND, detail, "checkpoint")

    async def of_template(self, request: CreateSandbox | PoolSpec) -> Origin:
        template = await templates.resolve(self._database, request.template)
        if template is None:
            detail = f"There is no template named {request.template!r}."
            raise NotFoundError(Code.TEMPLATE_NOT_FOUND, detail, "template")
        size = template.release.size.model_copy(update=_asked_size(request))
        return Origin(request.template, template.id, template.release, size, env={})


def _asked_size(request: CreateSandbox | PoolSpec) -> dict[str, object]:
    return request.model_dump(include=set(MachineSize.model_fields), exclude_none=True)
