"""The templates that ship with Fireyard, as requests to build them."""

import re
import tomllib
from pathlib import Path

from fireyard.model.builds import BuildTemplate
from fireyard.model.errors import Code, NotFoundError

_FOLDER = Path(__file__).with_name("shipped")
_COPY = re.compile(r"^COPY ([\w./*-]+) (\S+/)$", re.MULTILINE)


def list_recipes() -> list[str]:
    """Return the names of the recipes."""
    return sorted(path.stem for path in _FOLDER.glob("*.toml"))


def with_recipe(request: BuildTemplate) -> BuildTemplate:
    """Fill in the request from its recipe. Fields that the request sets take precedence."""
    if request.recipe is None:
        return request
    known = list_recipes()
    if request.recipe not in known:
        detail = f"recipe: there is none named {request.recipe!r}. There are: {', '.join(known)}."
        raise NotFoundError(Code.TEMPLATE_NOT_FOUND, detail, "recipe")
    recipe = tomllib.loads((_FOLDER / f"{request.recipe}.toml").read_text())
    recipe["dockerfile"] = _COPY.sub(_with_files_inline, recipe["dockerfile"])
    given = request.model_dump(exclude={"recipe"}, exclude_defaults=True)
    return BuildTemplate.model_validate(recipe | given)


def _with_files_inline(copy: re.Match[str]) -> str:
    """Rewrite a COPY from the recipe's folder as here-documents, which need no upload."""
    files = sorted(_FOLDER.glob(copy[1]))
    marks = " ".join(f"<<'{file.name}'" for file in files)
    documents = "".join(f"\n{file.read_text()}{file.name}" for file in files)
    return f"COPY {marks} {copy[2]}{documents}"
