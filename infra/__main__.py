"""The entry point that Pulumi runs."""

import sys
from pathlib import Path

# Pulumi runs this folder as a script, so `infra` is not yet importable. Replacing the entry, rather
# than adding one, also stops this folder's modules from shadowing libraries.
sys.path[0] = str(Path(__file__).resolve().parents[1])

from infra.stack import deploy

deploy()
