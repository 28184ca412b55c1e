"""The checks that reject bad settings, or an incomplete data folder, before anything is changed."""

from fireyard.local.layout import DataDir, LocalConfig
from fireyard.local.postgres import Postgres
from fireyard.local.server_certificate import (
    ServerCertificate,
    describe_weaknesses,
    read_certificate,
)
from fireyard.local.settings import LocalSettings
from fireyard.model.local_hosts import MAX_WORKERS
from fireyard.model.sandboxes import VmmName
from fireyard.system.programs import HostError


def check_settings(data: DataDir, settings: LocalSettings) -> list[str]:
    """Raise HostError if this platform cannot use the settings. Return any warnings."""
    if previous := data.read_config():
        _require_same_storage(data, previous, settings)
    public, certificate = settings.public_access(), read_own_certificate(settings)
    find_required_vmm(data, settings)
    return describe_weaknesses(certificate, public) if certificate and public else []


def read_own_certificate(settings: LocalSettings) -> ServerCertificate | None:
    """Return the operator's certificate, if the settings name a certificate."""
    if not (settings.tls_cert or settings.tls_key):
        return None
    public = settings.public_access()
    if not (settings.tls_cert and settings.tls_key and public and public.listener):
        raise HostError(
            "Your own certificate needs all of --tls-cert, --tls-key and --listen "
            "(FIREYARD_TLS_CERT, FIREYARD_TLS_KEY and FIREYARD_LISTEN)."
        )
    certificate = read_certificate(settings.tls_cert, settings.tls_key)
    if certificate.find_uncovered([public.host]):
        raise HostError(
            f"The certificate in {settings.tls_cert} does not cover {public.host}, so every client "
            "would reject the certificate. Set --public-url (FIREYARD_PUBLIC_URL) to one of the "
            "certificate's subject alternative names."
        )
    return certificate


def find_required_vmm(data: DataDir, settings: LocalSettings) -> VmmName | None:
    """Return the VMM that the settings name or that existing VMs need, or None for `auto`."""
    requested = None if settings.vmm == "auto" else settings.vmm
    previous = data.read_config()
    if previous is None or not any(map(data.has_vms, range(1, MAX_WORKERS + 1))):
        return requested
    if requested not in (None, previous.vmm):
        raise HostError(
            f"There are sandboxes that only {previous.vmm} can run. Run "
            f"`fireyard up --vmm {previous.vmm}`, and delete those sandboxes first."
        )
    if previous.vmm == "qemu" and requested is None and not settings.may_fall_back_to_qemu():
        raise HostError(
            "This platform's VMs run in QEMU, which is not a security boundary. To serve other "
            "machines anyway, set --vmm (FIREYARD_VMM) to qemu."
        )
    return previous.vmm


def require_complete_data(data: DataDir, settings: LocalSettings) -> None:
    """Raise HostError if a platform that has run has lost its own database or its master key."""
    if not (settings.database_url or Postgres(data).exists()):
        require_no_earlier_data(data, f"The database is missing from {data.root / 'postgres'}")
    if data.read_config() and not data.master_key.exists():
        raise HostError(
            f"{data.master_key} is missing, and the database's secrets cannot be decrypted without "
            "that key. Copy the file from a backup, then run `fireyard up` again."
        )


def require_no_earlier_data(data: DataDir, problem: str) -> None:
    """Raise HostError if a new database would abandon data. `problem` begins the message."""
    found = [path.name for path in (data.config_file, data.master_key) if path.exists()]
    if any(data.objects.glob("*")):
        found.append(f"{data.objects.name}/")
    if found:
        raise HostError(
            f"{problem}, but {data.root} holds other data of a platform: {', '.join(found)}. "
            "A new database would know nothing of that data, so the platform was not started. "
            "Put the database back, or run `fireyard backup restore`. To start an empty platform, "
            "use another --data-dir."
        )


def _require_same_storage(data: DataDir, previous: LocalConfig, settings: LocalSettings) -> None:
    """Reject settings that would separate the platform from its objects or its database."""
    if settings.object_store != previous.bucket:
        advice = (
            f"Set it to {previous.bucket}, then run `fireyard up` again."
            if previous.bucket
            else "Remove it from the environment, then run `fireyard up` again."
        )
        raise HostError(
            f"This platform's objects are in {previous.bucket or data.objects}, so "
            f"FIREYARD_OBJECT_STORE cannot change. {advice}"
        )
    if previous.database_url and not settings.database_url and not Postgres(data).exists():
        raise HostError(
            "FIREYARD_DATABASE_URL cannot be unset, because this platform has no database of its "
            "own. Set it to the database that holds the platform's data."
        )
