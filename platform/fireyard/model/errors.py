"""One exception tree for the servers and the SDK, and its form on the wire (RFC 9457)."""

from enum import StrEnum
from http import HTTPStatus
from typing import ClassVar

from pydantic import BaseModel

from fireyard.model.ids import redact_api_keys

PROBLEM_MEDIA_TYPE = "application/problem+json"


class Code(StrEnum):
    """The stable names of errors. A later release may add to them."""

    INVALID_REQUEST = "invalid_request"
    UNAUTHENTICATED = "unauthenticated"
    FORBIDDEN = "forbidden"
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

    TEMPLATE_NOT_FOUND = "template_not_found"
    INVALID_DOCKERFILE = "invalid_dockerfile"
    IMAGE_UNUSABLE = "image_unusable"
    BUILD_IN_PROGRESS = "build_in_progress"
    BUILD_FAILED = "build_failed"
    VOLUME_NOT_FOUND = "volume_not_found"
    VOLUME_IN_USE = "volume_in_use"
    VOLUME_DATA_LOST = "volume_data_lost"
    SANDBOX_NOT_FOUND = "sandbox_not_found"
    SANDBOX_NOT_RESUMED = "sandbox_not_resumed"
    SANDBOX_FAILED = "sandbox_failed"
    SANDBOX_DELETED = "sandbox_deleted"
    SANDBOX_ASLEEP = "sandbox_asleep"
    SANDBOX_QUARANTINED = "sandbox_quarantined"
    CHECKPOINT_NOT_FOUND = "checkpoint_not_found"
    NO_COMPATIBLE_HOST = "no_compatible_host"
    SNAPSHOT_DAMAGED = "snapshot_damaged"
    RESTORE_FAILED = "restore_failed"
    STORAGE_FAILED = "storage_failed"
    HOST_IS_ALIVE = "host_is_alive"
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
    GATEWAY_UNREACHABLE = "gateway_unreachable"
    CREDENTIAL_NOT_FOUND = "credential_not_found"
    SECRET_UNREADABLE = "secret_unreadable"
    KEYS_UNAVAILABLE = "keys_unavailable"
    PORT_NOT_EXPOSED = "port_not_exposed"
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
    """An RFC 9457 problem document."""

    title: str
    status: int
    code: str
    detail: str
    field: str | None = None


class FireyardError(Exception):
    """Something that Fireyard refused or could not do. `code` is stable; `detail` is for people."""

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
        return Problem(
            title=HTTPStatus(self.status).phrase,
            status=self.status,
            code=self.code,
            detail=self.detail,
            field=self.field,
        )


class InvalidRequestError(FireyardError):
    status = 400


class AuthenticationError(FireyardError):
    status = 401


class ForbiddenError(FireyardError):
    status = 403


class NotFoundError(FireyardError):
    status = 404


class RequestTimeoutError(FireyardError):
    status = 408


class ConflictError(FireyardError):
    status = 409


class TooLargeError(FireyardError):
    status = 413


class RangeError(FireyardError):
    status = 416


class BuildFailedError(FireyardError):
    status = 422


class RateLimitError(FireyardError):
    status = 429


class HeadersTooLargeError(FireyardError):
    status = 431


class GuestError(FireyardError):
    """The sandbox's agent restarted, failed, or said something senseless."""

    status = 502


class UnavailableError(FireyardError):
    status = 503


class DiskFullError(FireyardError):
    status = 507


_BY_STATUS = {kind.status: kind for kind in FireyardError.__subclasses__()}


def error_from_problem(problem: Problem, retry_after: float | None = None) -> FireyardError:
    kind = _BY_STATUS.get(problem.status, FireyardError)
    return kind(problem.code, problem.detail, problem.field, retry_after)
