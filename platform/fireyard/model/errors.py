"""The exceptions that the servers and the SDK share, and their form on the wire (RFC 9457)."""

from enum import StrEnum
from http import HTTPStatus
from typing import ClassVar

from pydantic import BaseModel, Field

from fireyard.model.ids import redact_api_keys

QUOTA_IS_FULL = "This would exceed the organisation's quota"
"""How `quota_exceeded` begins if the request may succeed once another sandbox has ended."""
PROBLEM_MEDIA_TYPE = "application/problem+json"


class Code(StrEnum):
    """The stable error codes. A later release may add codes."""

    INVALID_REQUEST = "invalid_request"
    UNAUTHENTICATED = "unauthenticated"
    FORBIDDEN = "forbidden"
    ORGANISATION_SUSPENDED = "organisation_suspended"
    NOT_FOUND = "not_found"
    METHOD_NOT_ALLOWED = "method_not_allowed"
    ALREADY_EXISTS = "already_exists"
    BODY_TOO_LARGE = "body_too_large"
    HEADERS_TOO_LARGE = "headers_too_large"
    REQUEST_TIMEOUT = "request_timeout"
    IDEMPOTENCY_KEY_REUSED = "idempotency_key_reused"
    RATE_LIMITED = "rate_limited"
    QUOTA_EXCEEDED = "quota_exceeded"
    TOO_MANY_STREAMS = "too_many_streams"
    CURSOR_EXPIRED = "cursor_expired"

    TEMPLATE_NOT_FOUND = "template_not_found"
    INVALID_DOCKERFILE = "invalid_dockerfile"
    IMAGE_NOT_FOUND = "image_not_found"
    IMAGE_UNUSABLE = "image_unusable"
    REGISTRY_RATE_LIMITED = "registry_rate_limited"
    BUILD_IN_PROGRESS = "build_in_progress"
    BUILD_FAILED = "build_failed"
    VOLUME_NOT_FOUND = "volume_not_found"
    VOLUME_IN_USE = "volume_in_use"
    VOLUME_DATA_LOST = "volume_data_lost"
    SANDBOX_NOT_FOUND = "sandbox_not_found"
    SANDBOX_NOT_RESUMED = "sandbox_not_resumed"
    SANDBOX_FAILED = "sandbox_failed"
    SANDBOX_DELETED = "sandbox_deleted"
    SANDBOX_NOT_SUSPENDED = "sandbox_not_suspended"
    SANDBOX_ASLEEP = "sandbox_asleep"
    SANDBOX_QUARANTINED = "sandbox_quarantined"
    CHECKPOINT_NOT_FOUND = "checkpoint_not_found"
    STEP_NOT_FOUND = "step_not_found"
    DIFF_FAILED = "diff_failed"
    DIFF_TOO_LARGE = "diff_too_large"
    NO_COMPATIBLE_HOST = "no_compatible_host"
    SNAPSHOT_DAMAGED = "snapshot_damaged"
    RESTORE_FAILED = "restore_failed"
    STORAGE_FAILED = "storage_failed"
    DISK_WRITE_FAILED = "disk_write_failed"
    HOST_IS_ALIVE = "host_is_alive"
    HOST_NOT_FENCED = "host_not_fenced"
    HOST_IS_ENDING = "host_is_ending"
    POOL_IS_DECLARED = "pool_is_declared"
    ROLL_IN_PROGRESS = "roll_in_progress"
    NO_CAPACITY = "no_capacity"
    HOST_BUSY = "host_busy"
    UPGRADE_IN_PROGRESS = "upgrade_in_progress"

    USER_NOT_FOUND = "user_not_found"
    PROGRAM_NOT_FOUND = "program_not_found"
    PROGRAM_NOT_RUNNABLE = "program_not_runnable"
    COMMAND_NOT_FOUND = "command_not_found"
    COMMAND_LOST = "command_lost"
    TOO_MANY_COMMANDS = "too_many_commands"
    OUTPUT_TOO_LARGE = "output_too_large"
    STDIN_CLOSED = "stdin_closed"
    STDIN_FULL = "stdin_full"
    NO_TERMINAL = "no_terminal"

    INVALID_PATH = "invalid_path"
    FILE_NOT_FOUND = "file_not_found"
    FILE_EXISTS = "file_exists"
    DIRECTORY_NOT_EMPTY = "directory_not_empty"
    PERMISSION_DENIED = "permission_denied"
    RANGE_NOT_SATISFIABLE = "range_not_satisfiable"
    DISK_FULL = "disk_full"

    STREAM_LOST = "stream_lost"
    ABOVE_NETWORK_CEILING = "above_network_ceiling"
    APPROVAL_NOT_FOUND = "approval_not_found"
    APPROVAL_CLOSED = "approval_closed"
    GATEWAY_UNREACHABLE = "gateway_unreachable"
    CREDENTIAL_NOT_FOUND = "credential_not_found"
    SECRET_UNREADABLE = "secret_unreadable"
    KEYS_UNAVAILABLE = "keys_unavailable"
    PORT_NOT_EXPOSED = "port_not_exposed"
    PORT_UNAVAILABLE = "port_unavailable"
    PORT_NOT_ANSWERING = "port_not_answering"
    GUEST_ERROR = "guest_error"
    HOST_UNREACHABLE = "host_unreachable"
    DATABASE_UNAVAILABLE = "database_unavailable"
    STALE_GENERATION = "stale_generation"
    INTERNAL = "internal"

    # Raised by the SDK itself.
    NOT_CONFIGURED = "not_configured"
    UNREACHABLE = "unreachable"


class Problem(BaseModel):
    """An error, as an RFC 9457 problem document."""

    title: str = Field(description="The HTTP status's standard phrase.")
    status: int
    code: str = Field(description="A stable name for the error, for programs to test.")
    detail: str = Field(
        description="What happened and what to do next, for people. The wording may change."
    )
    field: str | None = Field(None, description="The request field at fault, if there is one.")


class FireyardError(Exception):
    """The base class of every error that Fireyard reports.

    `code` is a stable name to test. `detail` is a message for people, and may change. `field` names
    the input at fault, if any. `retry_after` is the wait in seconds that the server asked for, if
    any.
    """

    status: ClassVar[int] = 500

    def __init__(
        self, code: str, detail: str, field: str | None = None, retry_after: float | None = None
    ) -> None:
        detail = redact_api_keys(detail)  # Errors echo input, which may be a misplaced key.
        super().__init__(code, detail)
        self.code = code
        self.detail = detail
        self.field = field and redact_api_keys(field)
        self.retry_after = retry_after

    def __str__(self) -> str:
        return self.detail

    def to_problem(self) -> Problem:
        """Return the error as the body of an HTTP response."""
        return Problem(
            title=HTTPStatus(self.status).phrase,
            status=self.status,
            code=self.code,
            detail=self.detail,
            field=self.field,
        )


class InvalidRequestError(FireyardError):
    """An argument is missing, malformed or past a limit."""

    status = 400


class AuthenticationError(FireyardError):
    """The API key is missing, unknown or revoked."""

    status = 401


class ForbiddenError(FireyardError):
    """The key's role, the maximum network policy or a file's permissions forbid the action."""

    status = 403


class NotFoundError(FireyardError):
    """The sandbox, file or other resource does not exist, or the key may not see it."""

    status = 404


class RequestTimeoutError(FireyardError):
    """The request's headers or body did not reach the server in time."""

    status = 408


class ConflictError(FireyardError):
    """The resource's current state does not allow the action, or a name is already taken."""

    status = 409


class TooLargeError(FireyardError):
    """A request's body, a command's buffered output or a diff is past its limit."""

    status = 413


class RangeError(FireyardError):
    """A read starts past the end of the file."""

    status = 416


class BuildFailedError(FireyardError):
    """A template build failed or was cancelled."""

    status = 422


class RateLimitError(FireyardError):
    """A rate limit, a quota or a limit on concurrent work was reached."""

    status = 429


class HeadersTooLargeError(FireyardError):
    """The request's URL and headers are past their limit."""

    status = 431


class GuestError(FireyardError):
    """The sandbox's agent restarted, failed or sent an invalid reply, or its disk lost writes."""

    status = 502


class UnavailableError(FireyardError):
    """The platform is unreachable, has no capacity, or has a component that is down."""

    status = 503


class DiskFullError(FireyardError):
    """The sandbox's disk has no free space."""

    status = 507


_BY_STATUS = {kind.status: kind for kind in FireyardError.__subclasses__()}


def error_from_problem(problem: Problem, retry_after: float | None = None) -> FireyardError:
    """Turn a problem document into the exception class for its HTTP status."""
    kind = _BY_STATUS.get(problem.status, FireyardError)
    return kind(problem.code, problem.detail, problem.field, retry_after)
