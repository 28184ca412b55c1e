"""A real shell in a real VM. What is drawn is checked against the guest's own view."""

import re
import shlex

import pytest
from playwright.sync_api import expect

from harness.waiting import eventually

pytestmark = pytest.mark.slow


@pytest.fixture
def page(console, box):
    page = console.sign_in(f"sandboxes/{box.id}")
    console.open_shell()
    return page


def grid(page):
    return [line.rstrip() for line in page.locator(".grid .line").all_text_contents()]


def shells(box):
    return [command for command in box.list_commands() if command.pty and not command.exit]


def test_sequences_draw_what_xterm_would(console, page):
    cases = {
        r"abcdef\e[3D\e[K!": ["abc!"],
        r"abcdef\r\e[2P\e[C\e[2@": ["c  def"],
        r"abcdef\e[3G\e[2X\e[H\e[1K": [" b  ef"],
        r"\e[3;4Hx\e[2Ay\e[B\e[3Dz\e[4H": ["    y", "  z", "   x"],
        r"1\n2\n3\e[2H\e[Lnew\e[H\e[M": ["new", "2", "3"],
        r"1\n2\n3\n4\e[2;3r\e[3H\nfive\e[r": ["1", "3", "five", "4"],
        r"1\n2\e[H\eMtop": ["top", "1", "2"],
        r"main\e[?1049hother\e[?1049l!": ["main!"],
        r"a\tb\e7\e[2Hc\e8d": ["a       bd", "c"],
        r"\e(0lqk\e(Bq-\e[3b": ["┌─┐q----"],
        r"日本e\xcc\x81\e[7G|\xff": ["日本e\u0301 |\ufffd"],
        r"\e]0;title\a\e]8;;javascript:1\e\\link\e]52;c;eA==\a\eP1\e\\": ["link"],
        r"ok\e[2H\e[999999999999@\e[999999999999L\e[999999999999P": ["ok"],
    }
    for number, (output, expected) in enumerate(cases.items()):
        console.enter(rf"printf '\e[H\e[2J{output}\e[9Hcase %d\n' {number}")
        expect(console.line(f"case {number}")).to_be_visible()
        assert grid(page)[:8] == [*expected, *[""] * 8][:8], output
    assert "title" not in page.title()
    assert page.locator(".terminal a").count() == 0


def test_colours(console, page):
    console.enter(r"printf '\e[31mA\e[38;5;208mB\e[0;1;48;2;1;2;3mC\e[0mD\n'")

    a, b, c, d = (console.line("ABCD").locator("span").nth(n) for n in range(4))
    expect(a).to_have_css("color", "rgb(240, 118, 110)")
    expect(b).to_have_css("color", "rgb(255, 135, 0)")
    expect(c).to_have_css("background-color", "rgb(1, 2, 3)")
    expect(c).to_have_css("font-weight", "700")
    expect(d).to_have_css("font-weight", "400")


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

    page.keyboard.press("Control+Shift+V")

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
    _, narrow = measure("after")
    assert narrow < wide
    assert grid(page)[0] == "0" * narrow


def test_a_curses_program_draws_and_takes_arrow_keys(console, page):
    program = (
        "import curses; curses.wrapper(lambda s: (s.border(), s.addstr(2, 4, 'press'),"
        " s.addstr(3, 4, s.getkey()), s.getkey()))"
    )
    console.enter(f"python -c {shlex.quote(program)}; echo back")
    expect(page.locator(".grid .line").nth(2)).to_have_text(re.compile("^│ +press +│$"))

    page.keyboard.press("ArrowUp")

    expect(page.locator(".grid .line").nth(3)).to_have_text(re.compile("^│ +KEY_UP +│$"))
    assert re.fullmatch("└─+┘", grid(page)[-1])
    page.keyboard.press("q")
    expect(console.line("back")).to_be_visible()
    assert "KEY_UP" not in "".join(grid(page))


def test_scrollback_is_bounded_and_in_order(console, page):
    console.enter("seq 30000")

    expect(console.line("30000")).to_be_visible()
    numbers = [int(line) for line in page.locator(".line").all_text_contents() if line.isdigit()]
    assert 2000 <= len(numbers) < 2100
    assert numbers == list(range(numbers[0], 30001))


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

    for leave in (console.button("Hang up").click, page.reload, lambda: console.go("sandboxes")):
        console.open_shell()
        assert len(shells(box)) == 1
        leave()
        eventually(lambda: not shells(box))
