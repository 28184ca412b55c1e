"""What stands in for RDS, S3, ECR, KMS, Secrets Manager and Auto Scaling."""

import json
import secrets
import shutil
import signal
import socket
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from ipaddress import IPv4Address
from pathlib import Path

import boto3

from fireyard.local.postgres import installed_versions
from fireyard.serving.certificates import FOR_SERVER, Issuer, new_private_key, private_key_pem
from fireyard.system.programs import run
from harness import servers
from harness.autoscaling import MockAws, mock_aws
from harness.bucket import CREDENTIALS, minio
from harness.container_images import registry
from infra.k8s.names import POSTGRES_PORT
from rehearsal.cluster import REGISTRY
from rehearsal.vpc import SERVICES


@dataclass(frozen=True)
class Services:
    aws: MockAws
    s3: object
    registry_port: int
    database_ca: str
    outputs: dict
    """What the stack's resources are to say of themselves, by kind."""
    pod_environment: dict


@contextmanager
def services(folder, database):
    """`database` is the inputs of the stack's RDS instance."""
    session = boto3.Session(*list(CREDENTIALS.values())[:2], region_name="us-east-1")
    login = {"username": database["username"], "password": secrets.token_hex(16)}
    with ExitStack() as stack:
        aws = stack.enter_context(mock_aws(folder))
        s3_url = f"http://127.0.0.1:{stack.enter_context(minio(folder))}"
        ca = stack.enter_context(_postgres(folder, database["dbName"], **login))
        key = session.client("kms", endpoint_url=aws.moto_url).create_key()["KeyMetadata"]
        secret = session.client("secretsmanager", endpoint_url=aws.moto_url).create_secret(
            Name="rds!db", SecretString=json.dumps(login)
        )
        endpoints = {"": aws.moto_url, "_S3": s3_url, "_AUTO_SCALING": aws.url, "_EC2": aws.url}
        environment = {k: v for k, v in CREDENTIALS.items() if k != "AWS_DEFAULT_REGION"}
        for service, url in endpoints.items():
            environment[f"AWS_ENDPOINT_URL{service}"] = url.replace("127.0.0.1", SERVICES)
        outputs = {
            "aws:kms/key:Key": {"arn": key["Arn"]},
            "aws:ecr/repository:Repository": {"repositoryUrl": f"{REGISTRY}/fireyard"},
            "aws:rds/instance:Instance": {
                "endpoint": f"{SERVICES}:{POSTGRES_PORT}",
                "masterUserSecrets": [{"secretArn": secret["ARN"]}],
            },
        }
        s3 = session.client("s3", endpoint_url=s3_url)
        yield Services(aws, s3, stack.enter_context(registry(folder)), ca, outputs, environment)


@contextmanager
def _postgres(folder, name, username, password):
    """As on RDS, it wants TLS and a password, and its owner is no superuser. Yields its CA."""
    programs = f"/usr/lib/postgresql/{installed_versions()[-1]}/bin"
    as_postgres = ["setpriv", "--reuid=postgres", "--regid=postgres", "--clear-groups"]
    with tempfile.TemporaryDirectory() as scratch:  # It may not enter `folder`.
        shutil.chown(scratch, "postgres")
        data, key = Path(scratch, "data"), new_private_key()
        run(*as_postgres, f"{programs}/initdb", "--encoding=UTF8", "--locale=C", data, cwd=scratch)
        authority = Issuer.new_root("RDS", new_private_key())
        for file, text in {
            "server.key": private_key_pem(key),
            "server.crt": authority.certify(IPv4Address(SERVICES), key.public_key(), FOR_SERVER),
            "pg_hba.conf": "hostssl all all all scram-sha-256\n",
        }.items():
            (data / file).write_text(text)
            (data / file).chmod(0o600)
            shutil.chown(data / file, "postgres")
        server = [*as_postgres, f"{programs}/postgres"]
        owner = f"CREATE ROLE {username} LOGIN CREATEROLE PASSWORD '{password}'"
        statements = f"{owner}\nCREATE DATABASE {name} OWNER {username}\n"
        run(*server, "--single", "-D", data, "postgres", stdin=statements.encode(), cwd=scratch)

        def is_listening():
            socket.create_connection(("127.0.0.1", POSTGRES_PORT)).close()
            return True

        command = [*server, "-D", data, "-k", scratch, "-h", "127.0.0.1", "-l"]
        with servers.running(command, folder / "postgres.log", is_listening) as process:
            yield authority.certificate
            process.send_signal(signal.SIGQUIT)
            process.wait()
