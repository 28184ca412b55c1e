"""The command behind scripts/render: the platform's Kubernetes objects, with no Pulumi engine."""

import asyncio
import hashlib
import json
import sys
from pathlib import Path
from typing import Annotated, Any

import pulumi
import typer
import yaml
from pulumi.runtime import rpc
from pulumi.runtime.stack import wait_for_rpcs

from infra.component import Scope
from infra.config.kubernetes import KubernetesConfig
from infra.config.reader import ConfigError, read_config
from infra.k8s.platform import Platform
from infra.k8s.preflight import ClusterFacts
from infra.k8s.secrets import encode
from infra.paths import ROOT

Manifest = dict[str, Any]

_FILE = "fireyard.yaml"
_HEADER = "# Written by scripts/render. Change the stack's settings, and render again.\n"
_UNKNOWN_SECRET = "REPLACE_ME"
_UNKNOWN_MASTER_KEY = "0" * 64
_PLACEHOLDER_IMAGE = f"registry.invalid/fireyard@sha256:{'0' * 64}"
_WORKLOADS = ("StatefulSet", "DaemonSet", "Job", "Deployment")


class _Recorder(pulumi.runtime.Mocks):
    """Takes the engine's place, and keeps each object that the program declares."""

    def __init__(self) -> None:
        self.manifests: list[Manifest] = []

    def new_resource(self, args: pulumi.runtime.MockResourceArgs) -> tuple[str, Manifest]:
        if not args.custom:
            return args.name, {}
        manifest = _plain(args.inputs)
        metadata = manifest["metadata"]
        annotations = metadata.pop("annotations", {})
        if kept := {k: v for k, v in annotations.items() if not k.startswith("pulumi.com/")}:
            metadata["annotations"] = kept
        # An object that cannot be changed gets a new name whenever its content changes.
        is_immutable = manifest["kind"] == "Job" or manifest.get("immutable")
        digest = hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()[:8]
        metadata.setdefault("name", f"{args.name}-{digest}" if is_immutable else args.name)
        self.manifests.append(manifest)
        return metadata["name"], manifest

    def call(self, args: pulumi.runtime.MockCallArgs) -> tuple[Manifest, None]:
        raise NotImplementedError(f"A rendered stack cannot look up {args.token}.")


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        if rpc.is_rpc_secret(value):
            return _plain(value["value"])
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def render(config: KubernetesConfig) -> list[Manifest]:
    """Return every object of the platform, in an order in which they can be applied."""
    recorder = _Recorder()

    async def declare() -> None:
        pulumi.runtime.set_mocks(recorder, "fireyard", "render")
        Platform(Scope(), config, ClusterFacts())
        await wait_for_rpcs()

    def order(manifest: Manifest) -> tuple[object, ...]:
        kind, metadata = manifest["kind"], manifest["metadata"]
        return (
            kind != "Namespace",
            kind in _WORKLOADS,
            kind,
            metadata.get("namespace", ""),
            metadata["name"],
        )

    asyncio.run(declare())
    return sorted(recorder.manifests, key=order)


def _read_stack(stack: str) -> KubernetesConfig:
    file = ROOT / f"stacks/Pulumi.{stack}.yaml"
    try:
        document = yaml.safe_load(file.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise SystemExit(f"Cannot read {file}: {error}") from None
    if not (isinstance(document, dict) and isinstance(document.get("config"), dict)):
        raise SystemExit(f"{file} has no `config` section. See stacks/Pulumi.kubernetes.yaml.")
    settings = _without_ciphertext(document["config"])
    if settings.get("fireyard:target") != "kubernetes":
        raise SystemExit(
            f"Stack {stack} is for AWS, and its manifests depend on resources that only "
            "`pulumi up` creates. Render a stack with `fireyard:target: kubernetes`."
        )
    if "fireyard:image" not in settings:
        _tell("The stack has no `image`, so the manifests name a placeholder. Run scripts/images.")
        settings["fireyard:image"] = _PLACEHOLDER_IMAGE
        settings["fireyard:trial"] = {
            "image": _PLACEHOLDER_IMAGE,
            **settings.get("fireyard:trial", {}),
        }
    config = read_config(
        {k: v if isinstance(v, str) else json.dumps(v) for k, v in settings.items()}
    )
    assert isinstance(config, KubernetesConfig)
    return config


def _without_ciphertext(value: Any, key: str = "") -> Any:
    """Replace each value that Pulumi has encrypted, because only Pulumi can decrypt it."""
    if not isinstance(value, dict):
        return value
    if value.keys() == {"secure"}:
        return _UNKNOWN_MASTER_KEY if key == "fireyard:masterKey" else _UNKNOWN_SECRET
    return {name: _without_ciphertext(item, name) for name, item in value.items()}


def _tell(text: str) -> None:
    print(text, file=sys.stderr)


def main(
    stack: Annotated[str, typer.Argument(help="The STACK of stacks/Pulumi.STACK.yaml.")],
    folder: Annotated[Path | None, typer.Argument(help=f"Where to write {_FILE}.")] = None,
    secrets: Annotated[bool, typer.Option("--secrets", help="Print the Secrets instead.")] = False,
) -> None:
    """Write a Kubernetes stack as plain manifests, which refer to Secrets but contain none."""
    if secrets == bool(folder):
        raise typer.BadParameter("give either a folder or --secrets")
    try:
        manifests = render(_read_stack(stack))
    except ConfigError as error:
        raise SystemExit(str(error)) from None
    hidden = [it for it in manifests if it["kind"] == "Secret"]
    if folder is None:
        # The stand-in for an encrypted master key is a valid key, so it must not be printed.
        unknown = {encode(_UNKNOWN_MASTER_KEY): encode(_UNKNOWN_SECRET)}
        for secret in hidden:
            secret["data"] = {key: unknown.get(it, it) for key, it in secret["data"].items()}
        yaml.safe_dump_all(hidden, sys.stdout)
        return
    try:
        folder.mkdir(parents=True, exist_ok=True)
        public = [it for it in manifests if it["kind"] != "Secret"]
        (folder / _FILE).write_text(_HEADER + yaml.safe_dump_all(public))
    except OSError as error:
        raise SystemExit(f"Cannot write {folder / _FILE}: {error.strerror}.") from None
    _tell(f"Wrote {len(public)} objects to {folder / _FILE}. They need these Secrets:")
    for secret in hidden:
        _tell("  {namespace}/{name}: ".format(**secret["metadata"]) + ", ".join(secret["data"]))
    _tell(f"To create them, run: scripts/render {stack} --secrets | kubectl create -f -")


if __name__ == "__main__":
    typer.run(main)
