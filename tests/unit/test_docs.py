"""The reference pages say what the code does."""

import json
import re

from fireyard.control.http.app import create_app
from fireyard.local.settings import LocalSettings
from fireyard.model import limits
from fireyard.model.errors import Code
from fireyard.model.pools import DEFAULT_POOLS
from harness.platform import REPOSITORY

DOCS = REPOSITORY / "docs"
PAGES = [
    page
    for pattern in ("*.md", "docs/**/*.md", "examples/*.md", "runbooks/*.md")
    for page in REPOSITORY.glob(pattern)
]
UNITS = {"": 1, "KiB": limits.KIB, "MiB": limits.MIB, "days": 24 * 3600}


def table(page, key_pattern):
    rows = (line.strip("| ").split(" | ") for line in (DOCS / page).read_text().splitlines())
    return {row[0].strip("`"): row[1] for row in rows if re.fullmatch(f"`{key_pattern}`", row[0])}


def test_the_checked_in_contract_is_current():
    written = json.loads((DOCS / "openapi.json").read_text())

    assert written == create_app().openapi(), "run scripts/generate-docs"


def test_every_limit_is_stated_with_its_value():
    stated = {}
    for name, value in table("reference/limits.md", "[A-Z_]+").items():
        number, _, unit = value.replace(",", "").partition(" ")
        stated[name] = int(number) * UNITS[unit]

    defined = {name: value for name, value in vars(limits).items() if name.isupper()}
    assert stated == {name: defined[name] for name in defined.keys() - {"KIB", "MIB", "GIB"}}


def test_every_error_code_is_explained():
    assert set(table("reference/errors.md", "[a-z_]+")) == set(Code)


def test_every_setting_is_stated_with_its_default():
    stated = table("reference/settings.md", "FIREYARD_[A-Z_]+")

    policy = table("reference/settings.md", "[a-z_]+")
    stated |= {f"FIREYARD_{name.upper()}": default for name, default in policy.items()}

    for name, field in LocalSettings.model_fields.items():
        default = stated[f"FIREYARD_{name.upper()}"]
        assert field.default in (None, [], DEFAULT_POOLS) or default == str(field.default)


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors_of(page):
    """Return the anchors that GitHub makes from a page's headings."""
    headings = re.findall(r"^#+ (.+)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.relative_to(REPOSITORY)}: {path}#{anchor}")

    assert broken == []


def test_the_manuals_index_lists_every_page():
    index = (DOCS / "README.md").read_text()
    pages = {str(page.relative_to(DOCS)) for page in DOCS.rglob("*.md")} - {"README.md"}

    assert [page for page in pages if f"({page})" not in index] == []


def test_the_contributing_guides_diffs_apply_to_the_files_that_it_names():
    guide = (REPOSITORY / "CONTRIBUTING.md").read_text()
    parts = re.findall(r"`(platform/[\w/.]+)`|```diff\n(.*?)```", guide, re.DOTALL)
    assert any(diff for _, diff in parts)

    for path, diff in parts:
        if path:
            named_file = REPOSITORY / path
            assert named_file.exists(), path
        else:
            old_lines = [line[1:] for line in diff.splitlines() if not line.startswith("+")]
            source = named_file.read_text()
            # Without the closing quotes, a list of columns still matches after a column is added.
            missing = [line for line in old_lines if line.removesuffix('"""') not in source]
            assert not missing, f"{named_file} has changed. Update the example in CONTRIBUTING.md."
