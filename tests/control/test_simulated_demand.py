"""`fireyard fleet simulate` reads what `fireyard fleet demand` prints."""

import json


async def test_the_platforms_own_demand_is_replayed(control, tmp_path):
    await control.advance(120)
    for memory_mib in (512, 1024):
        await control.create(memory_mib=memory_mib)
    await control.advance(600)
    trace = tmp_path / "demand.csv"
    trace.write_text(await control.cli("fleet", "demand", "--since", "2020-01-01"))

    printed = await control.cli(
        "fleet", "simulate", str(trace), "--host-memory-mib", "7680", "--json"
    )

    report = json.loads(printed)
    assert report["trace"]["rows"] == len(trace.read_text().splitlines()) - 1
    assert (report["trace"]["peak_sandboxes"], report["trace"]["mean_memory_mib"]) == (2, 768)
    assert report["scenario"]["host_sandboxes"] == 10
