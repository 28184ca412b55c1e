"""Reading the database's password from AWS Secrets Manager."""

import asyncio
import json
from collections.abc import Awaitable, Callable

import boto3
from botocore.exceptions import BotoCoreError, ClientError


def password_from_secret(secret_arn: str) -> Callable[[], Awaitable[str]]:
    """Return a function that fetches the current password.

    RDS rotates the password, so each new connection must fetch it again.
    """
    secrets = boto3.Session().client("secretsmanager")

    async def current_password() -> str:
        try:
            secret = await asyncio.to_thread(secrets.get_secret_value, SecretId=secret_arn)
        except (BotoCoreError, ClientError) as error:
            raise OSError(f"Cannot read the database's password: {error}") from error
        return str(json.loads(secret["SecretString"])["password"])

    return current_password
