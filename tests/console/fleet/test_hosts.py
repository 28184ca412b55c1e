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
            alert = page.get_by_role("alert").filter(has_text=box.info.host).first
            with console.profile.expect_page() as opened:
                alert.get_by_role("link", name="Open the runbook").click()
            expect(opened.value.locator("body")).to_contain_text("fireyard fleet fence")
            opened.value.close()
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

        page.keyboard.press("Enter")
        expect(console.dialog).to_contain_text("1 sandbox will pause and move")
        for key in ("Tab", "Enter"):
            page.keyboard.press(key)

        expect(console.rows("Fleet", host)).to_contain_text("cordoned")
        assert box.refresh().host not in (host, None)
    expect(console.rows("Fleet", host)).to_contain_text("Drained")
    expect(console.rows("Recent events").first).to_contain_text(f"drain of {host} has finished")
    console.button(f"Uncordon {host}").press("Enter")
    console.confirm("Uncordon")
    assert fleet.host(host).status == "in_service"


def test_taking_the_last_host_out_of_service_is_warned_about(platform, console):
    console.sign_in()
    console.button("Cordon worker-1").click()
    expect(console.dialog).not_to_contain_text("No host will be left")
    console.confirm("Cordon")
    expect(console.rows("Fleet", "worker-1")).to_contain_text("cordoned")

    with platform.create():
        console.button("Drain worker-2").click()
        expect(console.dialog).to_contain_text("No host will be left in service")
        expect(console.dialog).to_contain_text("1 sandbox cannot move now")
        console.confirm("Drain")
        expect(console.rows("Fleet", "worker-2")).to_contain_text("1 sandbox left")
        console.button("Uncordon worker-2").click()
        expect(console.dialog).to_contain_text("moves that have begun will finish")
        console.confirm("Uncordon")
    console.act("Uncordon", "worker-1")


def test_a_lost_host_is_fenced_and_its_sandbox_recovered(platform, console):
    console.sign_in()
    with platform.create() as box:
        box.run("echo kept >/tmp/file")
        box.checkpoint()
        with platform.cut_off(host := box.info.host):
            console.act("Fence", host, {"I have checked": True})
            expect(console.dialog).to_contain_text("1 sandbox can be recovered")
            console.button("Close").click()
            console.act("Recover", host)
            expect(console.dialog.get_by_role("row", name=box.id)).to_contain_text("recovered")

            assert box.run("cat /tmp/file").stdout == "kept\n"
    eventually(lambda: platform.client.fleet.host(host).is_ready)
    platform.client.fleet.uncordon(host)


def test_the_busiest_sandbox_comes_first(platform, console):
    with platform.create(), platform.create() as busy:
        busy.start("yes >/dev/null")
        console.sign_in("load")

        expect(console.rows("Busiest sandboxes").first).to_contain_text(busy.id)
        expect(console.rows("Busiest tenants", "default")).to_be_visible()
        expect(console.panel("Demand")).to_contain_text("capacity now: 8 GiB")

        console.page.get_by_label("Ranking").press("ArrowDown")
        expect(console.page).to_have_url(f"{console.url}#/load?sort=memory")
        expect(console.page.get_by_label("Ranking")).to_be_focused()


def test_pools(platform, console):
    console.sign_in("pools")
    expect(console.panel("Warm pools")).to_contain_text("There are no pools.")

    platform.client.pools.set("warm", min_size=2, max_size=2)

    expect(console.rows("Warm pools", "warm")).to_contain_text("2 of 2")
    with platform.create():
        expect(console.rows("Warm pools", "warm")).to_contain_text("100%")
    platform.client.pools.delete("warm")
