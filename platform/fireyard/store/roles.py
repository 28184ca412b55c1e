"""The database role of the control plane, which can change rows but not the schema."""

import base64
import hashlib
import hmac
import os

from fireyard.store.database import Database

_SCRAM_ITERATIONS = 4096

_CREATE = "CREATE ROLE %1$I"
_GRANTS = (
    "ALTER ROLE %1$I LOGIN PASSWORD %2$L",
    "GRANT CONNECT ON DATABASE %3$I TO %1$I",
    "GRANT USAGE ON SCHEMA public TO %1$I",
    "GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO %1$I",
    "GRANT USAGE ON ALL SEQUENCES IN SCHEMA public TO %1$I",
    # A later migration's triggers may write to new tables before these grants are repeated.
    "ALTER DEFAULT PRIVILEGES GRANT SELECT, INSERT, UPDATE, DELETE ON TABLES TO %1$I",
    "ALTER DEFAULT PRIVILEGES GRANT USAGE ON SEQUENCES TO %1$I",
    "REVOKE INSERT, UPDATE, DELETE ON schema_migrations FROM %1$I",
    # Control vacuums this table. ALL includes MAINTAIN, which only PostgreSQL 17 and later know.
    "GRANT ALL ON link_authority TO %1$I",
    "REVOKE REFERENCES, TRIGGER ON link_authority FROM %1$I",
)


async def grant_to_control(database: Database, role: str, password: str) -> None:
    """Create or update the role, with access to every table that exists now. Safe to repeat."""
    verifier = _scram_verifier(password)
    async with database.transaction() as transaction:
        query = "SELECT EXISTS (SELECT FROM pg_roles WHERE rolname = :role)"
        exists = await transaction.value(query, role=role)
        for template in _GRANTS if exists else (_CREATE, *_GRANTS):
            # These statements take no parameters, so PostgreSQL quotes the values.
            statement = await transaction.value(
                """SELECT format(
                    :template, CAST(:role AS text), CAST(:verifier AS text), current_database()
                )""",
                template=template,
                role=role,
                verifier=verifier,
            )
            async with transaction.connection() as connection:
                await connection.execute(statement)


def _scram_verifier(password: str) -> str:
    """Return the hash that PostgreSQL stores, so that the password is in no server log."""
    salt = os.urandom(16)
    salted = hashlib.pbkdf2_hmac("sha256", password.encode(), salt, _SCRAM_ITERATIONS)
    stored_key = hashlib.sha256(hmac.digest(salted, b"Client Key", "sha256")).digest()
    server_key = hmac.digest(salted, b"Server Key", "sha256")
    encoded = (base64.b64encode(part).decode() for part in (salt, stored_key, server_key))
    return "SCRAM-SHA-256${}:{}${}:{}".format(_SCRAM_ITERATIONS, *encoded)
