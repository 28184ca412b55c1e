"""Runbooks and alert rules against each other, and against the CLI."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest
import typer
import yaml

from fireyard.cli.main import GROUPS, new_app
from fireyard.control.fleet.alerts import RUNBOOKS
from harness.prometheus import RULES, program
from harness.runbooks import FOLDER, INCIDENT_SECTIONS, PROCEDURE_SECTIONS, Runbook

PAGES = sorted(page.stem for page in FOLDER.glob("*.md") if page.stem != "README")
ALERTS = [
    rule
    for group in yaml.safe_load(RULES.read_text())["groups"]
    for rule in group["rules"]
    if "alert" in rule
]
CLI = typer.main.get_command(new_app(GROUPS))
RULE_TESTS = Path(__file__).with_name("alerts_test.yaml")
_COMMAND = re.compile(
    r"""(?<![\w/.=-])(?<!-n )(?<!--name )fireyard"""
    r"""((?: +(?:"[^"\n]*"|'[^'\n]*'|[^\s|;&<>()`#"']+))+)"""
)


def fault_in(words):
    """What the CLI would refuse in these arguments, apart from their values."""
    command = CLI
    while words and hasattr(command, "commands") and not words[0].startswith("-"):
        if words[0] not in command.commands:
            return f"no command {words[0]}"
        command, words = command.commands[words[0]], words[1:]
    known = {name for param in command.params for name in (*param.opts, *param.secondary_opts)}
    words = words[: words.index("--")] if "--" in words else words
    unknown = {word.partition("=")[0] for word in words if word.startswith("--")} - known
    return f"no option {unknown}" if unknown else None


def commands_in(runbook):
    quoted = re.findall(r"`(fireyard [^`]*)`", runbook.text)
    texts = [*runbook.blocks(with_aws=True), *(text.replace("\n", " ") for text in quoted)]
    texts = [re.sub(r"\$\([^()]*\)(?=\")", "VALUE", text.replace("\\\n", " ")) for text in texts]
    return [shlex.split(found) for text in texts for found in _COMMAND.findall(text)]


@pytest.mark.parametrize("page", PAGES)
def test_a_runbook_is_in_the_index_and_has_the_sections_of_its_kind(page):
    index, sections = Runbook("README").sections, list(Runbook(page).sections)

    if f"({page}.md)" in index["Incidents"]:
        assert sections == INCIDENT_SECTIONS
    else:
        assert f"({page}.md)" in index["Procedures"]
        assert sections[: len(PROCEDURE_SECTIONS)] == PROCEDURE_SECTIONS


@pytest.mark.parametrize("page", ["README", *PAGES])
def test_a_runbook_uses_commands_that_exist(page):
    runbook = Runbook(page)

    assert [(it, fault) for it in commands_in(runbook) if (fault := fault_in(it))] == []
    script = "\n".join(runbook.blocks(with_aws=True))
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)


def test_the_check_finds_commands_and_refuses_wrong_ones():
    assert ["fleet", "fence", "$HOST"] in commands_in(Runbook("host-lost"))
    assert fault_in(["fleet", "fense"])
    assert fault_in(["fleet", "drain", "h", "--force"])


@pytest.mark.parametrize("alert", ALERTS, ids=lambda alert: alert["alert"])
def test_an_alert_links_to_a_page_that_names_it_and_has_a_rule_test(alert):
    page = FOLDER.parent / alert["annotations"]["runbook"]

    assert f"`{alert['alert']}`" in page.read_text()
    assert f'alertname="{alert["alert"]}"' in RULE_TESTS.read_text()


def test_the_status_and_prometheus_link_each_alert_to_the_same_page():
    linked = {alert["alert"]: Path(alert["annotations"]["runbook"]).stem for alert in ALERTS}

    assert {name: linked.get(name) for name in RUNBOOKS} == RUNBOOKS


def test_promtool_passes_the_rules_tests():
    done = subprocess.run([program("promtool"), "test", "rules", RULE_TESTS], capture_output=True)

    assert done.returncode == 0, (done.stdout + done.stderr).decode()
