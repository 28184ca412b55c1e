"""`fireyard key activity` and `fireyard key revoke`: tracing and stopping a leaked API key."""

import json
import sys
from collections.abc import Sequence
from datetime import datetime
from itertools import takewhile
from typing import TYPE_CHECKING, Annotated

import typer

import fireyard
from fireyard.cli.display import aligned, cell, show, show_table, table, tell
from fireyard.cli.options import AsJson
from fireyard.cli.timing import parse_time

if TYPE_CHECKING:
    from pydantic import BaseModel

    from fireyard.model.key_activity import TracedKey

IdOrKey = Annotated[
    str,
    typer.Argument(
        metavar="ID_OR_KEY", help="A key's id, the key itself, or - to read either from stdin."
    ),
]
_SINCE = "The earliest time of the leak, such as 6h or 2031-05-01T18:00Z."


def activity(
    id_or_key: IdOrKey,
    since: Annotated[str, typer.Option(metavar="TIME", help=_SINCE)] = "7d",
    as_json: AsJson = False,
) -> None:
    """List what an API key has done, and what is still in effect.

    This includes the activity of any keys that the key has created. Exits 1 if the records do
    not go back as far as --since.
    """
    client, start = fireyard.Client(), parse_time("since", since, ago=True)
    key = client.incidents.find_key(_read(id_or_key))
    effects = list(client.incidents.key_effects(key.id, since=start))
    requests = sorted(
        client.incidents.key_requests(key.id, since=start), key=lambda it: it.first_at
    )
    changes = [
        entry
        for key_id in {key.id, *(counted.key_id for counted in requests)}
        for entry in takewhile(lambda entry: entry.at >= start, client.list_audit(key=key_id))
    ]
    changes.sort(key=lambda entry: entry.at)
    if as_json:
        lists: dict[str, Sequence[BaseModel]]
        lists = {"effects": effects, "requests": requests, "audit": changes}
        document = {"key": key.model_dump(mode="json"), "since": start.isoformat()} | {
            name: [item.model_dump(mode="json") for item in items] for name, items in lists.items()
        }
        print(json.dumps(document, indent=2))
        return _require_recorded(key, start)
    state = f"revoked at {cell(key.revoked_at)}" if key.revoked_at else "active"
    print(f"Key {_name(key)}, role {key.role}, {state}. Activity since {cell(start)}:")
    sections = {
        "Still in effect": effects and _effects_table(effects),
        "Requests": requests
        and table(requests, "first_at last_at key_id action sandbox requests failures"),
        "Audit log": changes and table(changes, "at key_id action outcome path body"),
    }
    for title, text in sections.items():
        print(f"\n{title}:\n{text}" if text else f"\n{title}: nothing.")
    return _require_recorded(key, start)


def revoke(
    id_or_key: IdOrKey,
    undo: Annotated[
        bool,
        typer.Option(
            "--undo", help="Also undo what the key has done since --since, and is still in effect."
        ),
    ] = False,
    since: Annotated[str | None, typer.Option(metavar="TIME", help=_SINCE)] = None,
    as_json: AsJson = False,
) -> None:
    """Revoke an API key permanently.

    --undo revokes the keys and credentials that the key made, closes its ports, restores the
    settings that it changed, and quarantines its sandboxes. To see these first, run
    `fireyard key activity`. Exits 1 if anything could not be undone.
    """
    if undo != bool(since):
        raise typer.BadParameter("give both --undo and --since, or neither")
    client = fireyard.Client()
    if since is None:
        key = client.revoke_key(_read(id_or_key))
        return show(key, as_json) if as_json else tell(f"Revoked key {_name(key)}.")
    start = parse_time("since", since, ago=True)
    key = client.incidents.find_key(_read(id_or_key))
    undone = client.incidents.undo_key(key.id, since=start)
    tell(f"Revoked key {_name(key)}.")
    if as_json:
        show_table(undone, "", as_json)
    else:
        rows = [
            [it.outcome, it.kind, cell(it.subject), cell(it.error or it.detail)] for it in undone
        ]
        header = ["OUTCOME", "KIND", "SUBJECT", "DETAIL"]
        print(aligned([header, *rows]) if rows else "Nothing was still in effect.")
    if any(effect.outcome == "failed" for effect in undone):
        tell("Some effects could not be undone. Fix the causes, and run this command again.")
        raise typer.Exit(1)
    if any(effect.outcome == "left" for effect in undone):
        tell("Some effects are left, because they need a person's decision.")
        raise typer.Exit(1)
    return _require_recorded(key, start)


def _require_recorded(key: "TracedKey", since: datetime) -> None:
    if key.unrecorded_before and since < key.unrecorded_before:
        tell(
            f"What the key did before {cell(key.unrecorded_before)} is not on record. Ask the "
            "owner to review every key, credential, exposed port and network policy."
        )
        raise typer.Exit(1)


def _read(id_or_key: str) -> str:
    return sys.stdin.readline() if id_or_key == "-" else id_or_key


def _name(key: "fireyard.ApiKey") -> str:
    return f"{key.id} ({key.name!r}) of {key.organisation}/{key.project}"


def _effects_table(effects: Sequence["fireyard.KeyEffect"]) -> str:
    return table(sorted(effects, key=lambda it: it.at), "at kind subject detail remedy")
