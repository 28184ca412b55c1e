"""The imaginary account as a Pulumi provider plugin, for the real engine to talk to.

It stands in for the AWS provider and for the Kubernetes one, and fails as they do:

- A create or an update that fails is recorded in Pulumi's state with the requested values.
- An update sends only what differs from that state.
- A node group cannot go back to an earlier release.
- An access entry works only some time after it is created.
- The Kubernetes provider tries the cluster once, when it is configured.
"""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import boto3
import grpc
from google.protobuf import empty_pb2, json_format, struct_pb2
from google.rpc import status_pb2
from pulumi.runtime import proto

from stand_in import account
from stand_in.resources import Resource, Resources

# On AWS an access entry takes seconds to work, and a node group takes minutes to create.
_ACCESS_SECONDS = 5
_NODE_GROUP_SECONDS = 6
_DUMMY_KEYS = {"aws_access_key_id": "stand-in", "aws_secret_access_key": "stand-in"}


def _plain(struct):
    return json_format.MessageToDict(struct)


def _struct(values):
    return json_format.ParseDict(values, struct_pb2.Struct())


def _kind_and_name(urn):
    _, _, ancestry, name = urn.split("::", 3)
    return ancestry.rpartition("$")[2], name


def _fail_half_way(context, resource_id, inputs, outputs):
    """Fail as the real provider does once AWS has accepted a request that then does not succeed."""
    status = status_pb2.Status(code=grpc.StatusCode.UNKNOWN.value[0], message="it failed")
    partial = proto.ErrorResourceInitFailed(
        id=resource_id, properties=_struct(outputs), inputs=inputs, reasons=["it failed"]
    )
    status.details.add().Pack(partial)
    context.set_trailing_metadata([("grpc-status-details-bin", status.SerializeToString())])
    context.abort(grpc.StatusCode.UNKNOWN, status.message)


def _has_access(kubeconfig, resources):
    arguments = json.loads(kubeconfig)["users"][0]["user"]["exec"]["args"]
    principal = account.setting("cli_principal")
    if "--role-arn" in arguments:
        principal = arguments[arguments.index("--role-arn") + 1]
    return any(
        found.inputs["principalArn"] == principal
        and found.created_at + _ACCESS_SECONDS < time.time()
        for found in resources.all("AccessPolicyAssociation")
    )


class StandIn(proto.ResourceProviderServicer):
    """With no Diff of its own, the engine compares inputs, and calls any change an update."""

    def __init__(self, resources):
        self._resources = resources
        self._choosing_an_id = threading.Lock()
        self._is_cluster_unreachable = False

    def GetPluginInfo(self, request, context):
        return proto.PluginInfo()

    def Configure(self, request, context):
        if kubeconfig := _plain(request.args).get("kubeconfig"):
            self._is_cluster_unreachable = not _has_access(kubeconfig, self._resources)
        return proto.ConfigureResponse(supportsPreview=False)

    def Invoke(self, request, context):
        found = account.look_up(request.tok, _plain(request.args), self._resources.all)
        return proto.InvokeResponse(**{"return": _struct(found)})

    def Check(self, request, context):
        return proto.CheckResponse(inputs=request.news)

    def Diff(self, request, context):
        return proto.DiffResponse()

    def Create(self, request, context):
        if self._is_cluster_unreachable:
            context.abort(grpc.StatusCode.UNKNOWN, "configured Kubernetes cluster is unreachable")
        kind, name = _kind_and_name(request.urn)
        inputs = _plain(request.properties)
        made, outputs = account.create(kind, name, inputs)
        if kind.endswith(":SecretVersion") and (url := account.setting("secrets_manager")):
            # The mock finds a secret by the name at the end of an ARN.
            client = boto3.client("secretsmanager", "us-east-1", endpoint_url=url, **_DUMMY_KEYS)
            client.create_secret(Name=inputs["secretId"], SecretString=inputs["secretString"])
        if kind.endswith(":NodeGroup"):
            time.sleep(_NODE_GROUP_SECONDS)
        is_failing = kind == account.setting("failing")
        if is_failing:
            outputs |= {"status": "CREATE_FAILED", "outputResources": []}
        with self._choosing_an_id:
            while self._resources.find(kind, made):
                made += "-2"
            self._resources.put(Resource(kind, name, made, inputs, outputs, time.time()))
        if is_failing:
            _fail_half_way(context, made, request.properties, outputs)
        return proto.CreateResponse(id=made, properties=_struct(outputs))

    def Read(self, request, context):
        found = self._resources.find(_kind_and_name(request.urn)[0], request.id)
        if found is None:
            return proto.ReadResponse()
        return proto.ReadResponse(
            id=found.id, inputs=_struct(found.inputs), properties=_struct(found.outputs)
        )

    def Update(self, request, context):
        kind, name = _kind_and_name(request.urn)
        inputs, recorded = _plain(request.news), _plain(request.olds)
        if inputs == _plain(request.old_inputs):
            return proto.UpdateResponse(properties=request.olds)
        if kind.endswith(":NodeGroup") and inputs["releaseVersion"] < recorded["releaseVersion"]:
            context.abort(grpc.StatusCode.UNKNOWN, "You cannot roll back a node group")
        _, outputs = account.create(kind, name, inputs, recorded)
        if recorded.get("status") == "CREATE_FAILED":  # No update repairs a failed creation.
            outputs["status"] = recorded["status"]
        if kind == account.setting("failing"):
            _fail_half_way(context, request.id, request.news, outputs)
        found = self._resources.find(kind, request.id)
        found.inputs, found.outputs = inputs, outputs
        self._resources.put(found)
        return proto.UpdateResponse(properties=_struct(outputs))

    def Delete(self, request, context):
        self._resources.remove(_kind_and_name(request.urn)[0], request.id)
        return empty_pb2.Empty()

    def Cancel(self, request, context):
        return empty_pb2.Empty()


if __name__ == "__main__":
    server = grpc.server(ThreadPoolExecutor(8))
    proto.add_ResourceProviderServicer_to_server(StandIn(Resources.of_this_run()), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(port, flush=True)
    server.wait_for_termination()
