"""A client for the Kubernetes API, from inside a pod."""

import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any

import aiohttp

from fireyard.model.errors import Code, UnavailableError
from fireyard.serving.settings import Settings

KubernetesObject = dict[str, Any]

_CALL_SECONDS = 10


class KubernetesSettings(Settings):
    """Where a pod finds the Kubernetes API, and its own service account's credentials."""

    kubernetes_url: str = "https://kubernetes.default.svc"
    kubernetes_credentials_dir: Path = Path("/var/run/secrets/kubernetes.io/serviceaccount")


class Kubernetes:
    """Calls the API as the pod's service account. A failed call raises `UnavailableError`."""

    def __init__(self, settings: KubernetesSettings, session: aiohttp.ClientSession) -> None:
        self._settings = settings
        self._session = session

    async def find(self, path: str) -> KubernetesObject | None:
        """Return the object at `path`, or None if there is no such object."""
        return await self._call("GET", path, may_be_missing=True) or None

    async def list(self, path: str, labels: str) -> list[KubernetesObject]:
        """Return the objects of a collection that match a label selector."""
        return list((await self._call("GET", path, params={"labelSelector": labels}))["items"])

    async def create(self, path: str, body: KubernetesObject) -> KubernetesObject:
        """Add an object to a collection, and return the object as Kubernetes stored it."""
        return await self._call("POST", path, json=body)

    async def delete(self, path: str) -> None:
        """Delete the object at `path`, if it exists."""
        await self._call("DELETE", path, may_be_missing=True)

    async def _call(
        self, method: str, path: str, may_be_missing: bool = False, **options: Any
    ) -> KubernetesObject:
        try:
            # Kubelet replaces the token from time to time.
            token = (self._settings.kubernetes_credentials_dir / "token").read_text().strip()
            headers = {"Authorization": f"Bearer {token}"}
            url = self._settings.kubernetes_url + path
            async with self._session.request(method, url, headers=headers, **options) as response:
                if may_be_missing and response.status == HTTPStatus.NOT_FOUND:
                    return {}
                response.raise_for_status()
                return dict(await response.json())
        except (aiohttp.ClientError, OSError) as error:
            detail = f"The Kubernetes call {method} {path} failed: {error}"
            raise UnavailableError(Code.INTERNAL, detail) from error


@asynccontextmanager
async def open_kubernetes(settings: KubernetesSettings) -> AsyncIterator[Kubernetes]:
    """Yield a client that trusts only the cluster's CA."""
    tls = ssl.create_default_context(cafile=settings.kubernetes_credentials_dir / "ca.crt")
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(ssl=tls), timeout=aiohttp.ClientTimeout(_CALL_SECONDS)
    ) as session:
        yield Kubernetes(settings, session)
