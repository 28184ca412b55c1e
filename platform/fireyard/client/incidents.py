"""The calls for an incident: tracing and undoing a leaked key, and locking a tenant out."""

from collections.abc import AsyncGenerator
from datetime import datetime

from fireyard.client.periods import period
from fireyard.client.transport import Call, Transport, segment
from fireyard.model.fields import Page
from fireyard.model.key_activity import KeyEffect, KeyRequests, TracedKey, UndoneEffect
from fireyard.model.tenancy import Organisation


class AsyncIncidents:
    """Responses to a leaked API key or an abusive tenant. Use `Client.incidents`.

    The methods for keys need an admin's key, and an operator's key reaches every organisation. A
    naive time is local time.
    """

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    async def find_key(self, id_or_key: str) -> TracedKey:
        """Return the record of the API key with this id or value, even if the key is revoked.

        Raises `NotFoundError` if there is no such key.
        """
        call = Call("POST", "/v1/keys/find", json={"key": id_or_key})
        return await self._transport.fetch(TracedKey, call)

    def key_requests(self, key_id: str, *, since: datetime) -> AsyncGenerator[KeyRequests, None]:
        """Yield the requests of a key and of the keys that it created, by sandbox and route."""
        path = f"/v1/keys/{segment(key_id)}/requests"
        return self._transport.each(KeyRequests, path, **period(since))

    def key_effects(self, key_id: str, *, since: datetime) -> AsyncGenerator[KeyEffect, None]:
        """Yield what a key, and the keys that it created, have done that is still in effect."""
        path = f"/v1/keys/{segment(key_id)}/effects"
        return self._transport.each(KeyEffect, path, **period(since))

    async def undo_key(self, key_id: str, *, since: datetime) -> list[UndoneEffect]:
        """Revoke a key, and undo each of its effects that has a `remedy`. Safe to repeat.

        Check each result's `outcome`, because one failure does not stop the other remedies.
        """
        call = Call("POST", f"/v1/keys/{segment(key_id)}/undo", json=period(since))
        return (await self._transport.fetch(Page[UndoneEffect], call)).items

    async def suspend_organisation(self, name: str, reason: str) -> Organisation:
        """Reject an organisation's keys, close its ports and cut its sandboxes' network.

        The organisation's settings do not change. Its users can read `reason`. Needs an operator's
        key.
        """
        call = Call("POST", f"/v1/organisations/{segment(name)}/suspend", json={"reason": reason})
        return await self._transport.fetch(Organisation, call)

    async def resume_organisation(self, name: str) -> Organisation:
        """End an organisation's suspension. Needs an operator's key."""
        call = Call("POST", f"/v1/organisations/{segment(name)}/resume")
        return await self._transport.fetch(Organisation, call)
