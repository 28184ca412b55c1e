"""Stored objects: their keys, the requests with which workers reach them, and damage reports."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from fireyard.model import limits
from fireyard.model.fields import Model

PACK_FORMAT = 2
STORAGE_PATH = "/internal/v1/storage"
LINK_SECONDS = 300
"""How long a link to an object works."""
LINKS_PER_REQUEST = 256

Kind = Literal["snapshot", "base", "disk", "volume", "upload"]
"""A `base` is a boot snapshot, a `disk` is a template's, and a `volume` is a volume version."""

_Id = Annotated[str, Field(pattern=r"^[a-z0-9]{1,64}$")]
_OWN_KEYS: dict[Kind, str] = {
    "snapshot": "snapshots/v1/{}",
    "base": "bases/v1/{}",
    "disk": "templates/v1/{}.ext4.zst",
    "volume": "volumes/v1/{}",
    "upload": "uploads/v1/{}",
}


def own_key(kind: Kind, object_id: str) -> str:
    """Return the key of something that is one whole object: an upload, or anything in format 1."""
    return _OWN_KEYS[kind].format(object_id)


def new_packs_prefix(attempt_id: str) -> str:
    """Return the prefix under which one save writes its packs and its manifest."""
    return f"packs/v{PACK_FORMAT}/{attempt_id}/"


def pack_key(prefix: str, sha256: str) -> str:
    """Return the key of a pack or manifest, which ends in the hash of its content."""
    return prefix + sha256


def prefix_of(key: str) -> str:
    """Return the prefix of a pack's key."""
    return key.removesuffix(sha256_in(key))


def sha256_in(key: str) -> str:
    """Return the hash in a pack's key."""
    return key.rpartition("/")[2]


class Link(Model):
    """Short-lived access to one object. The URL is a secret, and must not be logged."""

    key: str
    url: str = Field(repr=False)
    headers: dict[str, str] = {}


class StorageRequest(Model):
    """A worker's request about something that control has allowed it to read or write."""

    host: str
    object_id: _Id
    kind: Kind


class Located(Model):
    """Where to start reading."""

    link: Link
    is_manifest: bool
    """False if the link leads to one whole object. See `own_key`."""


class ReadPacks(StorageRequest):
    """A request for links to some of a manifest's packs."""

    keys: list[str] = Field(max_length=LINKS_PER_REQUEST)


class PackLinks(Model):
    """The links that `ReadPacks` asked for."""

    links: list[Link]


class BeginSave(StorageRequest):
    """A request to write an object as a change to its parent."""

    parent_id: _Id | None = None
    is_thorough: bool = True
    """Check every pack that the save will reuse. Otherwise only a sample is checked."""
    on_behalf_of: _Id | None = None
    """Set to store a shared ancestor of the object that the host was asked to store."""


class SavePlan(Model):
    """How a worker is to write an object."""

    prefix: str | None
    """Where to write. None if the object is already stored and intact."""
    is_repair: bool = False
    """True if the object is stored, but has damaged packs. It is then its own parent."""
    parent: Link | None = None
    """The parent's manifest. None if that parent cannot be used."""
    damaged: list[str] = []
    """The parent's packs that the save must not refer to."""
    uploaded: list[str] = []
    """The packs that an interrupted attempt has already written."""


class WritePack(StorageRequest):
    """A request for a link through which exactly this content can be written."""

    sha256: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
    bytes: Annotated[PositiveInt, Field(le=limits.GIB)]


class CommitSave(StorageRequest):
    """A request to record that an object is stored."""

    manifest: str


class Damage(Model):
    """An object that is missing or altered, and what cannot be restored because of it."""

    key: str = Field(description="The object's key in the object store.")
    problem: str
    sandboxes: list[str] = Field(description="The ids of the sandboxes whose last save needs it.")
    checkpoints: list[str] = Field(description="The ids of the checkpoints that need it.")
    steps: list[str] = Field([], description="The history steps that need it, as `SANDBOX/STEP`.")
    volumes: list[str] = Field(description="The volumes, as `organisation/project/name`.")
    templates: list[str] = Field(
        description="The templates, as `organisation/project/name`, or as `name` if shared."
    )


class StorageCheck(Model):
    """The result of checking some or all of the object store."""

    objects: int = Field(description="How many objects were checked.")
    bytes: int = Field(description="The total size of those objects.")
    damage: list[Damage]
    next: str | None = Field(description="The `after` for the next request. Null at the end.")
