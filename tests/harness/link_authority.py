import asyncio
import json

from fireyard.control.secrets.envelope import KeyFile, decrypt
from fireyard.serving.certificates import Issuer


def steal_link_authority(platform):
    """Open the workers' CA, as someone with both the database and the master key could."""
    certificate, sealed = (
        platform.sql(f"SELECT {column} FROM sealed_link_authority")
        for column in ("certificate", "sealed")
    )
    master = KeyFile(platform.data_dir / "master-key")
    opening = decrypt(master, json.loads(sealed), {"fireyard": "link-authority"})
    return Issuer.load(certificate, asyncio.run(opening))
