"""The location of the repository. Pulumi's working directory is infra/, not the root."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
