"""The settings that a supplied stack leaves to its user, and the download that a stack makes."""

from importlib.util import find_spec

from stand_in.account import DEPLOYER

IMAGE = f"registry.example.com/fireyard@sha256:{'a' * 64}"
_LEFT_TO_THE_USER = {
    "prod": {
        "fireyard:cluster": {"adminArns": [DEPLOYER], "allowedCidrs": ["203.0.113.0/24"]},
        "fireyard:monitoring": {"pageTo": ["oncall@example.com"]},
    },
    "kubernetes": {"fireyard:image": IMAGE, "fireyard:trial": {"image": IMAGE}},
}


def completed(stack, config):
    return _LEFT_TO_THE_USER.get(stack, {}) | config


def stand_in_for_rds_trust_store():
    if find_spec("infra.aws"):  # Release 0.1.0 downloads nothing.
        from infra.aws import database_cas

        database_cas.download_rds_cas = lambda region: f"The certificates of {region}.\n"
