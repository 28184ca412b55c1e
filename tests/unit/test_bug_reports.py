import json
import subprocess
import tarfile

import pytest
from pydantic import BaseModel, ValidationError

from fireyard.local.bug_report import LOG_BYTES
from fireyard.local.redaction import Redactor, describe_settings, secrets_among
from fireyard.serving.certificates import new_private_key, private_key_pem
from harness.platform import Platform

SECRET = "tr0ub4dor-and-3"


def refusal_by_pydantic():
    class Order(BaseModel):
        env: int

    with pytest.raises(ValidationError) as refused:
        Order(env={"A": SECRET})
    return str(refused.value)


@pytest.mark.parametrize("encode", [str, json.dumps])
@pytest.mark.parametrize(
    "line",
    [
        refusal_by_pydantic(),
        f"cannot reach postgresql://app:p@ss/{SECRET}@db.example/app",
        f"GET /files?path=a&signature={SECRET}&b=c",
        f"headers: {{'Authorization': 'Bearer {SECRET}'}}",
        f'{{"password": "{SECRET}"}}',
        f"X-Api-Key: {SECRET}",
        f"ERROR:  it failed\nDETAIL:  Failing row contains (a,\n\t{SECRET}).",
        f"asyncpg.DataError: invalid input for query argument $2: '{SECRET}' (no)",
    ],
)
def test_a_secret_that_nobody_named_is_known_by_where_it_stands(line, encode):
    cleaned = Redactor([]).clean(f"before\n{encode(line)}\nafter")

    assert SECRET not in cleaned
    assert (cleaned[:7], cleaned[-6:]) == ("before\n", "\nafter")


@pytest.mark.parametrize("encode", [str, json.dumps])
def test_no_line_of_a_private_key_is_left(encode):
    pem = private_key_pem(new_private_key())

    cleaned = Redactor([]).clean(encode(pem))

    assert [line for line in pem.splitlines()[1:-1] if line in cleaned] == []


@pytest.mark.parametrize("quote", [str, repr])
@pytest.mark.parametrize("heading", ["The start command printed:", "The check exited with 3."])
def test_what_a_templates_commands_printed_is_removed_from_a_log_line(heading, quote):
    error = quote(f'It was not ready.\n{heading}\nfirst "{SECRET}"\nsecond {SECRET}')
    line = json.dumps({"message": f"a VM did not start: {error}", "sandbox_id": "abc"})

    cleaned = json.loads(Redactor([]).clean(line))

    assert SECRET not in cleaned["message"]
    assert (heading in cleaned["message"], cleaned["sandbox_id"]) == (True, "abc")


def test_an_ordinary_line_is_left_as_it_is():
    line = f"sandbox abcdefghijklmnopqrst at https://10.0.0.1:7721 runs fy@sha256:{'ab' * 32}"

    assert Redactor(["at"]).clean(line) == line


@pytest.mark.parametrize(
    "url", [f"postgresql://app:{SECRET}@db/app", f"postgresql://db/app?user=a@b&password={SECRET}"]
)
def test_settings_show_only_values_that_are_known_to_be_harmless(url):
    variables = {
        "FIREYARD_DATABASE_URL": url,
        "FIREYARD_API_KEY": "123456",
        "FIREYARD_BOOT_SECONDS": "90",
        "FIREYARD_MY_OWN": "anything",
        "HOME": "/root",
    }

    shown = dict(line.split(" ") for line in describe_settings(variables).splitlines())

    assert SECRET not in shown.pop("FIREYARD_DATABASE_URL")
    assert shown == {
        "FIREYARD_API_KEY": "[removed]",
        "FIREYARD_BOOT_SECONDS": "90",
        "FIREYARD_MY_OWN": "[removed]",
    }
    assert secrets_among(variables) >= {SECRET, "123456"}


def test_a_bundle_is_made_with_no_platform_and_holds_the_end_of_a_long_log(tmp_path):
    cli, file = Platform(tmp_path / "none").cli, tmp_path / "report.tar.gz"
    (tmp_path / "wide.log").write_text(f"the shell had {SECRET}\r\n", "utf-16")
    log = "".join(f"line {number}\n" for number in range(300_000))
    including = ("--include", "/dev/stdin", "--include", tmp_path / "wide.log")

    done = cli("doctor", "--bundle", file, *including, input=log, env={"MY_TOKEN": SECRET})

    assert done.stdout == f"{file}\n"
    assert "Left out api/fleet.json: No platform is known" in done.stderr
    with tarfile.open(file) as archive:
        end = archive.extractfile("fireyard-report/included/1-stdin").read().decode()
    assert log.endswith(f"\n{end}")
    assert LOG_BYTES - 20 < len(end) <= LOG_BYTES
    everything = subprocess.check_output(["tar", "-xzOf", file], text=True)
    assert "the shell had [removed]" in everything
    assert '"name": "gzip"' in everything
    assert "exists already" in cli("doctor", "--bundle", file, check=False).stderr
