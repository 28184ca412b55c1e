"""The CA certificates of RDS, which no operating system trusts."""

import httpx

from infra.config.reader import ConfigError

_TIMEOUT_SECONDS = 30


def download_rds_cas(region: str) -> str:
    """Return the region's root certificates, from Amazon's published trust store."""
    url = f"https://truststore.pki.rds.amazonaws.com/{region}/{region}-bundle.pem"
    try:
        return httpx.get(url, timeout=_TIMEOUT_SECONDS).raise_for_status().text
    except httpx.HTTPError as error:
        problem = (
            f"fireyard:database.caCertificates: cannot download {url}: {error}. Fetch the RDS "
            "bundle of your region another way, and put its text in this setting."
        )
        raise ConfigError([problem]) from None
