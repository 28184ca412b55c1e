"""How a retried request acts only once.

A request that creates something derives the new object's id from its `Idempotency-Key`. A retry
derives the same id, finds that the object exists, and returns it.

Two requests cannot choose an id, so they store the key in the sandbox's row instead: a create,
because a pooled VM already has an id, and a rollback, because it creates nothing.
"""

from fireyard.model.ids import derived_id, new_id


def idempotent_id(idempotency_key: str | None, *scope: str) -> str:
    """Return the same id for the same key and scope, or a fresh id if there is no key."""
    return derived_id(*scope, idempotency_key or new_id())
