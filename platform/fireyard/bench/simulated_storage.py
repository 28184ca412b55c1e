"""A simulated worker's saves: one small file, through control's real storage protocol."""

import io
import random
from pathlib import Path

import aiohttp
from yarl import URL

from fireyard.model.errors import Code, UnavailableError
from fireyard.model.storage import STORAGE_PATH, Kind, Link, SavePlan, sha256_in
from fireyard.objects.folder import write_object
from fireyard.packs.changes import compare
from fireyard.packs.saving import ChangedFile, Save

_FILE_BYTES = 1024


async def store_sample(
    control: aiohttp.ClientSession, host: str, kind: Kind, object_id: str
) -> None:
    """Store bytes that depend only on the id. Control's object store must be a folder."""

    async def post(action: str, **fields: object) -> bytes:
        body = {"host": host, "kind": kind, "object_id": object_id, **fields}
        async with control.post(f"{STORAGE_PATH}/{action}", json=body) as response:
            if not response.ok:
                raise UnavailableError(Code.STORAGE_FAILED, await response.text())
            return await response.read()

    async def write(key: str, content: bytes) -> str:
        granted = await post("write", sha256=sha256_in(key), bytes=len(content))
        write_object(Path(URL(Link.model_validate_json(granted).url).path), io.BytesIO(content))
        return key

    def read(offset: int, length: int) -> bytes:
        return random.Random(object_id).randbytes(_FILE_BYTES)[offset : offset + length]

    if prefix := SavePlan.model_validate_json(await post("begin")).prefix:
        file = ChangedFile(_FILE_BYTES, read, compare(read, None, [(0, _FILE_BYTES)]))
        save = Save(object_id, {"file": file}, None, prefix=prefix, is_shared=False)
        await write(*save.build(save.new_packs[0]))
        await post("commit", manifest=await write(*save.finish()))
