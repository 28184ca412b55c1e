"""Writes store/schema.sql from a migrated database. `scripts/schema` runs this.

pg_dump would scatter each table over the file, and its output varies with PostgreSQL's version.
"""

import asyncio
import re
import textwrap
from pathlib import Path

import fireyard.store
from fireyard.store.database import open_database
from fireyard.store.parameters import bind
from harness.postgres import running_postgres

SCHEMA_FILE = Path(fireyard.store.__file__).with_name("schema.sql")

_HEADER = """\
-- The current schema, for reading: tables, then views, then functions. It is not a script to run.
-- scripts/schema generates this file from migrations/, whose COMMENT statements give the comments.
"""
_TABLES = """SELECT oid, relname AS name, relpersistence = 'u' AS is_unlogged,
        obj_description(oid, 'pg_class') AS comment
    FROM pg_class WHERE relnamespace = 'public'::regnamespace AND relkind = 'r' ORDER BY 2"""
_COLUMNS = """SELECT concat_ws(' ', attname, format_type(atttypid, atttypmod),
        CASE WHEN attnotnull THEN 'NOT NULL' END, 'DEFAULT ' || pg_get_expr(adbin, adrelid),
        CASE attidentity WHEN 'a' THEN 'GENERATED ALWAYS AS IDENTITY' END
    ), col_description(attrelid, attnum)
    FROM pg_attribute LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
    WHERE attrelid = :table AND attnum > 0 AND NOT attisdropped ORDER BY attnum"""
_CONSTRAINTS = """SELECT pg_get_constraintdef(oid, true) FROM pg_constraint
    WHERE conrelid = :table AND contype IN ('p', 'u', 'f', 'c') ORDER BY contype DESC, conname"""
_INDEXES = """SELECT pg_get_indexdef(indexrelid, 0, true) FROM pg_index
    WHERE indrelid = :table AND NOT EXISTS (SELECT FROM pg_constraint WHERE conindid = indexrelid)
    ORDER BY 1"""
_TRIGGERS = """SELECT pg_get_triggerdef(oid, true), obj_description(oid, 'pg_trigger')
    FROM pg_trigger WHERE tgrelid = :table AND NOT tgisinternal ORDER BY tgname"""
_VIEWS = """SELECT relname, obj_description(oid, 'pg_class')
    FROM pg_class WHERE relnamespace = 'public'::regnamespace AND relkind = 'v' ORDER BY 1"""
_FUNCTIONS = """SELECT format(
        'CREATE FUNCTION %s(%s)%sRETURNS %s LANGUAGE %s%s AS $$%s$$;',
        proname, pg_get_function_arguments(pg_proc.oid),
        CASE pronargs WHEN 0 THEN ' ' ELSE '\n' END, pg_get_function_result(pg_proc.oid), lanname,
        CASE provolatile WHEN 'i' THEN ' IMMUTABLE' WHEN 's' THEN ' STABLE' END, prosrc
    ), obj_description(pg_proc.oid, 'pg_proc')
    FROM pg_proc JOIN pg_language ON pg_language.oid = prolang
    WHERE pronamespace = 'public'::regnamespace ORDER BY proname"""


async def render(database):
    async with database.connection() as connection:
        parts = [await _table(connection, table) for table in await connection.fetch(_TABLES)]
        parts += [_comment(text) + _view(name) for name, text in await connection.fetch(_VIEWS)]
        parts += [_comment(text) + source for source, text in await connection.fetch(_FUNCTIONS)]
    return _HEADER + "".join(f"\n\n{part}\n" for part in parts)


async def _table(connection, table):
    async def fetch(query):
        return await connection.fetch(*bind(query, {"table": table["oid"]}))

    items = [_comment(text, "    ") + _wrap(line, "    ") for line, text in await fetch(_COLUMNS)]
    items += [_wrap(line, "    ") for (line,) in await fetch(_CONSTRAINTS)]
    create = "CREATE UNLOGGED TABLE" if table["is_unlogged"] else "CREATE TABLE"
    lines = [f"{_comment(table['comment'])}{create} {table['name']} (", ",\n".join(items), ");"]
    lines += [_wrap(f"{line};") for (line,) in await fetch(_INDEXES)]
    lines += [_comment(text) + _wrap(f"{line};") for line, text in await fetch(_TRIGGERS)]
    return "\n".join(lines)


def _view(name):
    """The migration's own text is used, because each major version prints views differently."""
    migrations = sorted(SCHEMA_FILE.with_name("migrations").glob("*.sql"))
    pattern = rf"^CREATE (?:OR REPLACE )?(VIEW {name} .*?;)$"
    found = re.findall(pattern, "".join(map(Path.read_text, migrations)), re.DOTALL | re.MULTILINE)
    return f"CREATE {found[-1]}"


def _wrap(line, indent=""):
    line = line.replace("timestamp with time zone", "timestamptz").replace(" USING btree", "")
    line = re.sub(r"'::(text|jsonb)(\[\])?", "'", line)
    return textwrap.fill(line, 99, initial_indent=indent, subsequent_indent=f"{indent}    ")


def _comment(text, indent=""):
    lines = textwrap.wrap(text or "", 97 - len(indent), break_on_hyphens=False)
    return "".join(f"{indent}-- {line}\n" for line in lines)


async def _write(server):
    async with server.new_database() as url, open_database(url) as database:
        SCHEMA_FILE.write_text(await render(database))


if __name__ == "__main__":
    with running_postgres() as server:
        asyncio.run(_write(server))
