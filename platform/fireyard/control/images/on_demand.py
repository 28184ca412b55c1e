"""The image of a create: resolve its tag, and convert it if the project has not yet done so."""

import asyncio

from cachetools import TTLCache

from fireyard.control.images.converter import ImageConverter
from fireyard.control.images.jobs import HostJobs
from fireyard.control.images.logins import RegistryLogins
from fireyard.control.runtime.background import Background
from fireyard.control.runtime.clock import Clock
from fireyard.model import limits
from fireyard.model.errors import Code, InvalidRequestError
from fireyard.model.image_references import digest_in, pinned
from fireyard.model.images import PullImage
from fireyard.model.templates import TemplateVersion
from fireyard.store.images.build_cache import Cached
from fireyard.store.tenancy.keys import Caller

_REMEMBERED_TAGS = 10_000


class OnDemandImages:
    """Gets images for creates. A burst of creates of one image asks the registry once."""

    def __init__(
        self,
        converter: ImageConverter,
        jobs: HostJobs,
        logins: RegistryLogins,
        background: Background,
        clock: Clock,
    ) -> None:
        self._converter = converter
        self._jobs = jobs
        self._logins = logins
        self._background = background
        self._digests: TTLCache[tuple[str, str], str] = TTLCache(
            _REMEMBERED_TAGS, limits.TAG_SECONDS, clock.monotonic
        )

    async def get(self, caller: Caller, image: str) -> tuple[str, TemplateVersion]:
        """Return the reference with its digest, and the converted image.

        A conversion goes on if the caller leaves, so that a retry does not begin again.
        """
        key = (caller.project_id, image)
        digest = digest_in(image) or self._digests.get(key)
        if not (digest and (converted := await self._converter.find(caller, digest))):
            getting = self._background.start_once(("image", key), self._fetch(caller, image))
            digest, converted = await asyncio.shield(getting)
        return f"{image.partition('@')[0]}@{digest}", converted.release

    async def _fetch(self, caller: Caller, image: str) -> tuple[str, Cached]:
        try:
            async with asyncio.timeout(limits.CONVERSION_SECONDS):
                pull = PullImage(image=image, login=await self._logins.find(caller, image))
                found = await self._jobs.resolve_image(caller, pull)
                self._digests[caller.project_id, image] = found.digest
                pull = pull.model_copy(update={"image": pinned(image, found.digest)})
                converted = await self._converter.convert(caller, found.digest, pull, found.layers)
        except TimeoutError:
            detail = (
                f"image: {image} was not pulled within {limits.CONVERSION_SECONDS} seconds. Use "
                "`fireyard template build --image`, which takes a `--timeout`."
            )
            raise InvalidRequestError(Code.IMAGE_UNUSABLE, detail, "image") from None
        return found.digest, converted
