"""Runs every function of the store on PostgreSQL, with arguments that are made from its types.

This finds a missing or unused parameter, a syntax error, an unknown column, or a value of the wrong
type, even in a statement that only the slow suites would reach. The statements run with the role
that control has on AWS, so this also finds a missing privilege.
"""

import ast
import collections.abc
import dataclasses
import importlib
import inspect
import re
import traceback
from contextlib import suppress
from datetime import UTC, datetime
from enum import Enum
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

import asyncpg
from pydantic import AwareDatetime, BaseModel

import fireyard.store
from fireyard.model.e2b import E2bSettings
from fireyard.model.errors import FireyardError
from fireyard.model.snapshots import SnapshotTraits
from fireyard.store import database as database_module
from fireyard.store.parameters import bind
from fireyard.store.roles import grant_to_control

STORE = Path(fireyard.store.__file__).parent
FILES = sorted(STORE.glob("*/*.py"))
RUNS_SQL = re.compile(
    r"(database|transaction)\.(all|one|page|value|run_for_each)|_?change(_all)?|_advance|_delete"
)
SCALARS = {str: "x", int: 1, float: 1.0, bytes: b"x", object: "x", Any: "x"}
BY_NAME = {"table": "credentials", "problem": "new", "reported": ["unknown"], "through": 2**62}
BY_NAME_IF_FULL = BY_NAME | {"reference": "x@x"}
REJECTED_DATA = (
    FireyardError,
    asyncpg.IntegrityConstraintViolationError,
    asyncpg.ActiveSQLTransactionError,  # VACUUM
)


class RollBackError(Exception):
    pass


def sample(kind, is_full):
    """If `is_full`, flags are true and optional values are present."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return sample(arguments[0], is_full)
    if origin in (Union, UnionType):
        return None if NoneType in arguments and not is_full else sample(arguments[0], is_full)
    if origin is Literal:
        return arguments[0]
    if origin is tuple:
        return tuple(sample(item, is_full) for item in arguments if item is not ...)
    if origin in (dict, collections.abc.Mapping):
        return {"x": sample(arguments[1], is_full)}
    if origin and issubclass(origin, collections.abc.Iterable):
        return [sample(arguments[0], is_full)]
    if kind in SCALARS:
        return SCALARS[kind]
    if kind is bool:
        return is_full
    if kind in (datetime, AwareDatetime):
        return datetime.now(UTC)
    if issubclass(kind, Enum):
        return next(iter(kind))
    if issubclass(kind, BaseModel):
        fields = kind.model_fields.items()
        return kind.model_construct(**{n: sample(f.annotation, is_full) for n, f in fields})
    assert dataclasses.is_dataclass(kind), f"Teach `sample` to make a {kind}."
    return kind(**{name: sample(hint, is_full) for name, hint in get_type_hints(kind).items()})


def store_functions():
    for path in FILES:
        module = importlib.import_module(f"fireyard.store.{path.parent.name}.{path.stem}")
        for name, function in inspect.getmembers(module, inspect.iscoroutinefunction):
            takes_sql = "statement" in inspect.signature(function).parameters
            if function.__module__ == module.__name__ and name[0] != "_" and not takes_sql:
                yield function


def call(function, database, is_full):
    hints = get_type_hints(function)
    _, *parameters = inspect.signature(function).parameters.values()
    by_name = BY_NAME_IF_FULL if is_full else BY_NAME
    arguments = [
        by_name.get(parameter.name) or sample(hints[parameter.name], is_full)
        for parameter in parameters
        if parameter.kind != parameter.VAR_KEYWORD
    ]
    return function(database, *arguments)


async def test_every_statement_runs(database, sandbox, monkeypatch):
    reached = set()

    def bind_and_record(statement, parameters):
        frames = traceback.walk_stack(inspect.currentframe())
        reached.update(f"{frame.f_code.co_filename}:{line}" for frame, line in frames)
        return bind(statement, parameters)

    monkeypatch.setattr(database_module, "bind", bind_and_record)
    passed_timeout = "UPDATE sandboxes SET e2b = :policy, suspends_at = now()"
    await database.value(passed_timeout, policy=E2bSettings(timeout=60).model_dump())
    traits = sample(SnapshotTraits, is_full=True).model_dump()
    await database.value("UPDATE snapshots SET traits = :traits, base_id = 'x'", traits=traits)

    await grant_to_control(database, "control", "password")
    await database.value("GRANT USAGE ON SCHEMA test_clock TO control")
    await database.value("GRANT SELECT ON test_clock.advanced TO control")

    for function in store_functions():
        for is_full in (True, False):
            with suppress(RollBackError, *REJECTED_DATA):
                async with database.transaction() as transaction:
                    await transaction.value("SET LOCAL ROLE control")
                    await call(function, transaction, is_full)
                    raise RollBackError

    statements = {
        f"{path}:{node.lineno}"
        for path in FILES
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and RUNS_SQL.fullmatch(ast.unparse(node.func))
    }
    assert len(statements) > 200
    assert sorted(statements - reached) == [], "The sample arguments do not reach these lines."
