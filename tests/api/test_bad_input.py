import json
import socket
import subprocess
import sys

import pytest

from fireyard.model import limits
from harness.http import assert_problem, commands_of, files_of

AS_JSON = {"Content-Type": "application/json"}


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"memory": 512}, "memory"),
        ({"vcpus": 0}, "vcpus"),
        ({"vcpus": "2"}, "vcpus"),
        ({"vcpus": True}, "vcpus"),
        ({"memory_mib": 10**30}, "memory_mib"),
        ({"template": "../base"}, "template"),
        ({"template": "base\n"}, "template"),
        ({"env": {"A": 1}}, "env.A"),
        ({"env": {"A=B": "x"}}, "env"),
        ({"env": {"A": "\0"}}, "env"),
        ({"env": {"A": "x" * limits.ENV_BYTES}}, "env"),
        ({"env": {f"A{n}": "" for n in range(limits.ENV_ENTRIES + 1)}}, "env"),
        ({"metadata": {"a": "\ud800"}}, "metadata"),
        ({"metadata": {"a": "é" * (limits.METADATA_BYTES // 2)}}, "metadata"),
        ([], "body"),
    ],
)
def test_a_bad_sandbox_is_refused_by_field(api, body, field):
    reply = api.post("/v1/sandboxes", content=json.dumps(body), headers=AS_JSON)

    assert assert_problem(reply, 400, "invalid_request", field)["detail"].startswith(field)


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({}, "body"),
        ({"command": "a", "argv": ["a"]}, "body"),
        ({"command": "a\0"}, "command"),
        ({"command": "x" * (limits.COMMAND_BYTES + 1)}, "command"),
        ({"argv": []}, "argv"),
        ({"argv": [""]}, "argv"),
        ({"command": "a", "timeout": 0}, "timeout"),
        ({"command": "a", "timeout": float("nan")}, "timeout"),
        ({"command": "a", "stdin": 5}, "stdin"),
        ({"command": "a", "stdin": "\udc00"}, "stdin"),
        ({"command": "a", "user": "a:b"}, "user"),
        ({"command": "a", "pty": {"cols": 0}}, "pty.cols"),
    ],
)
def test_a_bad_command_is_refused_by_field(api, shared_box, body, field):
    reply = api.post(commands_of(shared_box), content=json.dumps(body), headers=AS_JSON)

    assert_problem(reply, 400, "invalid_request", field)


def test_the_largest_command_and_environment_work(platform):
    value = "\x01" * (limits.ENV_BYTES - 1)
    with platform.create(env={"A": value}) as box:
        script = "echo ${#A} ${#B} #".ljust(limits.COMMAND_BYTES, "x")

        assert box.run(script, env={"B": value}).stdout == f"{len(value)} {len(value)}\n"


@pytest.mark.parametrize("body", [b"{", b"[" * 19_000, b'{"a": "\xff"}', b"9" * 5000])
def test_a_body_that_is_not_json_is_refused(api, body):
    assert_problem(
        api.post("/v1/sandboxes", content=body, headers=AS_JSON), 400, "invalid_request", "body"
    )


def test_a_missing_content_type_is_named(api):
    reply = api.post("/v1/sandboxes", data={"template": "base"})

    assert (
        "Content-Type: application/json" in assert_problem(reply, 400, "invalid_request")["detail"]
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it_reads_the_same(api, shared_box, encoding):
    body = '{\r\n  "command": "echo é"\r\n}\r\n'.encode(encoding)

    assert (
        api.post(commands_of(shared_box), content=body, headers=AS_JSON).json()["stdout"] == "é\n"
    )


def test_a_long_body_is_refused_before_it_is_sent(platform):
    head = "POST /v1/sandboxes HTTP/1.1\r\nHost: test\r\nContent-Length: 99999999999\r\n\r\n"
    with socket.create_connection(("127.0.0.1", platform.port)) as connection:
        connection.sendall(head.encode())

        assert connection.recv(4096).startswith(b"HTTP/1.1 413")


def test_a_long_body_with_no_length_is_refused_too(api):
    reply = api.post(
        "/v1/sandboxes", content=iter([b" " * limits.BODY_BYTES, b"{}"]), headers=AS_JSON
    )

    assert_problem(reply, 413, "body_too_large", "body")


@pytest.mark.parametrize(
    ("query", "field"),
    [
        ({}, "path"),
        ({"path": "a\0b"}, "path"),
        ({"path": "a" * (limits.PATH_BYTES + 1)}, "path"),
        ({"path": "a", "mode": "rwx"}, "mode"),
        ({"path": "a", "mdoe": "644"}, "mdoe"),
    ],
)
def test_a_bad_query_is_refused_by_field(api, shared_box, query, field):
    assert_problem(api.put(files_of(shared_box), params=query), 400, "invalid_request", field)


def test_what_does_not_exist_is_a_problem_too(api):
    assert_problem(api.post("/v1/sandboxes", json={"template": "x"}), 404, "template_not_found")
    assert_problem(api.get("/v1/sandboxes/%00"), 404, "sandbox_not_found")
    assert_problem(api.get("/v2/nothing"), 404, "not_found")
    assert_problem(api.put("/v1/sandboxes"), 405, "method_not_allowed")


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_no_generated_request_gets_a_server_error_or_an_undocumented_reply(
    spare_platform, tmp_path
):
    # The fuzzer reuses names from replies, so it drains real hosts. No other test may share them.
    platform = spare_platform()
    platform.up()
    box = platform.create()
    with platform.http() as api:
        schema = api.get("/openapi.json").json()
    # A generated image would name a registry outside this machine.
    for name in ("CreateSandbox", "CreateBatch"):
        del schema["components"]["schemas"][name]["properties"]["image"]
    (tmp_path / "openapi.json").write_text(json.dumps(schema))
    # Creates pass validation and then meet the quota, so that no generated size is ever booted.
    tenant = platform.new_tenant("fuzzed", max_sandboxes=0).key
    command = box.start("cat", stdin=True)
    command.kill()

    def fuzz(key, *selection):
        (tmp_path / "schemathesis.toml").write_text(
            f'[parameters]\n"path.sandbox_id" = "{box.id}"\n"path.command_id" = "{command.id}"\n'
            '"query.user" = "nobody"\n'
        )
        checks = "not_a_server_error,status_code_conformance,content_type_conformance"
        done = subprocess.run(
            [
                *(sys.executable, "-c", "from schemathesis.cli import schemathesis as s; s()"),
                *(
                    "run",
                    "openapi.json",
                    "--url",
                    platform.url,
                    "-H",
                    f"Authorization: Bearer {key}",
                ),
                *("--seed", "1", "--max-examples", "25", "--generation-database", "none"),
                *("--checks", f"{checks},response_schema_conformance", "--request-timeout", "60"),
                *("--phases", "coverage,fuzzing", "--suppress-health-check", "all", *selection),
            ],
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr

    fuzz(
        tenant,
        "--include-operation-id-regex",
        "create_(sandbox|batch|credential)|_network$|(fork|pause|suspend)_sandbox|create_checkpoint"
        "|(tag|delete)_template",
    )
    # Beside other routes, this route would be sent `cat` from their replies, and wait for input.
    fuzz(platform.api_key, "--include-operation-id", "run_command")
    # The next two never end. The others would take away or change what this test uses.
    spared = "run_command|watch_directory|stream_events"
    spared += "|create_(sandbox|batch)|delete_sandbox|revoke_key|change_quota"
    spared += "|change_organisation_network|create_credential|fork_sandbox|update_sandbox"
    spared += "|(pause|suspend)_sandbox|create_checkpoint|start_roll|(set|delete)_pool"
    spared += "|start_build|(tag|delete)_template"
    fuzz(platform.api_key, "--exclude-operation-id-regex", f"^({spared})$")
    assert box.run("echo alive").stdout == "alive\n"
    fuzz(platform.api_key, "--include-operation-id", "update_sandbox")
    platform.assert_clean_logs("control", "gateway-1")
