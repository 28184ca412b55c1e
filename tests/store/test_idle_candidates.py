"""The query that narrows down the sandboxes for the idle policy."""

import itertools

import pytest

from fireyard.control.sandboxes.idle_policy import due_action
from fireyard.store.lifecycle import activity
from harness.postgres import advance_database_clock

PAST = "2001-01-01T00:00:00Z"
NO_STAGES = {"pause_after": None, "suspend_after": None, "delete_after": None}
TIMERS = [
    {},
    {"expires_at": PAST},
    {"suspends_at": PAST},
    *({"idle": NO_STAGES | {stage: 60}} for stage in NO_STAGES),
]

pytestmark = pytest.mark.usefixtures("sandbox")


async def add_copies(database, variants):
    rows = [{"id": str(n), "idle": NO_STAGES} | variant for n, variant in enumerate(variants)]
    await database.value(
        """INSERT INTO sandboxes SELECT copy.*
        FROM sandboxes, jsonb_array_elements(:rows) AS changes,
            jsonb_populate_record(sandboxes, changes) AS copy""",
        rows=rows,
    )
    return [row["id"] for row in rows]


async def candidate_ids(database, skipped=(), limit=1000):
    return [facts.id for facts in await activity.list_candidates(database, skipped, limit)]


async def test_no_sandbox_that_is_due_is_left_out(database):
    states = ("creating", "running", "paused", "suspended", "failed", "deleted")
    backoffs = (None, "2200-01-01T00:00:00Z")
    variants = [
        timer | {"state": state, "save_again_at": backoff}
        for timer, state, backoff in itertools.product(TIMERS, states, backoffs)
    ]
    ids = await add_copies(database, variants)
    await advance_database_clock(database, 61)

    rows = await activity.list_with_facts(database, ids)
    due = {row.id: action for row in rows if (action := due_action(row, 0))}

    assert [row.id for row in rows] == ids
    assert set(due.values()) == {"expire", "delete", "time_out", "suspend", "pause"}
    assert due.keys() <= set(await candidate_ids(database))


async def test_the_common_sandboxes_that_are_not_due_are_not_read(database):
    await add_copies(
        database,
        [
            {"state": "running", "checkpoint_every": 600, "idle": {"suspend_after": 600}},
            {"state": "paused", "idle": {"pause_after": 1}},
            {"state": "suspended", "suspends_at": PAST, "expires_at": "2200-01-01T00:00:00Z"},
            {"state": "suspended", "idle": {"suspend_after": 1, "delete_after": 600}},
        ],
    )
    await advance_database_clock(database, 61)

    assert await candidate_ids(database) == []


async def test_organisations_take_turns_and_skipped_sandboxes_are_left_out(database):
    await database.value("INSERT INTO organisations (id, name) VALUES ('quiet', 'quiet')")
    expired = {"expires_at": PAST}
    *noisy, quiet = await add_copies(
        database, [*[expired] * 20, expired | {"organisation_id": "quiet"}]
    )

    assert quiet in await candidate_ids(database, limit=2)
    assert await candidate_ids(database, skipped=noisy) == [quiet]
