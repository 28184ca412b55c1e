"""Turns the table in `permissions.yaml` into IAM managed policies for one stack."""

import itertools
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

Json = dict[str, Any]
Values = Mapping[str, Sequence[str]]
"""What each `{placeholder}` in the table stands for: no value, one, or several."""

MAX_POLICY_CHARACTERS = 6144
TABLE: Json = yaml.safe_load(Path(__file__).with_name("permissions.yaml").read_text())

# For each column of the table: which policies get its actions, and the condition that it implies.
_COLUMNS: dict[str, tuple[str, list[str]]] = {
    "list": ("read", []),
    "read": ("read", []),
    "create": ("write", ["new-tag"]),
    "change": ("write", ["own-tag"]),
    "write": ("write", []),
}


def build_policies(values: Values, table: Json = TABLE) -> dict[str, Json]:
    """Return the policies by name. A preview needs each `read-N`. A deployment needs them all."""
    statements = {"read": [_deny_other_stacks(values)], "write": []}
    for access, found in statements.items():
        found += _merge(list(_permissions(table, values, access)))
    return {
        f"{access}-{number}": policy
        for access, found in statements.items()
        for number, policy in enumerate(_pack(found), 1)
    }


def size_of(policy: Json) -> int:
    """Return a policy's size as IAM counts it, which is without white space."""
    return len(json.dumps(policy, separators=(",", ":")))


def _permissions(table: Json, values: Values, access: str) -> Iterator[tuple[str, str, str]]:
    """Yield each condition, action and ARN that the table allows. The condition is in JSON."""
    entries = [it for part in ("shared", "resources", "look-ups") for it in table[part].values()]
    for grant in (it for entry in entries for it in (entry, *entry.get("also", []))):
        patterns = grant.get("arns", "*").split()
        service = patterns[0].partition(":")[0]
        for column, (kind, implied) in _COLUMNS.items():
            if kind != access or column not in grant:
                continue
            arns = ["*"] if column == "list" else _fill(map(_full_arn, patterns), values)
            names = [*implied, *grant.get("when", "").split(), *["region"] * (arns == ["*"])]
            condition = _condition([table["conditions"][name] for name in names], values)
            for action, arn in itertools.product(grant[column].split(), arns):
                yield json.dumps(condition), action if ":" in action else f"{service}:{action}", arn


def _full_arn(pattern: str) -> str:
    if pattern.startswith(("*", "arn:", "{")):
        return pattern
    service, _, resource = pattern.partition(":")
    place = {"iam": ":{account}", "route53": ":", "s3": ":"}.get(service, "{region}:{account}")
    return f"arn:{{partition}}:{service}:{place}:{resource}"


def _fill(patterns: Iterator[str] | list[str], values: Values) -> list[str]:
    """Return each pattern once for every combination of its placeholders' values."""
    filled = []
    for pattern in patterns:
        names = sorted(set(re.findall(r"{(\w+)}", pattern)))
        for chosen in itertools.product(*(values[name] for name in names)):
            filled.append(pattern.format_map(dict(zip(names, chosen, strict=True))))
    return filled


def _condition(parts: list[Json], values: Values) -> Json:
    """Join conditions, and drop any whose value was not given, such as the boundary."""
    joined: Json = {}
    for operator, tests in (item for part in parts for item in part.items()):
        for key, patterns in tests.items():
            if allowed := _fill(patterns.split(), values):
                joined.setdefault(operator, {})[key] = allowed if allowed[1:] else allowed[0]
    return joined


def _merge(permissions: list[tuple[str, str, str]]) -> list[Json]:
    """Return statements that allow exactly these permissions, and name each action few times."""
    arns_by_action = defaultdict(set)
    for condition, action, arn in permissions:
        arns_by_action[condition, action].add(arn)
    actions_by_arns = defaultdict(list)
    for (condition, action), arns in sorted(arns_by_action.items()):
        actions_by_arns[condition, tuple(sorted(arns))].append(action)
    return [
        {"Effect": "Allow", "Action": actions, "Resource": list(arns)}
        | ({"Condition": json.loads(condition)} if condition != "{}" else {})
        for (condition, arns), actions in sorted(actions_by_arns.items(), key=lambda it: it[1])
    ]


def _deny_other_stacks(values: Values) -> Json:
    """Return the statement that separates stacks, since most generated names omit the stack."""
    tag = "aws:ResourceTag/fireyard-stack"
    # A stack may launch the AMI that another stack baked.
    shared = ["arn:{partition}:ec2:*::image/*", "arn:{partition}:ec2:*::snapshot/*"]
    return {
        "Effect": "Deny",
        "Action": ["*"],
        "NotResource": _fill(shared, values),
        "Condition": {"Null": {tag: "false"}, "StringNotEquals": {tag: values["stack"][0]}},
    }


def _pack(statements: list[Json]) -> list[Json]:
    """Put each statement in the first policy that has room for it."""
    policies: list[Json] = []
    for statement in statements:
        needed = size_of(statement) + len(",")
        policy = next((p for p in policies if size_of(p) + needed <= MAX_POLICY_CHARACTERS), None)
        if policy is None:
            policies.append(policy := {"Version": "2012-10-17", "Statement": []})
        policy["Statement"].append(statement)
    return policies
