import pytest
from playwright.sync_api import expect

from harness.waiting import eventually

pytestmark = pytest.mark.slow


def test_a_hosts_fill_follows_its_sandboxes(platform, console):
    console.sign_in()
    expect(console.rows("Fleet")).to_have_count(2)
    console.button("Drain worker-2").focus()

    with platform.create(memory_mib=1024) as box:
        row = console.rows("Fleet", box.info.host)
        expect(row).to_contain_text("1 GiB of 4 GiB")
        whole, used = (row.locator(part).bounding_box()["width"] for part in (".meter", ".used"))
        assert used == pytest.approx(whole / 4, abs=1)

    expect(row).to_contain_text("0 MiB of 4 GiB")
    expect(console.button("Drain worker-2")).to_be_focused()


def test_the_autoscalers_decision_and_a_lost_hosts_alert_are_shown(platform, console):
    page = console.sign_in()
    fleet = platform.client.fleet

    def shows_decision():
        decision = fleet.status().decision
        return decision and decision.reason in console.panel("Autoscaler").inner_text()

    eventually(shows_decision)
    expect(console.panel("Autoscaler")).to_contain_text("growing off, retiring off")
    with platform.create() as box:
        with platform.cut_off(box.info.host):
            expect(console.rows("Fleet", box.info.host)).to_contain_text("lost")
            expect(page.get_by_role("alert")).to_contain_text(f"Host {box.info.host} is silent")
        expect(page.get_by_role("alert")).to_have_count(0)


def test_a_drain_is_confirmed_and_undone_by_keyboard(platform, console):
    fleet, page = platform.client.fleet, console.sign_in()
    with platform.create() as box:
        host = box.info.host
        console.button(f"Drain {host}").press("Enter")
        expect(console.button("Cancel")).to_be_focused()
        page.keyboard.press("Escape")
        expect(console.button(f"Drain {host}")).to_be_focused()
        assert fleet.host(host).status == "in_service"

        for key in ("Enter", "Tab", "Enter"):
            page.keyboard.press(key)

        expect(console.rows("Fleet", host)).to_contain_text("cordoned")
        assert box.refresh().host not in (host, None)
    console.button(f"Uncordon {host}").press("Enter")
    console.confirm("Uncordon")
    assert fleet.host(host).status == "in_service"


def test_pools(platform, console):
    console.sign_in("pools")
    expect(console.panel("Warm pools")).to_contain_text("There are no pools.")

    platform.client.pools.set("warm", min_size=2, max_size=2)

    expect(console.rows("Warm pools", "warm")).to_contain_text("2 of 2")
    with platform.create():
        expect(console.rows("Warm pools", "warm")).to_contain_text("100%")
    platform.client.pools.delete("warm")
