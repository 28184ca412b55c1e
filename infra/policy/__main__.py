"""The entry point of the policy pack, which registers the rules with Pulumi."""

import sys
from pathlib import Path

# Pulumi runs this folder as a script, so `infra` is not yet importable. Replacing the entry, rather
# than adding one, also stops this folder's modules from shadowing libraries.
sys.path[0] = str(Path(__file__).resolve().parents[2])

from pulumi_policy import (
    EnforcementLevel,
    PolicyPack,
    ReportViolation,
    ResourceValidationArgs,
    ResourceValidationPolicy,
)

from infra.policy.rules import RULES, Rule


def as_policy(rule: Rule) -> ResourceValidationPolicy:
    """Wrap a rule as a Pulumi policy."""

    def validate(resource: ResourceValidationArgs, report: ReportViolation) -> None:
        if rule.is_broken_by(resource.resource_type, resource.props):
            report(rule.description, None)

    return ResourceValidationPolicy(rule.name, rule.description, validate)


PolicyPack("fireyard", [as_policy(rule) for rule in RULES], EnforcementLevel.MANDATORY)
