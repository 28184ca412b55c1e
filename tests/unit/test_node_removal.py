"""When a node's set-up ends the node's VMs, against a server that plays Kubernetes."""

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from fireyard.node.__main__ import is_platform_removed
from fireyard.node.settings import NodeSettings
from fireyard.serving.certificates import Issuer, new_private_key


@pytest.mark.parametrize(
    ("control", "set_up", "is_removed"),
    [
        ("404", "deleting", True),
        ("404", "404", True),
        ("present", "deleting", False),  # Somebody deleted only the DaemonSet.
        ("404", "present", False),  # The first deployment has not reached control yet.
        ("403", "404", False),
        ("404", "503", False),
    ],
)
async def test_only_a_confirmed_removal_cleans_the_node(tmp_path, control, set_up, is_removed):
    async def answer(request):
        state = request.match_info["state"]
        metadata = {"deletionTimestamp": "now"} if state == "deleting" else {}
        return web.json_response(
            {"metadata": metadata}, status=int(state) if state.isdigit() else 200
        )

    kubernetes = web.Application()
    kubernetes.router.add_get("/{state}", answer)
    (tmp_path / "token").write_text("token")
    (tmp_path / "ca.crt").write_text(Issuer.new_root("CA", new_private_key()).certificate)
    async with TestServer(kubernetes) as server:
        settings = NodeSettings.model_construct(
            kubernetes_url=f"http://127.0.0.1:{server.port}",
            kubernetes_credentials_dir=tmp_path,
            installed_objects=[f"/{control}", f"/{set_up}"],
        )

        assert await is_platform_removed(settings) == is_removed
