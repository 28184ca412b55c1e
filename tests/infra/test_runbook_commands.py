"""The `aws` and `pulumi` commands of the runbooks, which cannot be run here, read against what
those programs and the stack would accept."""

import os
import re
import subprocess
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Union, get_args, get_origin

import botocore.session
import jmespath
import pytest
from botocore import xform_name
from pydantic import BaseModel
from pydantic.alias_generators import to_camel

from fireyard.control.settings import ControlTuning
from fireyard.gateway.settings import GatewayTuning
from fireyard.worker.settings import WorkerTuning
from harness.platform import REPOSITORY
from infra.config.aws import AwsConfig
from infra.config.kubernetes import KubernetesConfig
from stand_in.pulumi_tools import pulumi_folder
from stand_in.shell_commands import simple_commands

MANUAL = REPOSITORY / "docs/reference/stack-settings.md"
AWS_PAGES = [REPOSITORY / "docs/guides/deploy.md", REPOSITORY / "docs/reference/aws.md"]
PAGES = [
    *sorted(REPOSITORY.glob("runbooks/*.md")),
    *AWS_PAGES,
    MANUAL,
    *REPOSITORY.glob("docs/*/kubernetes.md"),
]
_OUTPUT_NAME = r'^ +"(\w+)": |outputs\["(\w+)"\]'
OUTPUTS = {"pageTopic", "ticketTopic", "heartbeatTopic"} | {
    "".join(found)
    for found in re.findall(_OUTPUT_NAME, (REPOSITORY / "infra/aws/stack.py").read_text(), re.M)
}
FENCE = re.compile(r"^ *```sh(?: aws)?\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)

PROVIDER_KEYS = {"aws:region", "kubernetes:context"}
GLOBAL_OPTIONS = {"--region", "--profile", "--output", "--query", "--no-paginate", "--no-cli-pager"}
PAGING_OPTIONS = {"--max-items", "--page-size", "--starting-token"}
# The CLI's own commands, which are in no model.
CLI_COMMANDS = {
    ("eks", "update-kubeconfig"): {"--name", "--alias", "--kubeconfig"},
    ("logs", "tail"): {"--since", "--follow", "--format", "--filter-pattern"}
    | {"--log-stream-names", "--log-stream-name-prefix"},
    ("s3", "ls"): {"--recursive", "--summarize", "--human-readable"},
    ("s3", "cp"): {"--recursive"},
    ("s3", "rm"): {"--recursive"},
    ("s3", "sync"): set(),
}
AWS = botocore.session.Session()


def commands_of(program, text):
    """A command may follow a keyword, a variable or `xargs`, so it is found by its name."""
    scripts = FENCE.findall(text)
    return [
        words[words.index(program) + 1 :]
        for script in scripts
        for words in simple_commands(script)
        if program in words[:-1]
    ]


def names_in(shape, seen):
    if shape is None or shape.name in seen:
        return set()
    seen.add(shape.name)
    members = getattr(shape, "members", {})
    inner = [*members.values(), getattr(shape, "member", None), getattr(shape, "value", None)]
    return set(members).union(*(names_in(it, seen) for it in inner))


def fields_in(node):
    if not isinstance(node, dict):
        return set()
    own = {node["value"]} if node["type"] == "field" else set()
    return own.union(*map(fields_in, node["children"]))


def aws_mistakes(words):
    service, action, *rest = words
    given = {}
    for word, following in zip(rest, [*rest[1:], ""], strict=False):
        if word.startswith("--"):
            option, is_joined, value = word.partition("=")
            given[option] = value if is_joined else following
    if (service, action) in CLI_COMMANDS:
        return sorted(set(given) - CLI_COMMANDS[service, action] - GLOBAL_OPTIONS)

    service = {"s3api": "s3"}.get(service, service)
    if service not in AWS.get_available_services():
        return [service]
    model = AWS.get_service_model(service)
    operations = {xform_name(name, "-"): name for name in model.operation_names}
    if action == "wait":
        waiters, action = AWS.get_waiter_model(service), rest[0]
        operations = {
            xform_name(name, "-"): waiters.get_waiter(name).operation
            for name in waiters.waiter_names
        }
    if action not in operations:
        return [action]
    operation = model.operation_model(operations[action])
    members = operation.input_shape.members if operation.input_shape else {}
    options = {f"--{xform_name(name, '-')}": shape for name, shape in members.items()}
    negated = {
        f"--no-{it[2:]}": it for it, shape in options.items() if shape.type_name == "boolean"
    }
    known = {*options, *negated, *GLOBAL_OPTIONS}
    if {"nexttoken", "marker", "continuationtoken"} & {name.lower() for name in members}:
        known |= PAGING_OPTIONS

    mistakes = sorted(set(given) - known)
    for name in operation.input_shape.required_members if members else ():
        option = f"--{xform_name(name, '-')}"
        is_automatic = members[name].metadata.get("idempotencyToken")
        if option not in {negated.get(it, it) for it in given} and not is_automatic:
            mistakes.append(option)
    for option, value in given.items():
        choices = getattr(options.get(option), "enum", None)
        if choices and "$" not in value and value not in choices:
            mistakes.append(value)
    if "$" not in (query := given.get("--query", "$")):
        asked = fields_in(jmespath.compile(query).parsed)
        mistakes += sorted(asked - names_in(operation.output_shape, set()))
    return mistakes


def is_setting(kind, path):
    if get_origin(kind) in (Annotated, Union, UnionType):
        return is_setting(next(it for it in get_args(kind) if it is not NoneType), path)
    if not path:
        return True
    if get_origin(kind) in (dict, list):
        return is_setting(get_args(kind)[-1], path[1:])
    is_section = isinstance(kind, type) and issubclass(kind, BaseModel)
    fields = {it.alias: it.annotation for it in kind.model_fields.values()} if is_section else {}
    return path[0] in fields and is_setting(fields[path[0]], path[1:])


def pulumi_mistakes(words):
    valued = ("-s", "--stack")
    plain = [
        word
        for before, word in zip(["", *words], words, strict=False)
        if not word.startswith("-") and before not in valued
    ]
    match plain:
        case ["stack", "output", name, *_]:
            return [] if name in OUTPUTS else [name]
        case ["config", "set" | "get" | "rm", key, *_] if key not in PROVIDER_KEYS:
            path = re.split(r"[.\[]", key.removeprefix("fireyard:"))
            programs = (ControlTuning, WorkerTuning, GatewayTuning)
            tuning = {to_camel(name) for program in programs for name in program.model_fields}
            is_known = is_setting(AwsConfig, path) or is_setting(KubernetesConfig, path)
            if not is_known or (path[0] == "tuning" and {*path[1:]} - tuning):
                return [key]
            return ["--path"] if path[1:] and "--path" not in words else []
    return []


CHECKS = {"aws": aws_mistakes, "pulumi": pulumi_mistakes}


def mistakes_in(text):
    return [
        (mistake, " ".join([program, *words]))
        for program, check in CHECKS.items()
        for words in commands_of(program, text)
        for mistake in check(words)
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_asks_only_for_what_aws_and_the_stack_have(page):
    text = page.read_text()
    written = re.findall(r"(?:^|[\s(])(aws|pulumi) +[a-z]", "\n".join(FENCE.findall(text)))

    assert mistakes_in(text) == []
    for program in CHECKS:
        assert len(commands_of(program, text)) == written.count(program), "some were not read"


@pytest.mark.parametrize(
    ("script", "mistake"),
    [
        ("aws ec3 describe-images", "ec3"),
        ("aws ec2 describe-image", "describe-image"),
        ('X=$(aws ec2 describe-images \\\n --owner "$(echo a)" | sort)', "--owner"),
        ("echo i-1 | xargs aws ec2 terminate-instances", "--instance-ids"),
        ("aws ssm describe-sessions --state Open", "Open"),
        ("aws ec2 describe-images --query 'sort_by(Images, &Created)'", "Created"),
        ("aws rds wait db-instance-ready", "db-instance-ready"),
        ("aws logs tail a --from 1h", "--from"),
        ('aws eks update-kubeconfig --name "$(pulumi stack output -s "$STACK" eks)"', "eks"),
        (
            'pulumi config set -s dev --path "hostGroups.$GROUP.maximum" 1',
            "hostGroups.$GROUP.maximum",
        ),
        ("pulumi config set --path tuning.bootSecond 1", "tuning.bootSecond"),
        ("pulumi config rm release.image", "--path"),
    ],
)
def test_that_check_names_a_mistake(script, mistake):
    assert [found for found, _ in mistakes_in(f"```sh aws\n{script}\n```\n")] == [mistake]


def test_the_manual_lists_the_outputs():
    table = MANUAL.read_text().partition("## Outputs")[2].partition("\n## ")[0]
    cells = re.findall(r"^\| (`[^|]+)\|", table, re.MULTILINE)

    assert set(re.findall(r"`(\w+)`", "".join(cells))) == OUTPUTS


@cache
def pulumi_help(*command):
    return subprocess.check_output(
        [pulumi_folder() / "pulumi", *command, "--help"],
        env=os.environ | {"PULUMI_SKIP_UPDATE_CHECK": "true"},
        text=True,
    )


@pytest.mark.slow
@pytest.mark.timeout(2400)
def test_pulumi_has_each_command_and_flag():
    commands = [words for page in PAGES for words in commands_of("pulumi", page.read_text())]
    assert commands

    for words in commands:
        is_nested = words[0] in ("stack", "config", "state") and not words[1].startswith("-")
        shown = pulumi_help(*words[: 1 + is_nested])
        assert not is_nested or shown != pulumi_help(words[0]), words
        for flag in (word.partition("=")[0] for word in words if word.startswith("-")):
            assert re.search(rf"\s{flag}[ ,\[]", shown), (flag, words)
