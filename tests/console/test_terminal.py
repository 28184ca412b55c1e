"""A real shell in a real VM. What is drawn is checked against the guest's own view."""

import re
import shlex

import pytest
from playwright.sync_api import expect

from harness.waiting import eventually

pytestmark = pytest.mark.slow

ROWS = ".xterm-rows > div"


@pytest.fixture
def page(console, box):
    page = console.sign_in(f"sandboxes/{box.id}")
    console.open_shell()
    return page


def grid(page):
    return [line.replace("\xa0", " ").rstrip() for line in page.locator(ROWS).all_text_contents()]


def shells(box):
    return [command for command in box.list_commands() if command.pty and not command.exit]


def clipboard(console):
    console.profile.grant_permissions(["clipboard-read", "clipboard-write"])
    return console.page.evaluate("navigator.clipboard.readText()")


def test_colours_pass_the_content_security_policy(console, page):
    console.enter(r"printf '\e[38;5;208mA\e[0;48;2;1;2;3mB\e[0m\n'")

    a, b = (console.line("AB").locator("span").nth(n) for n in range(2))
    expect(a).to_have_css("color", "rgb(255, 135, 0)")
    expect(b).to_have_css("background-color", "rgb(1, 2, 3)")


def test_copied_text_keeps_blank_and_wrapped_lines_and_keys_still_reach_the_shell(console, page):
    console.enter(r"clear; printf 'first\n\n%0300d\nlast\n' 0; sleep 9999")
    expect(console.line("last")).to_be_visible()
    start, end = console.line("first").bounding_box(), console.line("last").bounding_box()
    page.mouse.move(start["x"] + 1, start["y"] + 5)
    page.mouse.down()
    page.mouse.move(end["x"] + 200, end["y"] + 5)
    page.mouse.up()

    page.keyboard.press("Control+Shift+C")
    assert clipboard(console) == f"first\n\n{'0' * 300}\nlast"

    page.keyboard.press("Control+c")
    console.enter("echo status $?")
    expect(console.line("status 130")).to_be_visible()


def test_keys_edit_complete_recall_and_interrupt(console, page, box):
    box.run("touch /tmp/completed-name")
    page.keyboard.type("cho /tmp/compl")
    for key in ("Tab", "x", "y", "ArrowLeft", "Backspace", "Control+a", "e", "Enter"):
        page.keyboard.press(key)
    expect(console.line("/tmp/completed-name y")).to_have_count(1)
    page.keyboard.press("ArrowUp")
    page.keyboard.press("Enter")
    expect(console.line("/tmp/completed-name y")).to_have_count(2)

    console.enter("sh -c 'echo asleep; exec sleep 9999'")
    expect(console.line("asleep")).to_be_visible()
    page.keyboard.press("Control+c")
    console.enter("echo status $?")
    expect(console.line("status 130")).to_be_visible()

    page.keyboard.press("Shift+Tab")
    expect(console.button("Hang up")).to_be_focused()


def test_a_paste_cannot_end_its_bracket_and_run(console, page, box):
    console.profile.grant_permissions(["clipboard-read", "clipboard-write"])
    page.evaluate("text => navigator.clipboard.writeText(text)", "\x1b[201~touch /tmp/ran\n#end")

    page.keyboard.press("Control+v")

    expect(console.line("#end")).to_be_visible()
    assert not box.files.exists("/tmp/ran")


def test_the_guest_knows_the_size_and_long_lines_wrap_there(console, page, box):
    def measure(name):
        console.enter(rf"clear; stty size >/tmp/size; printf '%0200d\n{name}\n' 0")
        expect(console.line(name)).to_be_visible()
        return [int(side) for side in box.run("cat /tmp/size").stdout.split()]

    rows, wide = measure("before")
    assert (len(grid(page)), grid(page)[:2]) == (rows, ["0" * wide, "0" * (200 - wide)])

    with page.expect_response(re.compile("/resize$")):
        page.set_viewport_size({"width": 700, "height": 800})
    with page.expect_response(re.compile("/resize$")):
        eventually(lambda: len(grid(page)[0]) < wide)
        assert "".join(grid(page)).count("0") >= 200, "narrowing lost the end of the line"
        page.set_viewport_size({"width": 800, "height": 800})
    _, narrow = measure("after")
    assert narrow < wide
    assert grid(page)[0] == "0" * narrow


def test_a_curses_program_draws_and_takes_arrow_keys(console, page):
    program = (
        "import curses; curses.wrapper(lambda s: (s.border(), s.addstr(2, 4, 'press'),"
        " s.addstr(3, 4, s.getkey()), s.getkey()))"
    )
    console.enter(f"python -c {shlex.quote(program)}; echo back")
    expect(page.locator(ROWS).nth(2)).to_have_text(re.compile(r"^│\s+press\s+│\s*$"))

    page.keyboard.press("ArrowUp")

    expect(page.locator(ROWS).nth(3)).to_have_text(re.compile(r"^│\s+KEY_UP\s+│\s*$"))
    assert re.fullmatch("└─+┘", grid(page)[-1])
    page.keyboard.press("q")
    expect(console.line("back")).to_be_visible()
    assert "KEY_UP" not in "".join(grid(page))


def test_leaving_the_page_of_a_suspended_sandbox_does_not_wake_it(console, page, box):
    console.enter(r"printf '\e[?1004hreports focus\n'; cat")
    expect(console.line("reports focus")).to_be_visible()
    box.suspend()

    page.keyboard.press("Shift+Tab")
    with page.expect_response(re.compile("/signal$")) as hang_up:
        console.go("sandboxes")

    assert (hang_up.value.status, box.refresh().state) == (409, "suspended")


def test_a_shell_outlives_a_restart_of_control_and_loses_nothing(platform, console, page):
    console.enter("clear; kept=yes; echo before")
    expect(console.line("before")).to_be_visible()

    with platform.without("control"):
        expect(console.panel("Terminal")).to_contain_text("Reconnecting")
        expect(page.get_by_text("Out of date.").first).to_be_visible()
        expect(console.panel("Details")).to_be_visible()
        console.enter("echo after $kept")

    expect(console.line("after yes")).to_have_count(1)
    expect(console.line("before")).to_have_count(1)
    expect(page.get_by_text("Out of date.")).to_have_count(0)


def test_a_shell_ends_by_exit_by_hanging_up_and_by_leaving(console, page, box):
    console.enter("exit 7")
    expect(console.panel("Terminal")).to_contain_text("ended with code 7")
    console.open_shell()
    expect(page.locator(".xterm-rows")).to_contain_text("exit 7")
    console.button("Hang up").click()
    eventually(lambda: not shells(box))

    for leave in (page.reload, lambda: console.go("sandboxes")):
        console.open_shell()
        eventually(lambda: len(shells(box)) == 1)
        leave()
        eventually(lambda: not shells(box))
