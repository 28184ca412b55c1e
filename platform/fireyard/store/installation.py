from fireyard.model.sandboxes import DEFAULT_TEMPLATE
from fireyard.model.templates import TemplateVersion
from fireyard.model.tenancy import OPERATOR_ORGANISATION, CreateOrganisation
from fireyard.store.database import Database
from fireyard.store.images import templates
from fireyard.store.tenancy import organisations


async def install_defaults(database: Database, base: TemplateVersion) -> None:
    """What every platform has: its operator, and this release's `base`. Safe to repeat."""
    await templates.add_release(database, base)
    await templates.tag(database, None, DEFAULT_TEMPLATE, base.id)
    operator = CreateOrganisation(name=OPERATOR_ORGANISATION)
    await organisations.create(database, operator, is_operator=True)
