"""Reading the options of RUN --mount."""

import csv
import re
from dataclasses import dataclass

from fireyard.control.builds.words import WordError

_OPTIONS = {
    "bind": {"target", "source", "from", "readonly", "readwrite"},
    "cache": {"target", "source", "from", "readonly", "readwrite", "id", "sharing"}
    | {"mode", "uid", "gid"},
    "tmpfs": {"target", "size"},
    "secret": {"target", "id", "env", "required", "mode", "uid", "gid"},
    "ssh": {"target", "id", "required", "mode", "uid", "gid"},
}
_ALIASES = {
    "dst": "target",
    "destination": "target",
    "src": "source",
    "ro": "readonly",
    "rw": "readwrite",
}
_FLAG = "(?i:|true|false|1|0)"
_FORMATS = {
    **dict.fromkeys(("readonly", "readwrite", "required"), _FLAG),
    **dict.fromkeys(("uid", "gid"), "[0-9]{1,9}"),
    "mode": "0?[0-7]{1,4}",
    "size": "(?i:[0-9]{1,12}([kmg]i?)?b?)",
    "sharing": "shared|private|locked",
}


@dataclass(frozen=True)
class MountOptions:
    """The options of one --mount, under their full names."""

    kind: str
    values: dict[str, str]

    def is_set(self, name: str, default: bool = False) -> bool:
        """Return a true-or-false option. An option with no value is true."""
        return self.values[name].lower() in ("", "true", "1") if name in self.values else default

    @property
    def is_read_only(self) -> bool:
        """Whether the step may not write to the mount."""
        is_writable = self.is_set("readwrite", default=self.kind in ("cache", "tmpfs"))
        return self.is_set("readonly", default=not is_writable)

    @property
    def size_bytes(self) -> int | None:
        """The size of a tmpfs, if one is given."""
        if not (size := re.match(r"(\d+)([kmg]?)", self.values.get("size", "").lower())):
            return None
        return int(size[1]) << 10 * ["", "k", "m", "g"].index(size[2])


def read_mount(text: str, is_expanded: bool) -> MountOptions:
    """Parse the value of --mount. Until `is_expanded`, a value with a variable is not checked."""
    pairs = (field.partition("=") for field in next(csv.reader([text]), []))
    values = {_ALIASES.get(name.lower(), name.lower()): value for name, _, value in pairs}
    kind = values.pop("type", "bind").lower()
    if kind == "secret" and "source" in values:
        values["id"] = values.pop("source")
    if kind not in _OPTIONS:
        raise WordError(f"--mount has no type {kind[:50]!r}. Use bind, cache, tmpfs or secret.")
    for name, value in values.items():
        if name not in _OPTIONS[kind]:
            raise WordError(f"A {kind} mount has no option {name[:50]!r}.")
        is_checked = name in _FORMATS and (is_expanded or "$" not in value)
        if is_checked and not re.fullmatch(_FORMATS[name], value):
            raise WordError(f"{value[:50]!r} is not a valid {name} for a mount.")
    options = MountOptions(kind, values)
    if kind == "ssh" and options.is_set("required"):
        raise WordError("A build has no SSH agent. Use HTTPS, with a credential.")
    if kind != "ssh" and not (values.get("target") or (kind == "secret" and values.get("id"))):
        raise WordError(f"A {kind} mount needs {'an id' if kind == 'secret' else 'a target'}.")
    return options
