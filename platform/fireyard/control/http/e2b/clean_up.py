"""The controller that expires the E2B API's own records."""

from fireyard.control.wiring import Services
from fireyard.store.e2b import builds, tokens


async def expire_e2b_records(services: Services) -> None:
    """Delete expired access tokens, and the records of old template builds."""
    await tokens.purge(services.database)
    await builds.purge(services.database, services.settings.build_retention_seconds)
