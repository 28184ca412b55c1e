"""Validation of Pulumi's untyped settings, which reports all the problems at once."""

import difflib
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, get_args

import pulumi
from pydantic import TypeAdapter, ValidationError
from pydantic.alias_generators import to_camel

from fireyard.control.settings import ControlTuning
from fireyard.gateway.settings import GatewayTuning
from fireyard.worker.settings import WorkerTuning
from infra.config.aws import AutoscalingConfig, AwsConfig
from infra.config.examples import find_example
from infra.config.kubernetes import KubernetesConfig
from infra.config.section import Section

StackConfig = AwsConfig | KubernetesConfig

_NAMESPACE = "fireyard"
_OTHER_NAMESPACES = ("aws", "kubernetes", "pulumi")
_TARGETS: dict[str, type[StackConfig]] = {"aws": AwsConfig, "kubernetes": KubernetesConfig}
_MANUALS = {"aws": "stack-settings.md", "kubernetes": "kubernetes.md"}
# No error shows a value whose key, or an ancestor's key, is one of these.
_SECRETS = {
    *("pageTo", "ticketTo", "otlpEndpoint", "password", "masterKey", "proxy", "endpoint"),
    *("accessKeyId", "secretAccessKey", "caCertificates"),
}
_MAY_HOLD_SECRETS = {"database", "objectStore", "registryLogin"}


class ConfigError(pulumi.RunError):
    """The settings, the AWS account or the cluster have problems that stop a deployment."""

    def __init__(self, problems: Iterable[str]) -> None:
        heading = "The stack cannot be deployed. Fix these problems, then run the command again:"
        super().__init__("\n  ".join([heading, *problems]))


def read_config(settings: Mapping[str, str]) -> StackConfig:
    """Return the validated settings, or raise ConfigError with every problem found."""
    values, problems = {}, []
    for key, text in settings.items():
        namespace, _, name = key.partition(":")
        if namespace == _NAMESPACE:
            values[name] = _parse(name, text)
        elif namespace not in _OTHER_NAMESPACES:
            problems.append(f"{key}: no such namespace. Did you mean {_NAMESPACE}:{name}?")
    target = str(values.get("target", "aws"))
    if target not in _TARGETS:
        raise ConfigError([_describe("kubernetes", "target", "give aws or kubernetes.")])
    try:
        config = _TARGETS[target].model_validate(values, by_name=False)
    except ValidationError as error:
        problems += [_explain(target, dict(found)) for found in error.errors()]
        raise ConfigError(problems) from None
    if problems := [*problems, *find_problems(config)]:
        raise ConfigError(problems)
    return config


def find_problems(config: StackConfig) -> list[str]:
    """Return the problems of settings whose values are each valid."""
    conflicts = [_describe(config.target, *found) for found in config.find_conflicts()]
    return [*_check_tuning(config), *conflicts]


def _parse(name: str, text: str) -> object:
    try:
        # A key or a namespace can consist of digits alone.
        return text if name in ("masterKey", "namespace") else json.loads(text)
    except ValueError:
        return text


def _describe(target: str, key: str, message: str) -> str:
    path = key.split(".")
    while not (example := find_example(target, path)):
        path.pop()
    return f"{_NAMESPACE}:{key}: {message}\n    For example, {example}"


def _explain(target: str, finding: dict[str, Any]) -> str:
    path = [str(part) for part in finding["loc"] if part != "[key]"]
    if finding["type"] == "extra_forbidden":
        return _describe_unknown(target, ".".join(path), set(_keys_in(_TARGETS[target])))
    message = finding["msg"].removeprefix("Value error, ")
    if finding["type"] == "string_type":
        message += "; put it in quotes"
    is_secret = _SECRETS & set(path) or path[-1] in _MAY_HOLD_SECRETS
    if not (is_secret or isinstance(finding["input"], dict)):
        message += f" (it is {finding['input']!r:.200})"
    return _describe(target, ".".join(path), message)


def _keys_in(annotation: Any) -> Iterator[str]:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        for name, field in annotation.model_fields.items():
            yield to_camel(name)
            yield from _keys_in(field.annotation)
    for argument in get_args(annotation):
        yield from _keys_in(argument)


def _describe_unknown(target: str, key: str, known: Iterable[str]) -> str:
    name = key.rpartition(".")[2]
    close = difflib.get_close_matches(name, sorted(set(known) - {name}), n=1)
    advice = f"Did you mean {close[0]}?" if close else f"See docs/reference/{_MANUALS[target]}."
    return f"{_NAMESPACE}:{key}: no such setting here. {advice}"


def _check_tuning(config: StackConfig) -> Iterator[str]:
    fields = {
        to_camel(name): field
        for component in (ControlTuning, WorkerTuning, GatewayTuning)
        for name, field in component.model_fields.items()
    }
    moved = {
        to_camel(name): f"autoscaling.{to_camel(name)}" for name in AutoscalingConfig.model_fields
    }
    moved = (moved if config.target == "aws" else {}) | {"memoryOvercommit": "memoryOvercommit"}
    for name, value in config.tuning.items():
        key = f"tuning.{name}"
        if name in moved:
            yield f"{_NAMESPACE}:{key}: set {_NAMESPACE}:{moved[name]} instead."
        elif name not in fields:
            yield _describe_unknown(config.target, key, fields)
        else:
            try:
                TypeAdapter(fields[name].rebuild_annotation()).validate_python(value)
            except ValidationError as error:
                yield (
                    f"{_NAMESPACE}:{key}: {error.errors()[0]['msg']} (it is {value})\n"
                    f"    For example, {key}: {fields[name].default or 4096}"
                )
