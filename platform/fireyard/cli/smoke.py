"""`fireyard smoke`: use a platform as a user would, and check each answer."""

import hashlib
import json
import os
import secrets
import time
from collections.abc import Iterator
from typing import Annotated
from urllib.parse import urlsplit

import typer

import fireyard
from fireyard.cli.display import tell
from fireyard.cli.options import AsJson

_FILE_BYTES = 1_000_000
_POLL_SECONDS = 2
_POOL_SECONDS = 10
_FETCH_SECONDS = 120
# A gateway that is being replaced refuses connections for a moment.
_CURL = ("curl", "-sS", "--retry", "30", "--retry-delay", "2", "--retry-all-errors")


class _WrongAnswerError(Exception):
    pass


def smoke(
    wait: Annotated[
        float, typer.Option(min=0, help="Seconds to wait for the API, and for a host with room.")
    ] = 30,
    release: Annotated[
        str | None,
        typer.Option(help="First wait until every ready worker runs this version. For operators."),
    ] = None,
    pool: Annotated[
        bool, typer.Option("--pool", help="Fail unless the sandbox comes from a warm pool.")
    ] = False,
    url: Annotated[
        str | None,
        typer.Option(help="Also fetch this https:// page, without and with a dummy credential."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Check a platform from end to end, with one sandbox.

    Creates a sandbox, and tests commands, files, the gateway, suspend and fork. Exits 1 if any step
    fails.
    """
    if url and not url.startswith("https://"):
        raise typer.BadParameter("write it like https://example.com/", param_hint="--url")
    passed: list[dict[str, object]] = []
    failure = None
    started = time.monotonic()
    try:
        for step in _steps(wait, release, pool, url):
            seconds, started = time.monotonic() - started, time.monotonic()
            passed.append({"step": step, "seconds": round(seconds, 3)})
            tell(f"ok {seconds:7.2f} s  {step}")
    except (fireyard.FireyardError, _WrongAnswerError) as error:
        failure = str(error)
        tell(f"FAILED: {failure}")
    if as_json:
        print(json.dumps({"ok": failure is None, "steps": passed, "error": failure}, indent=2))
    raise typer.Exit(0 if failure is None else 1)


def _steps(
    wait_seconds: float, release: str | None, from_pool: bool, url: str | None
) -> Iterator[str]:
    client = fireyard.Client(retry_seconds=wait_seconds)
    if release:
        _await_release(client, wait_seconds, release)
        yield f"find every ready worker on {release}"

    with _create(client, wait_seconds, from_pool) as created:
        box = fireyard.Sandbox.connect(created.id)
        info = box.info
        yield f"create sandbox {box.id} from a {info.source}, on host {info.host} under {info.vmm}"

        result = box.run("uname -nr; exit 7", timeout=60)
        hostname, _, kernel = result.stdout.strip().partition(" ")
        _expect("the command's hostname and exit code", (hostname, result.exit_code), (box.id, 7))
        yield f"run a command, on Linux {kernel}"

        content = os.urandom(_FILE_BYTES)
        digest = hashlib.sha256(content).hexdigest()
        box.files.write("smoke", content)
        _expect("the file's hash inside", box.run("sha256sum <smoke").stdout[:64], digest)
        _expect(
            "the hash of the file read back",
            hashlib.sha256(box.files.read("smoke")).hexdigest(),
            digest,
        )
        yield "write and read a file"

        command = box.start("read -r word; echo $word$word", stdin=True, timeout=60)
        command.write("ab\n")
        _expect("the background command's output", command.wait().stdout, "abab\n")
        yield "send input to a background command"

        response = box.run([*_CURL, "https://smoke.invalid"], timeout=_FETCH_SECONDS)
        _expect(
            "the gateway's answer",
            (response.stdout or response.stderr).partition(":")[0],
            "Fireyard refused smoke.invalid",
        )
        yield "have the gateway deny a request, over TLS that the guest trusts"

        if url:
            yield from _fetch(client, box, url)

        box.run("echo kept >/dev/shm/note")
        _expect("the state after a suspend", box.suspend().state, "suspended")
        _expect("a file in memory after a resume", box.run("cat /dev/shm/note").stdout, "kept\n")
        yield "suspend the sandbox, and wake it with a command"

        with box.fork()[0] as child:
            _expect(
                "the child's name and memory",
                child.run("uname -n; cat /dev/shm/note").stdout.split(),
                [child.id, "kept"],
            )
        yield "fork the sandbox"

    remaining = [info.id for info in client.list_sandboxes(metadata={"purpose": "smoke"})]
    _expect("whether the deleted sandbox is still listed", box.id in remaining, False)
    yield "delete the sandbox"


def _await_release(client: "fireyard.Client", wait_seconds: float, release: str) -> None:
    """Wait until a worker is ready, and every ready worker runs the release."""
    deadline = time.monotonic() + wait_seconds
    if not _releases(client):
        # An empty fleet launches a host only on demand. This sandbox is not used for the checks,
        # because its worker may run another release.
        _create(client, wait_seconds, from_pool=False).delete()
    while (running := _releases(client)) != {release} and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    _expect("the list of ready workers' versions", sorted(running), [release])


def _create(client: "fireyard.Client", wait_seconds: float, from_pool: bool) -> "fireyard.Sandbox":
    """Create a sandbox. With `from_pool`, retry while the pool is still filling or refilling."""
    deadline = time.monotonic() + wait_seconds
    while True:
        box = fireyard.Sandbox.create(
            client=client, metadata={"purpose": "smoke"}, network={"mode": "none"}
        )
        if box.info.source == "pool" or not from_pool:
            return box
        box.delete()
        if time.monotonic() > deadline:
            raise _WrongAnswerError("no sandbox came from a pool. See `fireyard pool list`.")
        time.sleep(_POOL_SECONDS)


def _fetch(client: "fireyard.Client", box: "fireyard.Sandbox", url: str) -> Iterator[str]:
    host, value = urlsplit(url).netloc, secrets.token_hex(16)
    box.update(network={"allow": [host]})
    response = box.run([*_CURL, "--fail", "--output", "/dev/null", url], timeout=_FETCH_SECONDS)
    _expect(
        f"the result of fetching {url}",
        (response.exit_code, response.exit_code and response.stderr),
        (0, 0),
    )
    yield f"fetch {url}, once the network policy allows it"

    credential = client.credentials.create(
        "smoke", hosts=[host], value=value, sandbox=box.id, header="X-Fireyard-Smoke", env="SMOKE"
    )
    response = box.run(
        ["sh", "-c", 'echo "$SMOKE"; exec "$@"', "sh", *_CURL, url], timeout=_FETCH_SECONDS
    )
    _expect("whether the guest saw the credential", value in response.stdout, False)
    uses = {use.outcome for use in client.credentials.uses(credential.id)}
    _expect("the record of the credential's use", uses, {"added"})
    yield "have the gateway add a credential that the guest cannot see"


def _releases(client: "fireyard.Client") -> set[str]:
    return {host.worker_release for host in client.list_hosts() if host.is_ready}


def _expect(what: str, found: object, expected: object) -> None:
    if found != expected:
        raise _WrongAnswerError(f"{what} was {found!r}, not {expected!r}.")
