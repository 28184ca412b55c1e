"""The file that gives a sandbox's variables to a server that was started with the template."""

import json

from fireyard.control.egress.credential_choice import placeholders
from fireyard.control.egress.enforcement import Egress
from fireyard.control.guest import files
from fireyard.control.guest.streams import Stream
from fireyard.guest.framing import UNBOUND
from fireyard.model.files import MoveFile


async def refresh_env_file(stream: Stream, egress: Egress) -> None:
    """Write the sandbox's variables to `FIREYARD_ENV_FILE`, if the template sets that path."""
    sandbox = stream.guest.sandbox
    if path := (sandbox.release.env or {}).get("FIREYARD_ENV_FILE"):
        variables = placeholders(await egress.credentials_of(sandbox)) | sandbox.env
        content = files.all_at_once(json.dumps(variables).encode())
        # An upload overwrites in place, and the server may be reading the file for another request.
        user, staged = UNBOUND + sandbox.release.user, f"{path}.{stream.id}"
        await files.upload(stream, staged, user, "600", None, content)
        move = MoveFile.model_construct(source=staged, destination=path, user=user)
        await files.move(stream.guest, move, None)
