"""From Pulumi's untyped settings to a `StackConfig`, or to every mistake in them at once."""

import difflib
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic.alias_generators import to_camel

from fireyard.control.settings import ControlTuning
from fireyard.gateway.settings import GatewayTuning
from fireyard.worker.settings import WorkerTuning
from infra.config.schema import AutoscalingConfig, Section, StackConfig

_NAMESPACE = "fireyard"
_OTHER_NAMESPACES = ("aws", "kubernetes", "pulumi")
_SECRETS = {"pageTo", "ticketTo", "otlpEndpoint", "password"}
# Linux starts no program with a variable of over 128 KiB.
_POOLS_BYTES = 120_000


class ConfigError(Exception):
    def __init__(self, mistakes: Iterable[str]) -> None:
        super().__init__("\n  ".join(["The stack's settings need mending:", *mistakes]))


def read_config(settings: Mapping[str, str]) -> StackConfig:
    ours, mistakes = {}, []
    for key, text in settings.items():
        namespace, _, name = key.partition(":")
        if namespace == _NAMESPACE:
            ours[name] = _parse(text)
        elif namespace not in _OTHER_NAMESPACES:
            mistakes.append(f"{key}: no such namespace. Did you mean {_NAMESPACE}:{name}?")
    try:
        config = StackConfig.model_validate(ours)
    except ValidationError as error:
        raise ConfigError(mistakes + [_explain(dict(found)) for found in error.errors()]) from None
    if mistakes := [*mistakes, *_check_tuning(config), *_check_together(config)]:
        raise ConfigError(mistakes)
    return config


def _parse(text: str) -> object:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _explain(finding: dict[str, Any]) -> str:
    path = [str(part) for part in finding["loc"] if part != "[key]"]
    if finding["type"] == "extra_forbidden":
        sections: list[type[BaseModel]] = list(Section.__subclasses__())
        names = {to_camel(name) for section in sections for name in section.model_fields}
        return _unknown(".".join(path), path[-1], names)
    message = finding["msg"].removeprefix("Value error, ")
    if finding["type"] == "string_type":
        message += "; put it in quotes"
    is_shown = not isinstance(finding["input"], dict) and not _SECRETS & set(path)
    return f"{_NAMESPACE}:{'.'.join(path)}: {message}" + is_shown * f" (it is {finding['input']!r})"


def _unknown(path: str, name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, sorted(set(known) - {name}), n=1)
    advice = (
        f"Did you mean {close[0]}?" if close else "docs/reference/stack-settings.md lists them all."
    )
    return f"{_NAMESPACE}:{path}: no such setting here. {advice}"


def _check_tuning(config: StackConfig) -> Iterator[str]:
    fields = {
        to_camel(name): field
        for program in (ControlTuning, WorkerTuning, GatewayTuning)
        for name, field in program.model_fields.items()
    }
    homes = {to_camel(name): "autoscaling." for name in AutoscalingConfig.model_fields}
    homes["memoryOvercommit"] = ""
    for name, value in config.tuning.items():
        if name in homes:
            yield f"{_NAMESPACE}:tuning.{name}: set {_NAMESPACE}:{homes[name]}{name} instead."
            continue
        if name not in fields:
            yield _unknown(f"tuning.{name}", name, fields)
            continue
        try:
            TypeAdapter(fields[name].rebuild_annotation()).validate_python(value)
        except ValidationError as error:
            yield f"{_NAMESPACE}:tuning.{name}: {error.errors()[0]['msg']} (it is {value})"


def _check_together(config: StackConfig) -> Iterator[str]:
    if not any(group.min_size for group in config.host_groups.values()):
        yield f"{_NAMESPACE}:hostGroups: give one group a minSize of 1 or more, to run sandboxes."
    if config.ports and f".{config.api.domain}".endswith(f".{config.ports.domain}"):
        yield (
            f"{_NAMESPACE}:ports.domain: every name under it is a sandbox's, and the API's own is "
            "one. Give ports a domain of their own."
        )
    if (size := len(config.pools_json or "")) > _POOLS_BYTES:
        yield (
            f"{_NAMESPACE}:pools: they take {size} bytes, and the limit is {_POOLS_BYTES}. "
            "Use fewer schedules, or make some pools with `fireyard pool`."
        )
    least = config.least_object_retention_seconds
    if config.tuning.get("objectRetentionSeconds", least) < least:
        yield (
            f"{_NAMESPACE}:tuning.objectRetentionSeconds: it must be at least {least}, or a backup "
            "of the database could refer to snapshots that are gone."
        )
    existing = config.network.existing
    if existing and config.api.is_public and len(existing.public_subnet_ids) < 2:
        yield (
            f"{_NAMESPACE}:network.existing.publicSubnetIds: a public API needs two. "
            "Add them, or set api.internal."
        )
