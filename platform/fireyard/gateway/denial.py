"""The error that denies a guest's connection, request or DNS query."""

from http import HTTPStatus


class DenialError(Exception):
    """The gateway will not carry this traffic. `rule` is the reason, for guest and journal."""

    def __init__(
        self, rule: str, status: int = HTTPStatus.FORBIDDEN, retry_after: float | None = None
    ) -> None:
        super().__init__(rule)
        self.rule = rule
        self.status = status
        self.retry_after = retry_after

    def explain(self, host: object, port: int) -> bytes:
        """Return the reason as one line of printable ASCII, safe in a status line or header."""
        text = f"Fireyard refused {host}:{port}: {self.rule}."
        return "".join(char if " " <= char <= "~" else "?" for char in text).encode()
