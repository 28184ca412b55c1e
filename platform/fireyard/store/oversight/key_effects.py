"""Finding what API keys have done that is still in effect."""

from datetime import datetime
from typing import Any, Literal

from fireyard.model.fields import Model
from fireyard.store.database import Database

EffectKind = Literal[
    "key", "credential", "port", "port_token", "network", "credentials", "network_default",
    "network_ceiling", "sandbox", "template",
]  # fmt: skip

# Each query gives the columns: kind, subject, port, organisation_id, key_id, at, facts.
_KEYS = """SELECT 'key', key.id, NULL::integer, project.organisation_id, key.created_by_key,
        key.created_at, jsonb_build_object('name', key.name, 'role', key.role)
    FROM api_keys AS key JOIN projects AS project ON project.id = key.project_id
    WHERE key.id = ANY (:key_ids) AND key.created_by_key = ANY (:key_ids) AND revoked_at IS NULL"""
_CREDENTIALS = """SELECT 'credential', id, NULL, organisation_id, set_by_key, set_at,
        jsonb_build_object('name', name, 'hosts', hosts, 'owner_id', owner_id)
    FROM credentials
    WHERE set_by_key = ANY (:key_ids) AND set_at >= :since AND revoked_at IS NULL"""
_PORTS = """SELECT 'port', sandbox_id, port, organisation_id, exposed_by_key, exposed_at,
        jsonb_build_object('is_public', is_public)
    FROM exposed_ports JOIN sandboxes ON id = sandbox_id
    WHERE exposed_by_key = ANY (:key_ids) AND exposed_at >= :since AND state <> 'deleted'"""
_PORT_TOKENS = """SELECT DISTINCT ON (sandbox_id, port)
        'port_token', sandbox_id, port, organisation_id, key_id, last_at, '{}'::jsonb
    FROM exposed_ports AS exposed JOIN key_requests USING (sandbox_id)
    JOIN sandboxes ON id = sandbox_id
    WHERE key_id = ANY (:key_ids) AND action IN ('expose_port', 'list_ports')
        AND requests > failures AND last_at >= greatest(:since, exposed.created_at)
        AND NOT is_public AND state <> 'deleted'
        AND (exposed_by_key = ANY (:key_ids) AND exposed_at >= :since) IS NOT TRUE
    ORDER BY sandbox_id, port, last_at"""
_IS_NEW_SANDBOX = "sandbox.created_by_key = ANY (:key_ids) AND sandbox.created_at >= :since"
# The keys' own sandboxes are left out, because those sandboxes are quarantined as they are.
_POLICIES = f"""SELECT setting, owner.subject, NULL, owner.organisation_id, key_id, at,
        jsonb_build_object(
            'previous', previous, 'current', owner.columns -> setting, 'is_latest', (
                SELECT key_id = ANY (:key_ids) FROM policy_changes
                WHERE (owner_id, setting) = (first.owner_id, first.setting)
                ORDER BY number DESC LIMIT 1
            )
        )
    FROM (
        SELECT DISTINCT ON (owner_id, setting) * FROM policy_changes
        WHERE key_id = ANY (:key_ids) AND at >= :since ORDER BY owner_id, setting, number
    ) AS first, LATERAL (
        SELECT name, id, to_jsonb(organisations) FROM organisations WHERE id = owner_id
        UNION ALL SELECT id, organisation_id, to_jsonb(sandbox) FROM sandboxes AS sandbox
        WHERE id = owner_id AND state <> 'deleted' AND ({_IS_NEW_SANDBOX}) IS NOT TRUE
    ) AS owner (subject, organisation_id, columns)
    WHERE owner.columns -> setting <> previous"""
_SANDBOXES = f"""SELECT 'sandbox', id, NULL, organisation_id, created_by_key, created_at,
        jsonb_build_object('state', state, 'template', template)
    FROM sandboxes AS sandbox
    WHERE {_IS_NEW_SANDBOX} AND state <> 'deleted' AND quarantine IS NULL AND organisation_id IN (
        SELECT organisation_id FROM projects JOIN api_keys AS key ON projects.id = project_id
        WHERE key.id = ANY (:key_ids)
    )"""
_TEMPLATES = """SELECT DISTINCT ON (tag.name)
        'template', tag.name, NULL::integer, organisation_id, key_id, build.created_at, '{}'::jsonb
    FROM builds AS build JOIN tags AS tag ON tag.release_id = build.release_id
        AND coalesce(tag.project_id = build.project_id, build.shared)
    WHERE key_id = ANY (:key_ids) AND build.created_at >= :since
    ORDER BY tag.name, build.created_at"""
_EFFECTS = " UNION ALL ".join(
    f"({query})"
    for query in (_KEYS, _CREDENTIALS, _PORTS, _PORT_TOKENS, _POLICIES, _SANDBOXES, _TEMPLATES)
)


class EffectRow(Model):
    """One effect. Each kind of effect has its own `facts`."""

    cursor: str
    kind: EffectKind
    subject: str
    port: int | None
    organisation: str
    key_id: str
    at: datetime
    facts: dict[str, Any]


async def list_family(
    database: Database, key_id: str, since: datetime, spared_key_id: str
) -> list[str]:
    """Return the ids of the key, the keys that it has created since then, and so on.

    The spared key and its descendants are left out, unless the spared key is the first key.
    """
    family: list[str] = await database.value(
        """WITH RECURSIVE family (id) AS (
            SELECT :key_id::text
            UNION SELECT key.id FROM api_keys AS key JOIN family ON key.created_by_key = family.id
            WHERE key.created_at >= :since AND key.id <> :spared_key_id
        ) SELECT array_agg(id) FROM family""",
        key_id=key_id,
        since=since,
        spared_key_id=spared_key_id,
    )
    return family


async def list_after(
    database: Database, key_ids: list[str], since: datetime, after: str, limit: int | None
) -> list[EffectRow]:
    """Return a page of what these keys have done since then. A `limit` of None returns all."""
    return await database.all(
        EffectRow,
        f"""SELECT effect.*, organisation.name AS organisation, cursor
        FROM ({_EFFECTS}) AS effect (kind, subject, port, organisation_id, key_id, at, facts)
        JOIN organisations AS organisation ON organisation.id = organisation_id,
        concat_ws('/', kind, subject, port) AS cursor
        WHERE cursor > :after ORDER BY cursor LIMIT :limit""",
        key_ids=key_ids,
        since=since,
        after=after,
        limit=limit,
    )
