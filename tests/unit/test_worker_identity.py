"""Workers' Kubernetes tokens, against a server that answers TokenReview requests."""

from types import SimpleNamespace

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from fireyard.control.workers.identity import ServiceAccountToken
from fireyard.model.errors import AuthenticationError
from fireyard.serving.kubernetes import Kubernetes

ACCOUNTS = {"worker's": "hosts:worker", "gateway's": "hosts:gateway"}


async def test_a_token_is_reviewed_once_and_speaks_only_for_its_node(tmp_path):
    reviewed = []

    async def review(request):
        reviewed.append(token := (await request.json())["spec"]["token"])
        user = {
            "username": f"system:serviceaccount:{ACCOUNTS.get(token)}",
            "extra": {"authentication.kubernetes.io/node-name": ["node-1"]},
        }
        return web.json_response({"status": {"authenticated": token in ACCOUNTS, "user": user}})

    kubernetes = web.Application()
    kubernetes.router.add_post("/apis/authentication.k8s.io/v1/tokenreviews", review)
    (tmp_path / "token").write_text("control's")
    async with TestServer(kubernetes) as server, aiohttp.ClientSession() as session:
        settings = SimpleNamespace(
            kubernetes_url=f"http://127.0.0.1:{server.port}",
            kubernetes_credentials_dir=tmp_path,
        )
        identity = ServiceAccountToken(Kubernetes(settings, session), "hosts:worker")

        await identity.require_worker("worker's")
        await identity.require("worker's", "node-1")
        with pytest.raises(AuthenticationError, match="node-2"):
            await identity.require("worker's", "node-2")
        for token in ("", "made up", "gateway's"):
            with pytest.raises(AuthenticationError):
                await identity.require_worker(token)

    assert reviewed == ["worker's", "made up", "gateway's"]
