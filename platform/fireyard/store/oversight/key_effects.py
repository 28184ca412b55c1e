"""Finding what API keys have done that is still in effect."""

from datetime import datetime
from typing import Any, Literal

from fireyard.model.fields import Model
from fireyard.store.database import Database

EffectKind = Literal[
    "key", "credential", "port", "port_token", "network", "credentials", "idle", "expires_at",
    "checkpoint_every", "env", "network_default", "network_ceiling", "inherited_network",
    "sandbox", "template",
]  # fmt: skip

RECORDED_SINCE_SCHEMA = 19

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
# A setting goes back to its value before the keys' first change, or to another key's later value.
_POLICIES = """SELECT setting, owner.subject, NULL, owner.organisation_id, key_id, at,
        jsonb_build_object(
            'previous', previous, 'current', (owner.columns - 'env') -> setting,
            'is_latest', number > last_by_others
        )
    FROM (
        SELECT DISTINCT ON (owner_id, setting) * FROM policy_changes AS change, LATERAL (
            SELECT coalesce(max(number), 0) AS last_by_others FROM policy_changes
            WHERE (owner_id, setting) = (change.owner_id, change.setting)
                AND key_id <> ALL (:key_ids)
        ) AS others
        WHERE key_id = ANY (:key_ids) AND at >= :since
        ORDER BY owner_id, setting, number < last_by_others, number
    ) AS first, LATERAL (
        SELECT name, id, to_jsonb(organisations) FROM organisations WHERE id = owner_id
        UNION ALL SELECT id, organisation_id, to_jsonb(sandboxes) FROM sandboxes
        WHERE id = owner_id AND state <> 'deleted'
    ) AS owner (subject, organisation_id, columns)
    WHERE CASE setting
        WHEN 'env' THEN number > last_by_others
        WHEN 'expires_at' THEN (owner.columns ->> setting)::timestamptz
            < coalesce(previous #>> '{}', 'infinity')::timestamptz
        ELSE owner.columns -> setting <> previous
    END"""
_INHERITED = f"""SELECT 'inherited_network', sandbox.id, NULL, organisation.id, key_id,
        sandbox.created_at, jsonb_build_object('current', network)
    FROM policy_changes AS change JOIN organisations AS organisation ON organisation.id = owner_id
    LEFT JOIN LATERAL (
        SELECT at, previous FROM policy_changes
        WHERE (owner_id, setting) = (change.owner_id, change.setting) AND number > change.number
        ORDER BY number LIMIT 1
    ) AS next ON true
    JOIN sandboxes AS sandbox ON sandbox.organisation_id = organisation.id
    WHERE key_id = ANY (:key_ids) AND change.at >= :since AND setting = 'network_default'
        AND tstzrange(change.at, greatest(change.at, coalesce(next.at, 'infinity')))
            @> sandbox.created_at
        AND network = coalesce(next.previous, network_default)
        AND state <> 'deleted' AND ({_IS_NEW_SANDBOX}) IS NOT TRUE"""
_SANDBOXES = f"""SELECT 'sandbox', id, NULL, organisation_id, created_by_key, created_at,
        jsonb_build_object('state', state, 'template', template)
    FROM sandboxes AS sandbox
    WHERE {_IS_NEW_SANDBOX} AND state <> 'deleted' AND quarantine IS NULL AND organisation_id IN (
        SELECT organisation_id FROM projects JOIN api_keys AS key ON projects.id = project_id
        WHERE key.id = ANY (:key_ids)
    )"""
_TEMPLATES = """SELECT 'template', tag.name, NULL::integer, project.organisation_id, set_by_key,
        set_at, '{}'::jsonb
    FROM (
        SELECT name, set_by_key, set_at FROM project_tags
        UNION ALL SELECT name, set_by_key, set_at FROM template_tags
    ) AS tag
    JOIN api_keys AS key ON key.id = set_by_key JOIN projects AS project ON project.id = project_id
    WHERE set_by_key = ANY (:key_ids) AND set_at >= :since"""
_QUERIES = (_KEYS, _CREDENTIALS, _PORTS, _PORT_TOKENS, _POLICIES, _INHERITED, _SANDBOXES)
_EFFECTS = " UNION ALL ".join(f"({query})" for query in (*_QUERIES, _TEMPLATES))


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


async def list_organisations(database: Database, key_ids: list[str]) -> list[str]:
    """Return the ids of the organisations that own these keys."""
    found: list[str] = await database.value(
        """SELECT array_agg(DISTINCT organisation_id)
        FROM api_keys AS key JOIN projects ON projects.id = project_id
        WHERE key.id = ANY (:key_ids)""",
        key_ids=key_ids,
    )
    return found


async def find_first_record(database: Database, retention_seconds: float) -> datetime:
    """Return the time from which every key's activity is on record."""
    first: datetime = await database.value(
        """SELECT greatest(applied_at, now() - make_interval(secs => :retention_seconds))
        FROM schema_migrations WHERE version = :version""",
        retention_seconds=retention_seconds,
        version=RECORDED_SINCE_SCHEMA,
    )
    return first


async def list_after(
    database: Database, key_ids: list[str], since: datetime, after: str, limit: int | None
) -> list[EffectRow]:
    """Return a page of what these keys have done since then. A `limit` of None returns all."""
    return await database.all(
        EffectRow,
        f"""SELECT effect.*, organisation.name AS organisation, cursor
        FROM ({_EFFECTS}) AS effect (kind, subject, port, organisation_id, key_id, at, facts)
        JOIN organisations AS organisation ON organisation.id = organisation_id,
        concat_ws('/', kind, subject, port, CASE kind WHEN 'template' THEN key_id END) AS cursor
        WHERE cursor > :after ORDER BY cursor LIMIT :limit""",
        key_ids=key_ids,
        since=since,
        after=after,
        limit=limit,
    )
