"""Writes the documents that are named on the command line, or all of them."""

import json
import sys
from pathlib import Path

from tools.reference import cli, sdk

_DOCS = Path(__file__).parents[2] / "docs"


def _render_openapi() -> str:
    from fireyard.control.http.app import create_app  # Slow, and only this document needs it.

    return json.dumps(create_app().openapi(), indent=2) + "\n"


_DOCUMENTS = {
    "openapi": ("openapi.json", _render_openapi),
    "cli": ("reference/cli.md", cli.render),
    "sdk": ("reference/sdk.md", sdk.render),
}

if __name__ == "__main__":
    names = sys.argv[1:] or list(_DOCUMENTS)
    if unknown := sorted(set(names) - set(_DOCUMENTS)):
        sys.exit(f"There is no document {unknown[0]!r}. Name any of: {', '.join(_DOCUMENTS)}.")
    for name in names:
        file, render = _DOCUMENTS[name]
        (_DOCS / file).write_text(render(), encoding="utf-8")
        print(f"Wrote docs/{file}")
