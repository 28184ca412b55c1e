"""The Secrets that the platform's pods read."""

import base64
from collections.abc import Mapping
from dataclasses import dataclass

import pulumi
import pulumi_kubernetes as kubernetes

from infra.component import Component
from infra.k8s.containers import FromSecret, PodSettings, secret_folder
from infra.k8s.names import SECRET_LABEL, Names
from infra.private_certificate import issue_private_certificate


class Secret:
    """A Secret. A change creates a Secret with a new name, which replaces the pods that read it."""

    def __init__(
        self,
        owner: Component,
        name: str,
        namespace: str,
        values: Mapping[str, pulumi.Input[str]],
        is_random: bool = False,
        kind: str | None = None,
    ) -> None:
        """With `is_random`, each run makes new values, and those of the first run are kept."""
        self._secret = kubernetes.core.v1.Secret(
            name,
            metadata={"namespace": namespace, "labels": {SECRET_LABEL: name}},
            type=kind,
            data={key: pulumi.Output.secret(text).apply(encode) for key, text in values.items()},
            opts=owner.child(ignore_changes=["data"] if is_random else None),
        )
        self.name = self._secret.metadata.apply(lambda metadata: str(metadata.name))

    def __getitem__(self, key: str) -> FromSecret:
        return FromSecret(self.name, key)

    def value_of(self, key: str) -> pulumi.Output[str]:
        """Return the value that is stored under a key."""
        return self._secret.data.apply(lambda data: base64.b64decode(data[key]).decode())


def encode(text: str) -> str:
    """Return text as a Secret's `data` holds it."""
    return base64.b64encode(text.encode()).decode()


def add_trust(
    owner: Component, name: str, namespace: str, certificates: pulumi.Input[str], variable: str
) -> PodSettings:
    """Declare a Secret of CA certificates. In a pod with these settings, `variable` is its path."""
    secret = Secret(owner, f"{name}-{namespace}", namespace, {"ca.crt": certificates})
    return PodSettings({variable: f"{secret_folder(name)}/ca.crt"}, {name: secret.name})


@dataclass(frozen=True)
class ControlTls:
    """The settings with which the control plane serves TLS, and with which its clients trust it."""

    ca_certificate: pulumi.Output[str]
    for_control: PodSettings
    for_hosts: PodSettings
    for_jobs: PodSettings


def add_control_tls(owner: Component, names: Names) -> ControlTls:
    """Declare the control plane's certificate, and a copy of its CA in each namespace."""
    issued = issue_private_certificate(names.control_host, "Fireyard control plane")
    files = {
        "tls.crt": issued.certificate,
        "tls.key": issued.private_key,
        "ca.crt": issued.ca_certificate,
    }
    secret = Secret(owner, "control-tls", names.namespace, files, is_random=True)
    ca = secret.value_of("ca.crt")
    return ControlTls(
        ca_certificate=pulumi.Output.unsecret(ca),
        for_control=PodSettings({"FIREYARD_TLS_DIR": secret_folder("tls")}, {"tls": secret.name}),
        for_hosts=add_trust(
            owner, "control-ca", names.host_namespace, ca, "FIREYARD_CONTROL_CA_FILE"
        ),
        for_jobs=add_trust(owner, "control-ca", names.namespace, ca, "SSL_CERT_FILE"),
    )
