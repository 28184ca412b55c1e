"""Every resource that the program declares, found with no engine, and so in a few seconds."""

import asyncio
import json
import sys

import pulumi
from pulumi.runtime import rpc
from pulumi.runtime.stack import wait_for_rpcs

from infra.stack import deploy
from stand_in import account
from stand_in.settings import stand_in_for_rds_trust_store


def _revealed(value):
    if isinstance(value, dict):
        if rpc.is_rpc_secret(value):
            return _revealed(value["value"])
        return {key: _revealed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_revealed(item) for item in value]
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value.path if isinstance(value, pulumi.FileAsset) else value


class Recorder(pulumi.runtime.Mocks):
    def __init__(self):
        self.resources = []

    def new_resource(self, args):
        if not args.custom or args.typ.startswith("pulumi:"):
            return args.name, {}
        inputs = _revealed(args.inputs)
        made, outputs = account.create(args.typ, args.name, inputs)
        self.resources.append(
            {"type": args.typ, "name": args.name, "inputs": inputs, "outputs": outputs}
        )
        return made, outputs

    def call(self, args):
        return account.look_up(args.token, args.args)


def main():
    request = json.load(sys.stdin)
    recorder = Recorder()
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    pulumi.runtime.set_mocks(recorder, "fireyard", request["stack"])
    pulumi.runtime.set_all_config(request["config"])
    stand_in_for_rds_trust_store()
    try:
        deploy()
        error = None
    except pulumi.RunError as refusal:
        error = str(refusal)
    loop.run_until_complete(wait_for_rpcs())
    json.dump({"resources": recorder.resources, "error": error}, sys.stdout)


if __name__ == "__main__":
    main()
