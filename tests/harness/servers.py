"""Real servers from conda-forge, and moto, each on loopback."""

import base64
import shutil
import ssl
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from fireyard.serving.certificates import new_private_key
from fireyard.system.programs import log_tail
from harness.platform import free_port
from harness.waiting import eventually
from stand_in.engine import TOKEN
from stand_in.pulumi_tools import TOOLS

_PACKAGES = [
    "etcd=3.4",
    "kubernetes-server=1.34",
    "minio-server=2025.01",
    "opentofu=1.11",
    "terraform-provider-aws=6.46",
]


def conda_prefix():
    return conda_environment(*_PACKAGES)


def kubectl():
    return conda_environment("kubernetes-client=1.34") / "bin/kubectl"


def conda_environment(*packages):
    def install(folder):
        assert shutil.which("micromamba"), "these tests need micromamba; see docs/testing.md"
        create = ["micromamba", "create", "--quiet", "--yes", "--prefix", folder / "env"]
        subprocess.run([*create, "--override-channels", "-c", "conda-forge", *packages], check=True)

    return TOOLS.get("conda", packages, "Installing servers from conda-forge", install) / "env"


@contextmanager
def running(command, log, is_ready, env=None):
    with (
        log.open("wb") as output,
        subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, env=env) as process,
    ):

        def has_started():
            assert process.poll() is None, log_tail(log)
            with suppress(httpx.TransportError, OSError):
                return is_ready()

        try:
            eventually(has_started)
            yield process
        finally:
            process.kill()


def answers(url, **options):
    return lambda: httpx.get(url, trust_env=False, **options).is_success


@dataclass(frozen=True)
class Kubernetes:
    url: str
    ca_file: Path
    api: httpx.Client

    @property
    def ca_data(self):
        return base64.b64encode(self.ca_file.read_bytes()).decode()

    def create(self, manifest, **params):
        version = manifest["apiVersion"]
        root = f"/apis/{version}" if "/" in version else f"/api/{version}"
        (plural,) = [
            found["name"]
            for found in self.api.get(root).json()["resources"]
            if found["kind"] == manifest["kind"] and "/" not in found["name"]
        ]
        namespace = manifest["metadata"].get("namespace")
        path = f"{root}/namespaces/{namespace}/{plural}" if namespace else f"{root}/{plural}"
        return self.api.post(path, json=manifest, params={"fieldValidation": "Strict", **params})


@contextmanager
def kubernetes(folder, address="127.0.0.1", port=None, users=()):
    """kube-apiserver on etcd, with RBAC. It has no nodes or controllers, so nothing runs.

    Each of `users` is a name and a group. Its token is its name.
    """
    programs = conda_prefix() / "bin"
    store, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    port = port or free_port()
    url = f"https://{address}:{port}".removesuffix(":443")
    ca_file = folder / "certificates/apiserver.crt"
    tokens = [f"{name},{name},{name},{group}\n" for name, group in users]
    (folder / "tokens").write_text("".join([f"{TOKEN},admin,1,system:masters\n", *tokens]))
    reconciler = "none" if address == "127.0.0.1" else "lease"  # Loopback cannot be an endpoint.
    signer = new_private_key().private_bytes(
        Encoding.PEM, PrivateFormat.TraditionalOpenSSL, NoEncryption()
    )
    (folder / "signer").write_bytes(signer)
    headers = {"Authorization": f"Bearer {TOKEN}"}
    etcd = [
        *(programs / "etcd", "--data-dir", folder / "etcd", "--listen-peer-urls", peer),
        *("--listen-client-urls", store, "--advertise-client-urls", store),
    ]
    apiserver = [
        *(programs / "kube-apiserver", "--etcd-servers", store, "--cert-dir", ca_file.parent),
        *("--bind-address", address, "--advertise-address", address, "--secure-port", port),
        *(f"--endpoint-reconciler-type={reconciler}", "--service-cluster-ip-range=172.20.0.0/16"),
        *(
            "--token-auth-file",
            folder / "tokens",
            "--authorization-mode=Node,RBAC",
            "--allow-privileged",
        ),
        *("--service-account-issuer", url, "--service-account-key-file", folder / "signer"),
        *("--service-account-signing-key-file", folder / "signer"),
    ]

    def trust():
        return ssl.create_default_context(cafile=ca_file)

    def is_ready():
        return answers(f"{url}/readyz", headers=headers, verify=trust())()

    with ExitStack() as stack:
        stack.enter_context(running(etcd, folder / "etcd.log", answers(f"{store}/health")))
        stack.enter_context(running(apiserver, folder / "apiserver.log", is_ready))
        api = httpx.Client(
            base_url=url, headers=headers, verify=trust(), trust_env=False, timeout=60
        )
        yield Kubernetes(url, ca_file, stack.enter_context(api))
