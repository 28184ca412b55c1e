"""The command behind scripts/images."""

import os
import re
import shutil
from pathlib import Path
from typing import Annotated

import typer
from pydantic import ValidationError

from fireyard.images.cache import BuildCache, default_cache_dir
from fireyard.images.firecracker import firecracker_release
from fireyard.images.pins import pins
from fireyard.system.programs import HostError
from infra.config.builds import BakeConfig
from infra.images import buildah


def publish(
    registry: Annotated[str, typer.Argument(help="Such as registry.example.com/team.")],
    trial: Annotated[
        bool, typer.Option(help="Also build the trial's PostgreSQL and MinIO.")
    ] = True,
    plain_http: Annotated[bool, typer.Option("--plain-http", help="Push without TLS.")] = False,
    proxy: Annotated[str | None, typer.Option(help="An HTTP proxy for the builds.")] = None,
    parent_image: Annotated[str | None, typer.Option(help="A Debian 12 image to build on.")] = None,
    debian_source: Annotated[
        list[str] | None, typer.Option(help="A sources.list line for a mirror. Repeatable.")
    ] = None,
) -> None:
    """Build the images of a Kubernetes stack, push them, and print the stack's settings."""
    registry = registry.rstrip("/")
    if not re.fullmatch(r"[A-Za-z0-9.-]{1,200}(:\d+)?(/[a-z0-9._-]{1,60}){0,4}", registry):
        raise typer.BadParameter("write it like registry.example.com/team, with no https://")
    if not shutil.which("buildah"):
        raise SystemExit("buildah is not installed. Run `apt-get install buildah`.")
    try:
        config = BakeConfig(
            proxy=proxy, parent_image=parent_image, debian_sources=debian_source or []
        )
    except ValidationError as error:
        found = error.errors()[0]
        raise typer.BadParameter(f"{found['loc'][0]}: {found['msg']}") from None
    options = ["--tls-verify=false"] if plain_http else []
    try:
        firecracker = _firecracker_releases()
        platform = buildah.build_platform_image(config)
        images = {"image": ("fireyard", buildah.build_node_image(config, platform, firecracker))}
        if trial:
            images["trial.image"] = "fireyard-trial", buildah.build_trial_image(config, platform)
        for key, (name, image) in images.items():
            pushed = buildah.push(image, f"{registry}/{name}", options)
            print(f"pulumi config set --path {key} {pushed}")
    except (HostError, OSError) as error:
        raise SystemExit(str(error)) from None


def _firecracker_releases() -> dict[str, Path]:
    cache, given = BuildCache(default_cache_dir()), os.environ.get("FIREYARD_FIRECRACKER_DIR")
    current = Path(given) if given else firecracker_release(cache, pins().firecracker)
    # Stored snapshots may still need earlier releases.
    earlier = pins().earlier_firecrackers
    return {".": current} | {
        f"earlier/{it.version}": firecracker_release(cache, it) for it in earlier
    }


if __name__ == "__main__":
    typer.run(publish)
