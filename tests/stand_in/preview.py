"""scripts/preview"""

import os
import re
import sys
import tempfile
import textwrap
from pathlib import Path

import yaml
from pulumi import automation

from infra.stack import deploy
from stand_in import account, engine
from stand_in.cluster import node

_NOTICE = """\
This is a preview against a STAND-IN for AWS. The Pulumi engine and the program are real; no account
is used and nothing is made. Example values fill any setting that a supplied stack lacks.
Quotas, zones and prices are not yours, and the stand-in knows only
these instance types: {types}.
"""


_KUBERNETES_NOTICE = """\
This is a preview against a STAND-IN for a cluster, with one labelled node. The Pulumi engine and
the program are real; no cluster is used and nothing is made.
"""


def main(name):
    config = yaml.safe_load((engine.REPOSITORY / f"stacks/Pulumi.{name}.yaml").read_bytes())[
        "config"
    ]
    notice = _KUBERNETES_NOTICE if config.get("fireyard:target") == "kubernetes" else _NOTICE
    notice = textwrap.fill(notice.format(types=", ".join(account.INSTANCE_TYPES)), 100) + "\n"
    label = f"{config.get('fireyard:namespace', 'fireyard')}/host-group"
    group = next(iter(config.get("fireyard:hostGroups", ["main"])))
    nodes = [node(labels={label: group}, memory="16384Gi")]
    print(notice, flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        region = config.get("aws:region", "us-east-1")
        os.environ |= engine.prepare(folder, region=region, cluster={"nodes": nodes})
        try:
            result = engine.open_stack(folder, name, deploy).preview(suppress_progress=True)
        except automation.CommandError as error:
            _, found, diagnostics = str(error).partition("Diagnostics:")
            raise SystemExit(diagnostics.partition("\n stderr:")[0] if found else error) from None
    # The engine remarks, rightly, that its plugins are not the published ones.
    lines = [
        re.sub(r" +warning: .*plugin.*| +warning: using .*", "", line)
        for line in result.stdout.splitlines()
    ]
    print(
        *(line for line in lines if line.startswith((" + ", "    + ", "Resources"))), "", sep="\n"
    )
    print(notice, end="")


if __name__ == "__main__":
    main(sys.argv[1])
