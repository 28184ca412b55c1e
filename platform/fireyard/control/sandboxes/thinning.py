"""Which old steps keep their snapshots. docs/guides/history.md states the same policy."""

# Up to this many steps back, every step whose number is a multiple of that is kept.
_TIERS = ((200, 1), (2000, 10))
_OLDEST_INTERVAL = 100


def steps_to_thin(stored: list[int]) -> list[int]:
    """Return which of a sandbox's stored steps, given in order, are no longer kept."""

    def is_kept(step: int) -> bool:
        age = stored[-1] - step
        return step % next((each for back, each in _TIERS if age < back), _OLDEST_INTERVAL) == 0

    return [step for step in stored if not is_kept(step)]
