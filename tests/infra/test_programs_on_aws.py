"""The programs' AWS paths: on a real S3-compatible server, and moto for Secrets Manager."""

import ast
import hashlib
import io
import json
import os
import sys
import uuid
from fnmatch import fnmatchcase

import boto3
import httpx
import pytest
from botocore import xform_name
from botocore.client import BaseClient

from fireyard import InvalidRequestError, UnavailableError
from fireyard.control.cloud.aws import AutoScaling
from fireyard.control.migration import run_migration
from fireyard.control.secrets.vault import Vault
from fireyard.control.settings import ControlSettings, MigrationSettings
from fireyard.images.cache import BuildCache, default_cache_dir
from fireyard.images.template import base_template
from fireyard.model.credentials import SecretReference
from fireyard.model.ids import new_api_key
from fireyard.model.storage import own_key
from fireyard.objects import open_object_store, put_if_absent
from fireyard.store.database import open_database
from fireyard.store.schema import is_migrated
from fireyard.store.tenancy import keys
from harness import servers
from harness.autoscaling import mock_aws
from harness.bucket import CREDENTIALS, minio
from harness.platform import REPOSITORY, free_port
from harness.stacks import shape
from stand_in.account import ACCOUNT

# The IAM action behind each S3 call whose name differs, and the key use that S3 makes for it.
ACTIONS = {"HeadObject": "GetObject", "ListObjectsV2": "ListBucket"} | dict.fromkeys(
    ("CreateMultipartUpload", "UploadPart", "CompleteMultipartUpload"), "PutObject"
)
KEY_USES = {"GetObject": "Decrypt", "GetSecretValue": "Decrypt", "PutObject": "GenerateDataKey"}
# boto3's own transfers, by the call that shows that a test exercised them.
TRANSFERS = {"upload_fileobj": "upload_part"}
SOURCES = set((REPOSITORY / "platform").rglob("*.py"))
FLEET_SOURCES = {path for path in SOURCES if path.parent.name == "cloud"}
EXPIRY_SOURCES = {path for path in FLEET_SOURCES if path.stem == "expire_images"}


@pytest.fixture(scope="module")
def aws(tmp_path_factory):
    folder = tmp_path_factory.mktemp("aws")
    moto = free_port()
    mock = [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", moto]
    with (
        minio(folder) as s3,
        servers.running(
            mock, folder / "moto.log", servers.answers(f"http://127.0.0.1:{moto}/moto-api/")
        ),
        pytest.MonkeyPatch.context() as patch,
    ):
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        endpoints = {"AWS_ENDPOINT_URL": moto, "AWS_ENDPOINT_URL_S3": s3}
        for name, port in endpoints.items():
            patch.setenv(name, f"http://127.0.0.1:{port}")
        for name, value in CREDENTIALS.items():
            patch.setenv(name, value)
        yield boto3.Session()


@pytest.fixture
def database(platform, aws):
    """A database that demands a password, as RDS does, and the secret that holds it."""
    name = f"deployed_{os.urandom(4).hex()}"
    rules = platform.data_dir / "postgres/data/pg_hba.conf"
    rules.write_text(f"local {name} all scram-sha-256\n{rules.read_text()}")
    for statement in (
        f"CREATE ROLE {name} LOGIN CREATEROLE",
        f"CREATE DATABASE {name} OWNER {name}",
        "SELECT pg_reload_conf()",
    ):
        platform.sql(statement)
    secrets = aws.client("secretsmanager")
    secret_arn = secrets.create_secret(Name=name)["ARN"]

    def rotate(password):
        platform.sql(f"ALTER ROLE {name} PASSWORD '{password}'")
        secrets.put_secret_value(
            SecretId=secret_arn, SecretString=json.dumps({"password": password})
        )

    rotate("first/p@ss:#%")
    return f"postgresql://{name}@/{name}?host=/run/{platform.name}", secret_arn, rotate


@pytest.fixture
def template():
    return base_template(BuildCache(default_cache_dir()))


def migration(database, bucket, template, **more):
    return MigrationSettings(
        **more,
        database_url=database[0],
        database_secret_arn=database[1],
        object_store=f"s3://{bucket}",
        base_template_dir=template.disk.parent,
        operator_key=new_api_key(),
        smoke_key=new_api_key(),
    )


@pytest.mark.slow
async def test_the_database_is_reached_through_a_rotation_of_its_password(database):
    url, secret_arn, rotate = database
    async with open_database(url) as without_password:
        with pytest.raises(UnavailableError):
            await without_password.value("SELECT 1")

    async with open_database(url, secret_arn) as pool, pool.connection() as old:
        rotate("second")

        assert await pool.value("SELECT pg_backend_pid()") != old.get_server_pid()


@pytest.mark.slow
async def test_a_repeated_migration_changes_nothing_and_revives_no_key(aws, database, template):
    aws.client("s3").create_bucket(Bucket="repeated")
    settings = migration(database, "repeated", template)
    await run_migration(settings)
    async with open_database(*database[:2]) as pool:
        operator = await keys.authenticate(pool, settings.operator_key.get_secret_value())
        assert operator.is_operator
        await keys.revoke(pool, operator.id)

        await run_migration(settings)

        assert await keys.authenticate(pool, settings.operator_key.get_secret_value()) is None
        assert await keys.authenticate(pool, settings.smoke_key.get_secret_value())
        assert await pool.value("SELECT count(*) FROM api_keys") == 2


async def test_the_migration_gives_control_a_role_with_its_own_password(aws, database, template):
    aws.client("s3").create_bucket(Bucket="roles")
    role = f"control_{os.urandom(4).hex()}"
    login = {"control_database_role": role, "control_database_password": "right"}
    await run_migration(migration(database, "roles", template, **login))
    address = database[0].partition("@")[2]

    async with open_database(f"postgresql://{role}:right@{address}") as pool:
        assert await is_migrated(pool)
    async with open_database(f"postgresql://{role}:wrong@{address}") as pool:
        with pytest.raises(UnavailableError):
            await is_migrated(pool)


def test_the_expiry_job_may_make_its_calls_and_no_others(aws):
    allowed = {xform_name(action.partition(":")[2]) for action, _ in grants("image-expiry")}

    assert allowed == aws_calls_in(EXPIRY_SOURCES, aws)


def test_a_link_gives_access_to_one_object_and_one_content(aws):
    aws.client("s3").create_bucket(Bucket="links")
    objects = open_object_store("s3://links")
    objects.put("packs/other", io.BytesIO(b"other"))
    write = objects.link_to_write("packs/own", hashlib.sha256(b"right").hexdigest(), 5)
    read = objects.link_to_read("packs/own")
    wrong_sum = objects.link_to_write("packs/own", hashlib.sha256(b"wrong").hexdigest(), 5).headers

    with httpx.Client(trust_env=False) as http:
        assert http.put(write.url, headers=write.headers, content=b"right").is_success
        assert http.get(read.url, headers={"Range": "bytes=1-2"}).content == b"ig"
        for refused in (
            http.put(write.url, headers=write.headers, content=b"wrong"),
            http.put(write.url, headers=wrong_sum, content=b"wrong"),
            http.put(write.url, content=b"wrong"),
            http.put(write.url.replace("/own", "/other"), headers=write.headers, content=b"right"),
            http.get(read.url.replace("/own", "/other")),
            http.put(read.url, content=b"wrong"),
            http.delete(read.url),
        ):
            assert refused.is_client_error, refused.request
    assert [objects.open(key).read() for key in objects.list("packs/")] == [b"other", b"right"]


def vault_on(aws, prefix):
    key = aws.client("kms").create_key()["KeyMetadata"]["Arn"]
    settings = ControlSettings(
        database_url="",
        object_store="",
        worker_service_account="",
        master_key_arn=key,
        secrets_prefix=prefix,
    )
    return Vault(settings)


async def test_a_value_sealed_with_kms_opens_only_for_its_own_credential(aws):
    vault = vault_on(aws, None)

    sealed = await vault.encrypt("one", "the value")

    assert await vault.decrypt("one", sealed) == "the value"
    with pytest.raises(UnavailableError):
        await vault.decrypt("another", sealed)


async def test_a_reference_reads_the_latest_value_and_only_in_its_organisations_folder(aws):
    vault, secrets = vault_on(aws, "fireyard/test"), aws.client("secretsmanager")
    name = "fireyard/test/acme/service"
    arn = secrets.create_secret(Name=name, SecretString='{"token": "first"}')["ARN"]

    assert await vault.read_external("acme", SecretReference(id=arn, key="token")) == "first"
    secrets.put_secret_value(SecretId=arn, SecretString="second\r\n")
    assert await vault.read_external("acme", SecretReference(id=name)) == "second"
    for organisation, reference, cause in (
        ("ac", SecretReference(id=name), "must begin with fireyard/test/ac/"),
        ("other", SecretReference(id=arn), "must begin with"),
        ("acme", SecretReference(id=f"{name}-not"), "does not exist"),
        ("acme", SecretReference(id=name, key="token"), "not a JSON object"),
    ):
        with pytest.raises(InvalidRequestError, match=cause):
            await vault.read_external(organisation, reference)


def grants(program):
    policy = json.loads(shape("prod").one("RolePolicy", f"{program}-permissions").inputs["policy"])
    for statement in policy["Statement"]:
        resources = statement["Resource"]
        for resource in [resources] if isinstance(resources, str) else resources:
            yield from ((action, resource) for action in statement["Action"])


def is_allowed(program, action, resource):
    return any(
        action == allowed and fnmatchcase(resource, pattern) for allowed, pattern in grants(program)
    )


def scaling_group_arn(name):
    groups = f"arn:aws:autoscaling:us-east-1:{ACCOUNT}:autoScalingGroup"
    return f"{groups}:{uuid.uuid4()}:autoScalingGroupName/{name}"


async def test_control_may_make_the_fleets_calls_and_no_others_and_change_only_its_groups(
    tmp_path, monkeypatch
):
    name = shape("prod").one("Group").outputs["name"]
    with mock_aws(tmp_path) as mock:
        for variable, value in mock.environment.items():
            monkeypatch.setenv(variable, value)
        settings = mock.create_group(scaling_group=name, spot=True)
        cloud = AutoScaling([settings])
        (group,) = await cloud.list_groups()
        await cloud.resize(group, 2)
        for change in (cloud.terminate, cloud.extend_hook, cloud.complete_hook):
            await change(group, group.instances[0])
        in_the_source = aws_calls_in(FLEET_SOURCES - EXPIRY_SOURCES, boto3.Session())

    assert in_the_source == {xform_name(call.operation) for call in mock.calls}, "untested above"
    made = {f"{call.service}:{call.operation}" for call in mock.calls}
    assert made == {it for it, _ in grants("control") if it.startswith(("ec2:", "autoscaling:"))}
    for action in made:
        if ":Describe" in action:
            assert is_allowed("control", action, "*")
        else:
            assert is_allowed("control", action, scaling_group_arn(name))
            assert not is_allowed("control", action, scaling_group_arn(f"{name}-2"))


async def test_each_aws_call_that_a_program_makes_is_allowed_by_its_role(
    aws, database, template, monkeypatch
):
    stack = shape("prod")
    bucket = stack.one("Bucket", "fireyard-objects").outputs["bucket"]
    secrets = {
        "migrate": stack.one("Instance").outputs["masterUserSecrets"][0]["secretArn"],
        "control": stack.one("Secret", "fireyard-control-database").outputs["arn"],
    }
    aws.client("s3").create_bucket(Bucket=bucket)
    key, reference = stack.one("Key").outputs["arn"], SecretReference(id="fireyard/prod/acme/a")
    aws.client("secretsmanager").create_secret(Name=reference.id, SecretString="a-value")
    vault = vault_on(aws, "fireyard/prod")
    calls, program, real_call = set(), None, BaseClient._make_api_call

    def recording(client, operation, arguments):
        if "KeyId" in arguments:
            assert list(arguments["EncryptionContext"]) == ["fireyard"], "the role's condition"
            resource = key
        elif arguments.get("SecretId") == reference.id:
            resource = f"arn:aws:secretsmanager:us-east-1:{ACCOUNT}:secret:{reference.id}-AbCdEf"
        else:
            resource = (
                secrets[program]
                if "SecretId" in arguments
                else "/".join(
                    filter(None, [f"arn:aws:s3:::{arguments['Bucket']}", arguments.get("Key")])
                )
            )
        calls.add((program, client.meta.service_model.service_name, operation, resource))
        return real_call(client, operation, arguments)

    monkeypatch.setattr(BaseClient, "_make_api_call", recording)
    program = "migrate"
    await run_migration(migration(database, bucket, template))
    program = "control"
    async with open_database(*database[:2]) as pool:
        await pool.value("SELECT 1")
    await vault.decrypt(
        "id", await vault.encrypt("id", await vault.read_external("acme", reference))
    )
    objects = open_object_store(f"s3://{bucket}")
    # Control signs workers' links, so its role needs whatever a worker does with one.
    for name in ("packs/v2/a/b", own_key("upload", "a")):
        put_if_absent(objects, name, template.disk)
        objects.open(name).close()
        objects.delete(name)
    objects.list("packs/v2/a/")
    for name in (own_key(kind, "a") for kind in ("snapshot", "base", "volume", "disk")):
        with pytest.raises(FileNotFoundError):
            objects.open(name)
        objects.delete(name)

    assert {call[0] for call in calls} == {"migrate", "control"}
    for caller, service, operation, resource in calls:
        action = ACTIONS.get(operation, operation)
        assert is_allowed(caller, f"{service}:{action}", resource), (caller, operation)
        assert action in ("DeleteObject", "ListBucket") or is_allowed(
            caller, f"kms:{KEY_USES.get(action, action)}", key
        )
    identities = stack.all("PodIdentityAssociation")
    assert "worker" not in [identity.inputs["serviceAccount"] for identity in identities]
    assert not is_allowed("control", "s3:PutObject", f"arn:aws:s3:::{bucket}/volumes/v1/a")
    in_the_source = aws_calls_in(SOURCES - FLEET_SOURCES, aws)
    assert in_the_source <= {xform_name(call[2]) for call in calls}, "untested above"


def aws_calls_in(paths, aws):
    names, services = set(), set()
    for path in paths:
        if "import boto3" in (source := path.read_text()):
            for node in ast.walk(ast.parse(source)):
                if isinstance(node, ast.Attribute):
                    names.add(TRANSFERS.get(node.attr, node.attr))
                if isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "client":
                    services.add(node.args[0].value)
    assert services
    return names & {name for s in services for name in aws.client(s).meta.method_to_api_mapping}


def test_a_deployed_control_refuses_a_worker_that_emulates(platform, tmp_path):
    port = free_port()
    settings = {
        "FIREYARD_DATABASE_URL": f"postgresql://postgres@/postgres?host=/run/{platform.name}",
        "FIREYARD_WORKER_TOKEN_FILE": str(platform.data_dir / "worker-token"),
        "FIREYARD_MASTER_KEY_FILE": str(platform.data_dir / "master-key"),
        "FIREYARD_OBJECT_STORE": str(tmp_path),
        "FIREYARD_PORT": str(port),
    }
    url = f"http://127.0.0.1:{port}"
    fields = {
        "host": "a",
        "url": "",
        "certificate_request": "",
        "gateway_certificate_request": "",
        "vmm_version": "",
        "worker_release": "",
        "loads": {},
    }
    registration = fields | {"vmm": "qemu", "memory_mib": 1, "max_sandboxes": 1}
    command = [sys.executable, "-m", "fireyard.control"]
    with (
        servers.running(command, tmp_path / "log", servers.answers(f"{url}/readyz"), settings),
        platform.http((platform.data_dir / "worker-token").read_text()) as worker,
    ):
        reply = worker.post(f"{url}/internal/v1/register", json=registration)

    assert (reply.status_code, "emulation" in reply.text) == (403, True)
