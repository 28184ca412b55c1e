import re
from pathlib import Path

from harness.schema_file import SCHEMA_FILE, render

ARCHITECTURE = Path(__file__).parents[2] / "docs/architecture.md"


async def test_the_schema_file_matches_the_migrations(database):
    assert SCHEMA_FILE.read_text() == await render(database), "Run scripts/schema."


async def test_every_table_view_and_trigger_has_a_comment(database):
    uncommented = await database.value(
        """SELECT ARRAY(
            SELECT relname FROM pg_class WHERE relnamespace = 'public'::regnamespace
                AND relkind IN ('r', 'v') AND obj_description(oid, 'pg_class') IS NULL
            UNION ALL SELECT tgname FROM pg_trigger
            WHERE NOT tgisinternal AND obj_description(oid, 'pg_trigger') IS NULL
        )"""
    )

    assert uncommented == [], "Add a COMMENT ON statement to the migration."


async def test_the_architecture_page_lists_exactly_the_triggers(database):
    section = ARCHITECTURE.read_text().partition("\n## Triggers\n")[2].partition("\n## ")[0]
    listed = [
        f"{trigger} on {table}"
        for trigger, tables in re.findall(r"^\| `(\w+)` \|(.*?)\|", section, re.MULTILINE)
        for table in re.findall(r"`(\w+)`", tables)
    ]

    live = await database.value(
        """SELECT array_agg(format('%s on %s', tgname, tgrelid::regclass))
        FROM pg_trigger WHERE NOT tgisinternal"""
    )

    assert sorted(listed) == sorted(live)
