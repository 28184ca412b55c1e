"""Counts in messages."""


def counted(amount: int, noun: str) -> str:
    """Return a count with its noun, such as `1 host` or `1,200 sandboxes`."""
    ending = "" if amount == 1 else "es" if noun.endswith("x") else "s"
    return f"{amount:,} {noun}{ending}"
