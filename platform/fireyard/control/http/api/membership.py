"""The routes by which a worker joins, and stays listed."""

from fastapi import APIRouter

from fireyard.control.http.shared.dependencies import Bearer, TheServices
from fireyard.control.sandboxes.inventory import answer_heartbeat
from fireyard.model.errors import (
    Code,
    ForbiddenError,
    InvalidRequestError,
)
from fireyard.model.hosts import (
    HEARTBEAT_PATH,
    REGISTER_PATH,
    Heartbeat,
    HeartbeatResponse,
    Registration,
    RegistrationResponse,
)
from fireyard.model.sandboxes import DEFAULT_TEMPLATE
from fireyard.serving.certificates import requested_key
from fireyard.store.fleet import hosts
from fireyard.store.images import templates

for_workers = APIRouter(include_in_schema=False)


@for_workers.post(REGISTER_PATH)
async def register(
    services: TheServices, bearer: Bearer, registration: Registration
) -> RegistrationResponse:
    await services.worker_identity.require(bearer.credentials if bearer else "", registration.host)
    if registration.vmm == "qemu" and not services.settings.allow_emulation:
        raise ForbiddenError(Code.FORBIDDEN, "This platform runs no VM in software emulation.")
    try:
        key = requested_key(registration.certificate_request)
        gateway_key = requested_key(registration.gateway_certificate_request)
    except ValueError as error:
        raise InvalidRequestError(
            Code.INVALID_REQUEST, "It has no PEM certificate request."
        ) from error
    await services.rotation.refresh()
    await hosts.register(services.database, registration)
    default = await templates.resolve(services.database, DEFAULT_TEMPLATE)
    for_link, for_guests = services.worker_ca.issuer, services.secrets.guest_authority
    return RegistrationResponse(
        certificate=for_link.certify(registration.host, key),
        authority=for_link.certificate,
        gateway_certificate=for_guests.delegate(f"Gateway of {registration.host}", gateway_key),
        guest_authority=services.secrets.trusted_by_guests,
        guest_authority_has_changed=services.secrets.guest_authority_has_changed,
        default_release=default.release if default else None,
    )


@for_workers.post(HEARTBEAT_PATH)
async def heartbeat(
    services: TheServices, bearer: Bearer, heartbeat: Heartbeat
) -> HeartbeatResponse:
    await services.worker_identity.require(bearer.credentials if bearer else "", heartbeat.host)
    are_outdated = await services.rotation.finds_outdated(heartbeat)
    orders = await answer_heartbeat(services.database, services.executor, heartbeat)
    wait = services.heartbeat_interval.hear(heartbeat.host)
    return orders.model_copy(
        update={"authorities_are_outdated": are_outdated, "wait_seconds": wait}
    )
