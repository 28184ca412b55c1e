"""Validation of Pulumi's untyped settings, which reports all the problems at once."""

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
# Linux cannot start a process that has an environment variable of over 128 KiB.
_MAX_POOLS_BYTES = 120_000


class ConfigError(Exception):
    """The settings or the AWS account have problems that stop a deployment."""

    def __init__(self, problems: Iterable[str]) -> None:
        heading = "The stack cannot be deployed. Fix these problems, then run `pulumi up` again:"
        super().__init__("\n  ".join([heading, *problems]))


def read_config(settings: Mapping[str, str]) -> StackConfig:
    """Return the validated settings, or raise ConfigError with every problem found."""
    values, problems = {}, []
    for key, text in settings.items():
        namespace, _, name = key.partition(":")
        if namespace == _NAMESPACE:
            values[name] = _parse(text)
        elif namespace not in _OTHER_NAMESPACES:
            problems.append(f"{key}: no such namespace. Did you mean {_NAMESPACE}:{name}?")
    try:
        config = StackConfig.model_validate(values)
    except ValidationError as error:
        raise ConfigError(problems + [_explain(dict(found)) for found in error.errors()]) from None
    if problems := [*problems, *_check_tuning(config), *_check_combinations(config)]:
        raise ConfigError(problems)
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
        return _describe_unknown(".".join(path), path[-1], names)
    message = finding["msg"].removeprefix("Value error, ")
    if finding["type"] == "string_type":
        message += "; put it in quotes"
    is_shown = not isinstance(finding["input"], dict) and not _SECRETS & set(path)
    return f"{_NAMESPACE}:{'.'.join(path)}: {message}" + is_shown * f" (it is {finding['input']!r})"


def _describe_unknown(path: str, name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, sorted(set(known) - {name}), n=1)
    advice = f"Did you mean {close[0]}?" if close else "See docs/reference/stack-settings.md."
    return f"{_NAMESPACE}:{path}: no such setting here. {advice}"


def _check_tuning(config: StackConfig) -> Iterator[str]:
    fields = {
        to_camel(name): field
        for component in (ControlTuning, WorkerTuning, GatewayTuning)
        for name, field in component.model_fields.items()
    }
    section_of = {to_camel(name): "autoscaling." for name in AutoscalingConfig.model_fields}
    section_of["memoryOvercommit"] = ""
    for name, value in config.tuning.items():
        if name in section_of:
            yield f"{_NAMESPACE}:tuning.{name}: set {_NAMESPACE}:{section_of[name]}{name} instead."
            continue
        if name not in fields:
            yield _describe_unknown(f"tuning.{name}", name, fields)
            continue
        try:
            TypeAdapter(fields[name].rebuild_annotation()).validate_python(value)
        except ValidationError as error:
            yield f"{_NAMESPACE}:tuning.{name}: {error.errors()[0]['msg']} (it is {value})"


def _check_combinations(config: StackConfig) -> Iterator[str]:
    if not any(group.min_size for group in config.host_groups.values()):
        yield f"{_NAMESPACE}:hostGroups: give one group a minSize of 1 or more, to run sandboxes."
    if config.ports and f".{config.api.domain}".endswith(f".{config.ports.domain}"):
        yield (
            f"{_NAMESPACE}:ports.domain: every name under this domain is routed to sandboxes, "
            "including api.domain. Give ports a domain of their own."
        )
    if (size := len(config.pools_json or "")) > _MAX_POOLS_BYTES:
        yield (
            f"{_NAMESPACE}:pools: the pools take {size} bytes, and the limit is "
            f"{_MAX_POOLS_BYTES}. Use fewer schedules, or create some pools with `fireyard pool`."
        )
    minimum = config.min_object_retention_seconds
    if config.tuning.get("objectRetentionSeconds", minimum) < minimum:
        yield (
            f"{_NAMESPACE}:tuning.objectRetentionSeconds: it must be at least {minimum}, or a "
            "database backup could refer to snapshots that have been deleted."
        )
    existing = config.network.existing
    if existing and config.api.is_public and len(existing.public_subnet_ids) < 2:
        yield (
            f"{_NAMESPACE}:network.existing.publicSubnetIds: a public API needs two subnets. "
            "Add them, or set api.internal."
        )
