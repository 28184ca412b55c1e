"""What exists in the imaginary account, which Pulumi's state can be wrong about.

Each resource is a file, so that separate runs, and the two providers of one run, share them.
"""

import hashlib
import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

from fireyard.system.files import write_atomically

FOLDER_VARIABLE = "STAND_IN_RESOURCES"


@dataclass
class Resource:
    kind: str
    name: str
    id: str
    inputs: dict
    outputs: dict
    created_at: float


class Resources:
    def __init__(self, folder):
        self._folder = Path(folder)

    @classmethod
    def of_this_run(cls):
        return cls(os.environ[FOLDER_VARIABLE])

    def all(self, short_kind):
        return [_read(file) for file in self._folder.glob(f"{short_kind}-*.json")]

    def find(self, kind, resource_id):
        file = self._file(kind, resource_id)
        return _read(file) if file.exists() else None

    def put(self, resource):
        file = self._file(resource.kind, resource.id)
        write_atomically(file, json.dumps(asdict(resource)), durable=False)

    def remove(self, kind, resource_id):
        self._file(kind, resource_id).unlink(missing_ok=True)

    def _file(self, kind, resource_id):
        digest = hashlib.sha256(f"{kind} {resource_id}".encode()).hexdigest()[:16]
        return self._folder / f"{kind.rpartition(':')[2]}-{digest}.json"


def _read(file):
    return Resource(**json.loads(file.read_text()))
