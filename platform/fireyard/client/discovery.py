"""Finds the platform that a client uses, with its API key and the CA to trust."""

import os

import httpx

from fireyard.model.connection import CONNECTION_FILE, Connection, default_data_dir, login_dir
from fireyard.model.errors import AuthenticationError, Code, InvalidRequestError


def find_connection(url: str | None, api_key: str | None) -> Connection:
    """Complete the arguments from the environment, the stored login and the local platform.

    A stored key or CA is used only with the URL that it was stored with.
    """
    url = (url or os.environ.get("FIREYARD_URL", "")).strip().rstrip("/")
    api_key = (api_key or os.environ.get("FIREYARD_API_KEY", "")).strip()
    stored = _find_stored(url, is_needed=not (url and api_key))
    if stored:
        url, api_key = stored.url, api_key or stored.api_key
    if not (url and api_key):
        raise AuthenticationError(
            Code.NOT_CONFIGURED,
            "Run `fireyard login URL`, or set FIREYARD_URL and FIREYARD_API_KEY. "
            "Only root can use a platform from `fireyard up` without a key.",
        )
    if not _is_http_url(url):
        detail = f"{url!r} is not a URL like https://fireyard.example.com."
        raise InvalidRequestError(Code.NOT_CONFIGURED, detail, "url")
    if not (api_key.isascii() and api_key.isprintable()):
        detail = "The API key contains characters that no key has. Copy it again."
        raise AuthenticationError(Code.NOT_CONFIGURED, detail, "api_key")
    ca_certificate = stored.ca_certificate if stored else None
    return Connection(url=url, api_key=api_key, ca_certificate=ca_certificate)


def _find_stored(url: str, is_needed: bool) -> Connection | None:
    """Return the first stored connection for `url`, or for any URL if `url` is empty."""
    login, local = login_dir(), default_data_dir()
    for folder in (local, login) if os.environ.get("FIREYARD_DATA_DIR") else (login, local):
        stored, file = Connection.read(folder), folder / CONNECTION_FILE
        if stored and url in ("", stored.url):
            return stored
        # Skipping a damaged login could send the user's requests to another platform.
        if is_needed and folder is login and not stored and os.path.exists(file):
            detail = f"Cannot read the login in {file}. Run `fireyard login URL` again."
            raise AuthenticationError(Code.NOT_CONFIGURED, detail)
    return None


def _is_http_url(url: str) -> bool:
    try:
        parsed = httpx.URL(url)
    except httpx.InvalidURL:
        return False
    return parsed.scheme in ("http", "https") and bool(parsed.host)
