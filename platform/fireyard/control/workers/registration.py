"""Registering a worker: record its host, and issue its certificates."""

from fireyard.control.secrets.platform_secrets import PlatformSecrets
from fireyard.control.secrets.rotation import Rotation
from fireyard.control.secrets.worker_ca import WorkerCa
from fireyard.control.settings import ControlSettings
from fireyard.model.errors import Code, ForbiddenError, InvalidRequestError
from fireyard.model.hosts import Registration, RegistrationResponse
from fireyard.model.sandboxes import DEFAULT_TEMPLATE
from fireyard.serving.certificates import requested_key
from fireyard.store.database import Database
from fireyard.store.fleet import hosts
from fireyard.store.images import templates


async def register_worker(
    database: Database,
    rotation: Rotation,
    worker_ca: WorkerCa,
    secrets: PlatformSecrets,
    settings: ControlSettings,
    registration: Registration,
) -> RegistrationResponse:
    """Record the host and return its certificates. The worker must already be authenticated."""
    if registration.vmm == "qemu" and not settings.allow_emulation:
        raise ForbiddenError(Code.FORBIDDEN, "This platform runs no VM in software emulation.")
    try:
        key = requested_key(registration.certificate_request)
        gateway_key = requested_key(registration.gateway_certificate_request)
    except ValueError as error:
        detail = f"The registration of host {registration.host} has no PEM certificate request."
        raise InvalidRequestError(Code.INVALID_REQUEST, detail) from error
    await rotation.refresh()
    await hosts.register(database, registration)
    default = await templates.resolve(database, DEFAULT_TEMPLATE)
    egress_ca = secrets.egress_ca
    return RegistrationResponse(
        certificate=worker_ca.issuer.certify(registration.host, key),
        authority=worker_ca.issuer.certificate,
        gateway_certificate=egress_ca.delegate(f"Gateway of {registration.host}", gateway_key),
        guest_authority=secrets.trusted_by_guests,
        guest_authority_has_changed=secrets.egress_ca_has_changed,
        default_release=default.release if default else None,
    )
