"""The MCP tools for a sandbox's files. The agent reads these docstrings and descriptions."""

import asyncio
import base64
from typing import Annotated, Literal

from mcp.server.mcpserver import Image
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import Field

from fireyard.cli.mcp.excerpts import READ_BYTES, whole_characters
from fireyard.cli.mcp.folders import AllowedFolders
from fireyard.cli.mcp.ownership import Agent, SandboxId
from fireyard.cli.mcp.replies import CopiedFiles, EditedFile, FilePiece, WrittenFile
from fireyard.client.files import AsyncFiles
from fireyard.model.errors import RangeError
from fireyard.model.limits import MIB

_LONGEST_CHARACTER_BYTES = 4
_EDITED_BYTES = 8 * MIB
_IMAGE_BYTES = 3 * MIB  # Models accept about 5 MB of base64.
_IMAGE_FORMATS = {b"\x89PNG": "png", b"\xff\xd8\xff": "jpeg", b"GIF8": "gif", b"RIFF": "webp"}

FilePath = Annotated[
    str,
    Field(description="A path in the sandbox. A relative path starts at the working directory."),
]
LocalPath = Annotated[
    str, Field(description="A path on the user's machine, inside one of the allowed folders.")
]
Exclude = Annotated[
    list[str] | None,
    Field(description="Names to leave out, like `.git` or `*.pyc`, or paths like `docs/build`."),
]
Encoding = Annotated[
    Literal["utf-8", "base64"],
    Field(description="How `content` is encoded. Use `base64` for binary files."),
]


class FileTools:
    """The tools that read, write and copy files."""

    def __init__(self, agent: Agent, folders: AllowedFolders) -> None:
        self.folders = folders
        self._agent = agent
        # A download can create links, so none may run between a path's check and its copy.
        self._copying = asyncio.Lock()

    async def read_file(
        self,
        sandbox_id: SandboxId,
        path: FilePath,
        offset: Annotated[int, Field(ge=0, description="The byte offset to start reading at.")] = 0,
        max_bytes: Annotated[
            int,
            Field(
                ge=_LONGEST_CHARACTER_BYTES, le=READ_BYTES, description="The most bytes to return."
            ),
        ] = READ_BYTES,
        encoding: Encoding = "utf-8",
    ) -> FilePiece:
        """Read part of a file. If `next_offset` is not null, pass it as `offset` to read more."""
        files = (await self._agent.connect(sandbox_id)).files
        entry = await files.stat(path)
        # One byte more shows whether the file goes on, even if it is growing.
        data = await _read(files, path, offset, max_bytes + 1)
        data, is_end = data[:max_bytes], len(data) <= max_bytes
        if encoding == "base64":
            content, length = base64.b64encode(data).decode(), len(data)
        elif piece := whole_characters(data, offset == 0, is_end):
            skipped, content = piece
            offset, length = offset + skipped, len(content.encode())
        else:
            raise ToolError(f"{entry.path} is not UTF-8 text. Read it with encoding `base64`.")
        return FilePiece(
            content=content,
            offset=offset,
            next_offset=None if is_end else offset + length,
            size=entry.size if entry.type == "file" else None,
        )

    async def write_file(
        self, sandbox_id: SandboxId, path: FilePath, content: str, encoding: Encoding = "utf-8"
    ) -> WrittenFile:
        """Create or overwrite a file, and create any missing parent directories."""
        try:
            is_text = encoding == "utf-8"
            data = content.encode() if is_text else _from_base64(content)
        except ValueError as error:
            raise ToolError(f"The content is not {encoding}: {error}.") from error
        entry = await (await self._agent.connect(sandbox_id)).files.write(path, data)
        return WrittenFile(path=entry.path, size=entry.size)

    async def edit_file(
        self,
        sandbox_id: SandboxId,
        path: FilePath,
        old_text: Annotated[str, Field(min_length=1, description="The exact text to replace.")],
        new_text: str,
        replace_all: Annotated[
            bool, Field(description="Replace every occurrence. Otherwise there must be only one.")
        ] = False,
    ) -> EditedFile:
        """Replace a piece of text in a file, and leave the rest of the file as it is."""
        content = await self._read_whole(sandbox_id, path, _EDITED_BYTES)
        old, new = old_text.encode(), new_text.encode()
        if b"\r\n" in content and content.count(b"\r\n") == content.count(b"\n"):
            old, new = (text.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n") for text in (old, new))
        if not (count := content.count(old)):
            raise ToolError(f"{path} does not contain old_text. Read the file, and try again.")
        if count > 1 and not replace_all:
            raise ToolError(
                f"{path} contains old_text {count} times. Add nearby lines, or set replace_all."
            )
        files = (await self._agent.connect(sandbox_id)).files
        entry = await files.write(path, content.replace(old, new))
        return EditedFile(path=entry.path, size=entry.size, replacements=count)

    async def view_image(self, sandbox_id: SandboxId, path: FilePath) -> Image:
        """Look at a PNG, JPEG, GIF or WebP file, such as a plot or a screenshot."""
        content = await self._read_whole(sandbox_id, path, _IMAGE_BYTES)
        for signature, name in _IMAGE_FORMATS.items():
            if content.startswith(signature) and (name != "webp" or content[8:12] == b"WEBP"):
                return Image(data=content, format=name)
        raise ToolError(f"{path} is not a PNG, JPEG, GIF or WebP image. Convert it first.")

    async def upload_files(
        self, sandbox_id: SandboxId, local_path: LocalPath, path: FilePath, exclude: Exclude = None
    ) -> CopiedFiles:
        """Copy a file or a directory from the user's machine, so that it is at `path`.

        If `path` is an existing directory, its files are overwritten and its other files are kept.
        """
        async with self._copying:
            local = self.folders.resolve(local_path, is_written=False)
            files = (await self._agent.connect(sandbox_id)).files
            source = f"{local}/." if local.is_dir() else local
            return CopiedFiles(**vars(await files.upload(source, path, exclude=exclude or ())))

    async def download_files(
        self, sandbox_id: SandboxId, path: FilePath, local_path: LocalPath, exclude: Exclude = None
    ) -> CopiedFiles:
        """Copy a file or a directory to the user's machine, so that it is at `local_path`.

        If `local_path` is an existing directory, its files are overwritten and its other files are
        kept.
        """
        async with self._copying:
            local = self.folders.resolve(local_path, is_written=True)
            files = (await self._agent.connect(sandbox_id)).files
            source = f"{path}/." if (await files.stat(path)).type == "directory" else path
            return CopiedFiles(**vars(await files.download(source, local, exclude=exclude or ())))

    async def _read_whole(self, sandbox_id: str, path: str, max_bytes: int) -> bytes:
        files = (await self._agent.connect(sandbox_id)).files
        content = await _read(files, path, 0, max_bytes + 1)
        if len(content) > max_bytes:
            raise ToolError(f"{path} is larger than {max_bytes} bytes, the limit for this tool.")
        return content


async def _read(files: AsyncFiles, path: str, offset: int, length: int) -> bytes:
    try:
        return await files.read(path, start=offset, end=offset + length)
    except RangeError:
        return b""


def _from_base64(text: str) -> bytes:
    return base64.b64decode("".join(text.split()), validate=True)
