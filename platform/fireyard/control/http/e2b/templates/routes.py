"""Routes that list, tag and delete templates. A template's E2B id is its name."""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Response
from pydantic import Field

from fireyard.control.builds.template_names import require_may_name
from fireyard.control.http.e2b.common.dependencies import TheCaller
from fireyard.control.http.e2b.common.wire import (
    ENVD_VERSION,
    Body,
    CommaJoined,
    Json,
    invalid,
    items_of,
)
from fireyard.control.http.e2b.templates import names
from fireyard.control.http.e2b.templates.builds import STATUSES
from fireyard.control.http.shared.dependencies import TheServices
from fireyard.control.http.shared.queries import Limit, QueryString, page
from fireyard.control.wiring import Services
from fireyard.model import limits
from fireyard.model.builds import BUILD_LABEL
from fireyard.model.fields import Name
from fireyard.model.sandboxes import MachineSize
from fireyard.model.templates import DEFAULT_TAG, bare_name
from fireyard.store.e2b import builds
from fireyard.store.e2b.builds import PastBuild, Use
from fireyard.store.images import templates
from fireyard.store.images.templates import TemplateVersionRow
from fireyard.store.storage import checkpoints, stored_objects
from fireyard.store.tenancy.keys import Caller

router = APIRouter()

_Text = Annotated[str, Field(max_length=255)]
_Tags = Annotated[list[_Text], Field(min_length=1, max_length=16)]
_NO_SIZE = MachineSize(vcpus=0, memory_mib=0, disk_mib=0)
_NEVER_USED = Use(count=0, latest=None)


class AssignTags(Body):
    """A request to point tags at a template version."""

    target: _Text
    tags: _Tags


class RemoveTags(Body):
    """A request to remove tags from a template."""

    name: _Text
    tags: _Tags


class TemplateQuery(QueryString):
    """Pagination for listing templates."""

    cursor: Name | None = Field(None, alias="nextToken")
    limit: Limit = 100


class BuildQuery(TemplateQuery):
    """The filters for listing a template's builds."""

    statuses: CommaJoined = []
    tags: CommaJoined = []


@dataclass(frozen=True)
class _Template:
    name: str
    tagged: list[TemplateVersionRow]
    builds: list[PastBuild]

    def build_of(self, stored: TemplateVersionRow) -> PastBuild:
        """Return a version's build, or a stand-in if the build is purged or another project's."""
        return self._latest_builds.get(stored.id) or PastBuild(
            id=stored.id,
            status="ready",
            release_id=stored.id,
            size=stored.release.size,
            created_at=stored.created_at,
            finished_at=stored.created_at,
        )

    def tags_of(self, build: PastBuild) -> list[str]:
        return self._tags_by_build.get(build.id, [])

    @cached_property
    def _latest_builds(self) -> dict[str | None, PastBuild]:
        return {build.release_id: build for build in reversed(self.builds)}

    @cached_property
    def _tags_by_build(self) -> dict[str, list[str]]:
        tags: dict[str, list[str]] = {}
        for stored in self.tagged:
            tags.setdefault(self.build_of(stored).id, []).append(names.from_tag(stored.info.tag))
        return tags

    def describe(self, use: Use) -> Json:
        default = next((s for s in self.tagged if s.info.tag == DEFAULT_TAG), None)
        every = [*self.builds, *map(self.build_of, self.tagged)]
        shown = self.build_of(default) if default else every[0]
        is_shared = any(stored.shared for stored in self.tagged)
        return _describe_build(shown) | {
            "templateID": self.name,
            "names": [self.name],
            "aliases": [self.name],
            "public": is_shared,
            "isDefault": is_shared,
            "buildStatus": STATUSES[every[0].status],
            "buildCount": len({build.id for build in every}),
            "createdAt": min(build.created_at for build in every),
            "updatedAt": max(build.finished_at or build.created_at for build in every),
            "createdBy": None,
            "spawnCount": use.count,
            "lastSpawnedAt": use.latest,
            **({"defaultBuild": _describe_build(shown)} if default else {}),
        }


async def _load(services: Services, caller: Caller, name: str) -> _Template:
    database, project_id = services.database, caller.project_id
    tagged = await templates.list_outlines(database, project_id, name)
    past = await builds.list_past(database, project_id, name, limits.PAGE_ITEMS)
    if not (tagged or any(build.status == "building" for build in past)):
        raise names.template_not_found(name)
    return _Template(name, tagged, past)


async def _template(services: TheServices, caller: TheCaller, name: str) -> _Template:
    return await _load(services, caller, bare_name(names.to_reference(name, "name")))


TheTemplate = Annotated[_Template, Depends(_template)]


@router.get("/templates/aliases/{name}")
async def find_template(services: TheServices, caller: TheCaller, name: str) -> Json:
    """Resolve a name to a template's or a snapshot's id."""
    reference = names.to_reference(name, "name")
    if snapshot := await names.find_snapshot(services, caller, reference):
        return {"templateID": snapshot.id, "public": False}
    if ":" in name and not await names.find_version(services, caller, reference):
        raise names.template_not_found(reference)
    template = await _load(services, caller, bare_name(reference))
    return {"templateID": template.name, "public": any(s.shared for s in template.tagged)}


@router.get("/v2/templates")
async def list_templates(
    services: TheServices,
    caller: TheCaller,
    query: Annotated[TemplateQuery, Query()],
    response: Response,
) -> list[Json]:
    """List templates, by name."""
    database, project_id = services.database, caller.project_id
    tagged = await templates.list_outlines(database, project_id, None)
    every = sorted({bare_name(stored.name) for stored in tagged})
    wanted = [name for name in every if name > (query.cursor or "")]
    uses = await builds.count_uses(database, project_id, BUILD_LABEL)
    return [
        (await _load(services, caller, name)).describe(uses.get(name, _NEVER_USED))
        for name in items_of(page(wanted, query.limit, str), response)
    ]


@router.get("/v2/templates/{name}")
async def show_template(services: TheServices, caller: TheCaller, template: TheTemplate) -> Json:
    """Get a template."""
    uses = await builds.count_uses(services.database, caller.project_id, BUILD_LABEL)
    return template.describe(uses.get(template.name, _NEVER_USED))


@router.get("/templates/{name}/builds")
async def list_builds(
    template: TheTemplate, query: Annotated[BuildQuery, Query()], response: Response
) -> list[Json]:
    """List a template's builds."""
    ids = [build.id for build in template.builds]
    start = ids.index(query.cursor) + 1 if query.cursor in ids else len(ids) if query.cursor else 0
    wanted = [
        build
        for build in template.builds[start:]
        if (not query.statuses or STATUSES[build.status] in query.statuses)
        and (not query.tags or set(query.tags) & set(template.tags_of(build)))
    ]
    listed = items_of(page(wanted, query.limit, lambda last: last.id), response)
    return [_describe_build(build) | {"tags": template.tags_of(build)} for build in listed]


@router.get("/templates/{name}/tags")
async def list_tags(template: TheTemplate) -> list[Json]:
    """List a template's tags."""
    return [
        {
            "tag": names.from_tag(stored.info.tag),
            "buildID": names.as_uuid(template.build_of(stored).id),
            "createdAt": stored.created_at,
        }
        for stored in template.tagged
    ]


@router.post("/templates/tags", status_code=201)
async def assign_tags(services: TheServices, caller: TheCaller, body: AssignTags) -> Json:
    """Point tags at a template version."""
    reference = names.to_reference(body.target, "target")
    if (target := await names.find_version(services, caller, reference)) is None:
        raise names.template_not_found(reference)
    name = bare_name(reference)
    tagged = _tagged_names(name, body.tags)
    await require_may_name(services.database, caller, tagged, shared=False)
    for each in tagged:
        await templates.tag(services.database, caller.project_id, each, target.id, caller.id)
    build = (await _load(services, caller, name)).build_of(target)
    tags = [tag.rpartition(":")[2] for tag in body.tags]
    return {"tags": tags, "buildID": names.as_uuid(build.id)}


@router.delete("/templates/tags", status_code=204)
async def remove_tags(services: TheServices, caller: TheCaller, body: RemoveTags) -> None:
    """Remove tags from a template."""
    template = await _template(services, caller, body.name)
    for each in _tagged_names(template.name, body.tags):
        await templates.delete(services.database, caller.project_id, each)
    await stored_objects.note_disuse(services.database, caller.organisation_id)


@router.delete("/templates/{name}", status_code=204)
async def delete_template(services: TheServices, caller: TheCaller, name: str) -> None:
    """Delete a template or a snapshot. Only the native API deletes shared templates."""
    reference = names.to_reference(name, "name")
    whole = f"{reference}:{DEFAULT_TAG}" if ":" in name and ":" not in reference else reference
    if await templates.delete(services.database, caller.project_id, whole):
        await stored_objects.note_disuse(services.database, caller.organisation_id)
    elif snapshot := await names.find_snapshot(services, caller, reference):
        await checkpoints.delete(services.database, snapshot.id)
    else:
        raise names.template_not_found(reference)


def _tagged_names(name: str, tags: list[str]) -> list[str]:
    """Return `name:tag` for each tag. A tag may already include its template's name."""
    tagged = [tag if ":" in tag else f"{name}:{tag}" for tag in tags]
    references = [names.to_reference(each, "tags") for each in tagged]
    if any(bare_name(reference) != name for reference in references):
        raise invalid("tags", f"every tag must belong to the template {name}")
    return [each if ":" in each else f"{each}:{DEFAULT_TAG}" for each in references]


def _describe_build(build: PastBuild) -> Json:
    size = build.size or _NO_SIZE
    return {
        "buildID": names.as_uuid(build.id),
        "status": STATUSES[build.status],
        "cpuCount": size.vcpus,
        "memoryMB": size.memory_mib,
        "diskSizeMB": size.disk_mib,
        "envdVersion": ENVD_VERSION,
        "createdAt": build.created_at,
        "updatedAt": build.finished_at or build.created_at,
        **({"finishedAt": build.finished_at} if build.finished_at else {}),
    }
