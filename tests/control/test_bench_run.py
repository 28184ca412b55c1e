"""How `fireyard bench` runs its suites."""

import asyncio
from contextlib import nullcontext

from fireyard.bench.results import Row
from fireyard.bench.run import run_suites
from fireyard.bench.suites import trees
from fireyard.bench.target import Effort


async def test_an_interrupted_run_reports_its_rows_and_stops(control, monkeypatch):
    def measure(target):
        yield Row(measure="First", value=1, unit="ms")
        target.create()
        raise KeyboardInterrupt

    monkeypatch.setattr(trees, "measure", measure)
    monkeypatch.setenv("FIREYARD_URL", control.url)
    monkeypatch.setenv("FIREYARD_API_KEY", control.api_key)

    report = await asyncio.to_thread(
        run_suites, ["trees", "transfer"], Effort(True, 1), nullcontext
    )

    assert [row.measure for row in report.rows] == ["First"]
    assert report.failed == {"trees": "The run was interrupted."}
    assert [box async for box in control.client.list_sandboxes()] == []
