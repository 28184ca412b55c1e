"""The error for stored data that cannot be used."""


class DamagedError(Exception):
    """An object is missing, or its content differs from what was written."""

    def __init__(self, key: str, cause: str) -> None:
        super().__init__(f"The object {key} cannot be used: {cause}.")
        self.key = key
        self.cause = cause
