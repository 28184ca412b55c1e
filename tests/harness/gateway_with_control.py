"""A real gateway and a real control plane, with no VM."""

from fireyard.model.gateway import EgressSettings
from harness.control import ScriptedWorker, running_control
from harness.gateway import HOST, running_gateway, serving_host


class GatewayWithControl:
    """One simulated worker passes control's settings to the gateway, as a real worker does."""

    async def start(self, stack, folder, database_url, app):
        scene, self._stack = self, stack
        self.settings, self.guests = {}, {}

        class Worker(ScriptedWorker):
            async def start_vm(self, vm_id, request):
                await super().start_vm(vm_id, request)
                scene.settings[vm_id] = request.egress
                await scene.attach(vm_id)

            async def answer(self, call, request):
                reply, sandbox_id = (
                    await super().answer(call, request),
                    request.match_info.get("id"),
                )
                if call in ("claim", "set_egress"):
                    scene.settings[sandbox_id] = EgressSettings(**await request.json())
                    await scene.attach(sandbox_id)
                elif call == "remove" and scene.settings.pop(sandbox_id, None):
                    await scene.gateway.detach(sandbox_id)
                return reply

        self.port = await stack.enter_async_context(serving_host(app))
        self.control = await stack.enter_async_context(running_control(folder, database_url))
        self.worker = await self.control.add_worker(kind=Worker)
        self.gateway = await stack.enter_async_context(running_gateway(self.control.url))
        self.hosts = [f"{HOST}:{self.port}"]

    async def attach(self, sandbox_id):
        settings = self.settings[sandbox_id]
        self.guests[sandbox_id] = await self.gateway.attach(sandbox_id, settings, self.port)

    async def restart_gateway(self, control_url=None):
        await self.gateway.detach_all()
        running = running_gateway(control_url or self.control.url)
        self.gateway = await self._stack.enter_async_context(running)
        for sandbox_id in self.settings:
            await self.attach(sandbox_id)

    async def sandbox(self, **options):
        return await self.control.create(**{"network": {"allow": self.hosts}} | options)
