"""`fireyard login` and `logout`: a user's stored URL and API key."""

import os
import re
import sys
from getpass import getpass
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

import typer

import fireyard
from fireyard.cli.display import tell
from fireyard.system.programs import HostError

_MAX_KEY_BYTES = 1024


def login(
    url: Annotated[
        str, typer.Argument(help="The platform's URL, such as https://fireyard.example.com.")
    ],
    ca_file: Annotated[
        Path | None,
        typer.Option(help="The certificate of the platform's own CA, to trust for this URL only."),
    ] = None,
) -> None:
    """Store a URL and an API key for this user's CLI and SDK.

    The key is read from a prompt or stdin, or else from FIREYARD_API_KEY. The login is stored in
    ~/.config/fireyard, and replaces any earlier login.
    """
    import asyncio

    from fireyard.client.discovery import find_connection
    from fireyard.model.connection import CONNECTION_FILE, is_loopback, login_dir
    from fireyard.system.files import write_atomically

    if not url.strip():
        raise typer.BadParameter("the URL is empty")
    ca_certificate = _read_ca(ca_file) if ca_file else None
    connection = find_connection(url, _read_key())
    parts = urlsplit(connection.url)
    if parts.scheme != "https" and not is_loopback(parts.hostname or ""):
        raise HostError(
            f"{connection.url} would send the API key unencrypted. Use an https:// URL."
        )
    # The CA of an earlier login is dropped, because the platform may have changed its certificate.
    connection = connection.model_copy(update={"ca_certificate": ca_certificate})
    client = fireyard.AsyncClient(connection.url, connection.api_key, retry_seconds=0)
    client.transport.connection = connection
    key = asyncio.run(client.identity())
    file = login_dir() / CONNECTION_FILE
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_atomically(file, connection.model_dump_json(indent=2, exclude_none=True) + "\n")
    print(f"Logged in to {connection.url} with the {key.role} key {key.id}.")
    tell(f"The login is stored in {file}.")
    for name in ("FIREYARD_URL", "FIREYARD_API_KEY", "FIREYARD_DATA_DIR"):
        if os.environ.get(name, "").strip() not in ("", connection.url, connection.api_key):
            tell(f"Warning: {name} is set, and takes priority over the login. Run `unset {name}`.")


def logout() -> None:
    """Delete the stored login. The API key stays valid until it is revoked."""
    from fireyard.model.connection import CONNECTION_FILE, login_dir

    file = login_dir() / CONNECTION_FILE
    try:
        file.unlink()
    except FileNotFoundError:
        tell("No login is stored.")
    else:
        tell(f"Deleted {file}.")


def _read_key() -> str:
    if sys.stdin.isatty():
        key = getpass("API key: ")
    else:
        piped = sys.stdin.buffer.read(_MAX_KEY_BYTES + 1)
        if len(piped) > _MAX_KEY_BYTES:
            raise HostError(f"Stdin has over {_MAX_KEY_BYTES} bytes. Send only the API key.")
        key = piped.decode("utf-8-sig", errors="replace")
    if key := key.strip() or os.environ.get("FIREYARD_API_KEY", "").strip():
        return key
    raise HostError("No API key was given. An admin creates a key with `fireyard key create NAME`.")


def _read_ca(file: Path) -> str:
    """Return the file's CA certificates in PEM, without anything else that the file holds."""
    import ssl

    from fireyard.local.small_files import read_small_file

    text = "\n".join(read_small_file(file).decode("ascii", errors="ignore").splitlines())
    blocks = re.findall(r"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----", text)
    certificates = "".join(f"{block}\n" for block in blocks)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=certificates)
    except (ssl.SSLError, ValueError):
        raise HostError(f"{file} holds no valid certificate in PEM format.") from None
    return certificates
