"""The console's static files. They hold no data, so they need no API key."""

from functools import cache
from pathlib import Path

from fastapi import APIRouter, Request, Response

from fireyard.model.errors import Code, NotFoundError

router = APIRouter(prefix="/console", include_in_schema=False)

_FOLDER = Path(__file__).with_name("static")
_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".mjs": "text/javascript",
    ".md": "text/plain",
    ".svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "img", "connect")),
    "style-src 'self' 'unsafe-inline'",  # xterm.js writes its own style sheets.
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With these the browser refuses to turn any string into markup or code.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    # Never a 304: a port reached by header answers under these same URLs, and could have left a
    # script of its own in the browser's cache with our ETag.
    "Cache-Control": "no-store",
}


@router.get("")
@router.get("/{name:path}")
async def serve_console(http: Request) -> Response:
    """Serve one of the console's files, or `index.html` by default."""
    if (found := _files().get(http.path_params.get("name") or "index.html")) is None:
        raise NotFoundError(Code.NOT_FOUND, "The console has no such file. Open /console.")
    content, media_type = found
    return Response(content, headers=_HEADERS, media_type=media_type)


@cache
def _files() -> dict[str, tuple[bytes, str]]:
    return {
        path.relative_to(_FOLDER).as_posix(): (path.read_bytes(), _MEDIA_TYPES[path.suffix])
        for path in (*_FOLDER.rglob("*"), *_FOLDER.glob("runbooks/*"))  # A link, in a checkout.
        if path.suffix in _MEDIA_TYPES
    }
