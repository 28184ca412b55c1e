"""Authenticating workers: by a shared token on one machine, or by a pod's token on Kubernetes."""

import hashlib
import secrets
import time
from pathlib import Path
from typing import Protocol

from fireyard.model.errors import AuthenticationError, Code
from fireyard.model.hosts import WORKER_TOKEN_AUDIENCE
from fireyard.serving.kubernetes import Kubernetes

_REVIEW_PATH = "/apis/authentication.k8s.io/v1/tokenreviews"
_NODE_CLAIM = "authentication.kubernetes.io/node-name"
# Otherwise every heartbeat of every host would be a call to Kubernetes.
_REMEMBER_SECONDS = 60


class WorkerIdentity(Protocol):
    """Checks the token that a worker sends to control."""

    async def require(self, token: str, host: str) -> None:
        """Raise unless the holder of `token` may speak as `host`."""

    async def require_worker(self, token: str) -> None:
        """Raise unless `token` is some worker's. Only a request's body names the host."""


class SharedToken:
    """One token, in a file, that every worker of a one-machine platform shares."""

    def __init__(self, file: Path) -> None:
        self._file = file

    async def require(self, token: str, host: str) -> None:
        """Raise unless `token` is the shared token, which may speak as any host."""
        await self.require_worker(token)

    async def require_worker(self, token: str) -> None:
        """Raise unless `token` is the shared token."""
        expected = self._file.read_bytes().strip()
        if not (expected and secrets.compare_digest(token.encode(), expected)):
            raise _not_a_worker()


class ServiceAccountToken:
    """Kubernetes service account tokens, checked with the TokenReview API."""

    def __init__(self, kubernetes: Kubernetes, account: str) -> None:
        self._kubernetes = kubernetes
        self._username = f"system:serviceaccount:{account}"
        # The node, and until when it is remembered, by the token's hash. The oldest comes first.
        self._accepted: dict[bytes, tuple[str, float]] = {}

    async def require(self, token: str, host: str) -> None:
        """Raise unless `token` belongs to a worker pod on the node named `host`."""
        if await self._node_of(token) != host:
            detail = f"This is not the token of host {host[:63]!r}."
            raise AuthenticationError(Code.UNAUTHENTICATED, detail)

    async def require_worker(self, token: str) -> None:
        """Raise unless `token` belongs to a worker pod."""
        await self._node_of(token)

    async def _node_of(self, token: str) -> str:
        accepted, digest = self._accepted, hashlib.sha256(token.encode()).digest()
        while accepted and accepted[oldest := next(iter(accepted))][1] < time.monotonic():
            del accepted[oldest]
        if digest not in accepted:
            if not (token and (node := await self._review(token))):
                raise _not_a_worker()
            accepted[digest] = node, time.monotonic() + _REMEMBER_SECONDS
        return accepted[digest][0]

    async def _review(self, token: str) -> str | None:
        request = {"spec": {"token": token, "audiences": [WORKER_TOKEN_AUDIENCE]}}
        review = (await self._kubernetes.create(_REVIEW_PATH, request))["status"]
        if not review.get("authenticated") or review["user"]["username"] != self._username:
            return None
        return str(review["user"].get("extra", {}).get(_NODE_CLAIM, [""])[0])


def _not_a_worker() -> AuthenticationError:
    return AuthenticationError(Code.UNAUTHENTICATED, "This is not a worker's token.")
