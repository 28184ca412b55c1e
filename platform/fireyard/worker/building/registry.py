"""Reading what a registry says about an image: its manifests, and its errors."""

import base64
import re
from typing import Annotated

from pydantic import Field, ValidationError

from fireyard.model import limits
from fireyard.model.errors import Code, FireyardError, NotFoundError, RateLimitError
from fireyard.model.fields import Model
from fireyard.model.image_references import registry_of
from fireyard.model.images import PullImage
from fireyard.worker.building.workspace import unusable

_RATE_LIMIT = re.compile(r"toomanyrequests|too many requests|StatusCode: 429", re.IGNORECASE)
_MISSING = re.compile(r"manifest unknown|name unknown|not found|StatusCode: 404", re.IGNORECASE)
_DENIED = re.compile(r"unauthorized|denied|authentication required|invalid username", re.IGNORECASE)
_RATE_LIMIT_SECONDS = 60
_SHOWN_PLATFORMS = 8


class _Platform(Model):
    os: str = ""
    architecture: str = ""

    def __str__(self) -> str:
        return f"{self.os[:20]}/{self.architecture[:20]}"


class _Descriptor(Model):
    digest: Annotated[str, Field(pattern=r"^sha256:[0-9a-f]{64}$")]
    size: int = 0
    platform: _Platform | None = None


class Manifest(Model):
    """A manifest, which has layers, or an index, which has a manifest for each platform."""

    manifests: list[_Descriptor] = []
    layers: list[_Descriptor] = []

    @classmethod
    def parse(cls, raw: bytes) -> "Manifest":
        """Parse a manifest from a registry, which is untrusted."""
        try:
            return cls.model_validate_json(raw)
        except ValidationError as error:
            raise unusable("The image's manifest is unreadable.") from error

    def digest_for_amd64(self) -> str:
        """Return the digest of the manifest in this index that hosts can run."""
        for entry in self.manifests:
            if entry.platform is None or str(entry.platform) == "linux/amd64":
                return entry.digest
        platforms = sorted({str(entry.platform) for entry in self.manifests} - {"unknown/unknown"})
        raise wrong_platform(", ".join(platforms[:_SHOWN_PLATFORMS]))

    def checked_layers(self) -> list[str]:
        """Return the layers' digests. Raise if the image is past a limit."""
        if len(self.layers) > limits.IMAGE_LAYERS:
            count = len(self.layers)
            raise unusable(f"The image has {count} layers, and the limit is {limits.IMAGE_LAYERS}.")
        for layer in self.layers:
            if layer.size > limits.LAYER_BYTES:
                raise unusable(
                    f"The image's layer {layer.digest} has {layer.size // limits.MIB} MiB, and the "
                    f"limit is {limits.LAYER_BYTES // limits.MIB}. Keep large data in a volume."
                )
        return [layer.digest for layer in self.layers]


def wrong_platform(found: str) -> FireyardError:
    """Return the error for an image that hosts cannot run."""
    return unusable(
        f"The image is for {found}, not linux/amd64. Build it with `--platform linux/amd64`."
    )


def explain_failure(request: PullImage, error: FireyardError) -> FireyardError:
    """Turn skopeo's message into an error that names the cause, and has no password in it."""
    image, cause = str(request.image), error.detail
    registry = registry_of(image)
    if login := request.login:
        pair = base64.b64encode(f"{login.username}:{login.password}".encode()).decode()
        cause = cause.replace(pair, "[removed]").replace(login.password, "[removed]")
    said = cause.replace(image, "")  # The image's own name could match a pattern.
    log_in = f"fireyard credential create NAME --host {registry} --username USER"
    if _RATE_LIMIT.search(said):
        advice = "Use a mirror" if login else f"For a higher limit, run `{log_in}`"
        detail = f"Registry {registry} is limiting the rate of pulls. {advice}, or retry later."
        return RateLimitError(
            Code.REGISTRY_RATE_LIMITED, f"{detail}\n{cause}", "image", _RATE_LIMIT_SECONDS
        )
    if _DENIED.search(said):
        advice = "Check the name and the login" if login else f"If it is private, run `{log_in}`"
        detail = f"Registry {registry} denied access to {image}, or has no such image. {advice}."
    elif _MISSING.search(said):
        detail = f"Registry {registry} has no image {image}. Check the name and the tag."
    else:
        return unusable(cause)
    return NotFoundError(Code.IMAGE_NOT_FOUND, f"{detail}\n{cause}", "image")
