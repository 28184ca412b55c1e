"""Which tenant the current request works for, and what the request costs that tenant.

A tenant here is an organisation's id, the visitors to an organisation's ports, the workers, the
callers who have not been identified yet, or control's own background work.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from starlette.datastructures import Headers
from starlette.types import Scope

from fireyard.guest.framing import WINDOW_BYTES, WINDOWS_IN_FLIGHT
from fireyard.model import limits
from fireyard.model.errors import Code, RateLimitError
from fireyard.serving import logs
from fireyard.serving.budgets import ACCOUNT_EXTENSION, Account, Budget
from fireyard.serving.connections import REQUEST_BYTES

WORKERS = "(workers)"
_ANONYMOUS = "(anonymous)"
_CONTROL = "(control)"

# A streamed body holds one window for the guest, and one read from the socket.
_STREAMED_BODY_BYTES = (WINDOWS_IN_FLIGHT + 1) * WINDOW_BYTES


class OpenRequest:
    """A request's charge. It lasts until the handler returns, even if the client has left."""

    def __init__(self, scope: Scope) -> None:
        headers = Headers(scope=scope)
        self.tenant = _ANONYMOUS
        self.key_id: str | None = None
        self.sandbox_id: str | None = None
        self.declared_bytes = (
            None if "transfer-encoding" in headers else int(headers.get("content-length", 0))
        )
        self._account: Account = scope["extensions"][ACCOUNT_EXTENSION]["account"]
        self._head_bytes = len(scope["raw_path"]) + len(scope["query_string"])
        self._head_bytes += sum(len(name) + len(value) for name, value in scope["headers"])
        self._body_bytes = _STREAMED_BODY_BYTES
        if self.declared_bytes is not None:
            self._body_bytes = min(self.declared_bytes, _STREAMED_BODY_BYTES)
        self._budget: Budget | None = None

    @property
    def is_anonymous(self) -> bool:
        """Whether the request has not yet been charged to a tenant."""
        return self.tenant == _ANONYMOUS

    def charge_to(self, tenant: str) -> None:
        """Charge the request to the tenant, or raise if the tenant's budget has no room."""
        if not self.is_anonymous:
            return
        budgets = self._account.budgets
        if budgets.used_by(tenant) + self._cost > budgets.tenant_bytes:
            detail = (
                f"The organisation's open requests hold {budgets.tenant_bytes // limits.MIB} MiB, "
                "the limit. Retry when some have finished."
            )
            raise RateLimitError(Code.RATE_LIMITED, detail)
        self.tenant, self._budget = tenant, budgets.of_tenant(tenant)
        self._budget.charge(self, self._cost)
        self._account.admit(tenant)

    def hold_body(self, size: int) -> None:
        """Change what the request is charged for its body."""
        self._body_bytes = size
        if self._budget:
            self._budget.charge(self, self._cost)

    def close(self) -> None:
        """Release the request's charge."""
        if self._budget:
            self._budget.release(self)
            self._budget = None

    @property
    def _cost(self) -> int:
        return REQUEST_BYTES + self._head_bytes + self._body_bytes


# A task inherits this, so work that outlives its request still counts as that tenant's.
_REQUEST: ContextVar[OpenRequest] = ContextVar("open_request")


@contextmanager
def open_request(scope: Scope) -> Iterator[OpenRequest]:
    """Make this the current request, and release its charge when the block ends."""
    request = OpenRequest(scope)
    _REQUEST.set(request)
    try:
        yield request
    finally:
        request.close()


def current_request() -> OpenRequest:
    """Return the request that this task is serving."""
    return _REQUEST.get()


def note_sandbox(sandbox_id: str) -> None:
    """Name the sandbox that this task concerns, in its log lines and in its key's activity."""
    logs.bind(sandbox_id=sandbox_id)
    if request := _REQUEST.get(None):
        request.sandbox_id = sandbox_id


def current_tenant() -> str:
    """Return the tenant that this task works for."""
    request = _REQUEST.get(None)
    return request.tenant if request else _CONTROL
