"""Use E2B's own client with Fireyard. Run `eval "$(fireyard env)"` first."""

import os
import sys

from e2b import Sandbox

ADDRESSES = ["E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL", "E2B_DOMAIN"]

# The client would use E2B's cloud for any address that is not set.
if not all(os.environ.get(name) for name in ADDRESSES):
    sys.exit('The E2B_* variables are not set. Run: eval "$(fireyard env)"')

with Sandbox.create(timeout=300, allow_internet_access=False) as sandbox:
    sandbox.files.write("greeting.txt", "Hello from E2B's client")
    print(sandbox.commands.run("cat greeting.txt").stdout)
