"""The rows that every platform needs before it can serve."""

from fireyard.model.sandboxes import DEFAULT_TEMPLATE
from fireyard.model.templates import TemplateVersion
from fireyard.model.tenancy import OPERATOR_ORGANISATION, CreateOrganisation
from fireyard.store.database import Database
from fireyard.store.images import templates
from fireyard.store.tenancy import organisations


async def install_operator(database: Database) -> str:
    """Add the operator's organisation unless it exists, and return its id."""
    operator = CreateOrganisation(name=OPERATOR_ORGANISATION)
    await organisations.create(database, operator, is_operator=True)
    return str(await database.value("SELECT id FROM organisations WHERE is_operator"))


async def install_defaults(database: Database, template: TemplateVersion) -> None:
    """Add the operator's organisation and this release's `base` template. Safe to repeat."""
    await templates.add_version(database, template)
    await templates.tag(database, None, DEFAULT_TEMPLATE, template.id)
    await install_operator(database)
