from fireyard.model.sandboxes import DEFAULT_TEMPLATE
from fireyard.model.templates import Release
from fireyard.model.tenancy import OPERATOR_ORGANISATION, CreateOrganisation
from fireyard.store import organisations, templates
from fireyard.store.database import Database


async def install_defaults(database: Database, base: Release) -> None:
    """What every platform has: its operator, and this release's `base`. Safe to repeat."""
    await templates.add_release(database, base)
    await templates.tag(database, None, DEFAULT_TEMPLATE, base.id)
    operator = CreateOrganisation(name=OPERATOR_ORGANISATION)
    await organisations.create(database, operator, is_operator=True)
