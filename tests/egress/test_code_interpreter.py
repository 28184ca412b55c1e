"""The `code-interpreter-v1` template, through E2B's own client."""

import base64
from unittest import mock

import pytest
from e2b import NotFoundException, SandboxException, TimeoutException
from e2b_code_interpreter import Sandbox

import fireyard
from fireyard.model.presets import PRESETS
from harness.e2b_clients import aimed_at
from harness.waiting import PATIENCE_SECONDS

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

TEMPLATE = "code-interpreter-v1"
LIFETIME_SECONDS = 3000


@pytest.fixture(scope="module", autouse=True)
def template(platform, world):
    with mock.patch.object(world[1].web, "mirrored", PRESETS["pypi"]):
        platform.cli("template", "build", TEMPLATE, "--recipe", TEMPLATE, "--memory-mib", 512)
    with aimed_at(platform):
        yield


def create(**options):
    return Sandbox.create(timeout=LIFETIME_SECONDS, request_timeout=PATIENCE_SECONDS, **options)


@pytest.fixture(scope="module")
def box(template):
    with create(envs={"GREETING": "hello"}) as sandbox:
        yield sandbox


def printed(execution):
    assert execution.error is None, execution.error
    return "".join(execution.logs.stdout)


def test_state_is_kept_between_calls(box):
    first = box.run_code("x = 20")
    second = box.run_code("import sys; print('out'); print('err', file=sys.stderr); x + 22")

    assert (first.results, second.text) == ([], "42")
    assert (printed(second), "".join(second.logs.stderr)) == ("out\n", "err\n")
    assert second.execution_count == first.execution_count + 1


def test_an_error_has_its_name_value_and_traceback(box):
    error = box.run_code("def divide():\n    return 1 / 0\ndivide()").error

    assert (error.name, error.value) == ("ZeroDivisionError", "division by zero")
    assert "return 1 / 0" in error.traceback


def test_tables_and_plain_data_come_as_data(box):
    (table,) = box.run_code("import pandas; pandas.DataFrame({'a': [1.5, None]})").results
    (plain,) = box.run_code("{'a': [1, 'two']}").results

    assert table.data == {"a": [1.5, None]}
    assert "<table" in table.html
    assert plain.json == {"a": [1, "two"]}


def test_a_figure_comes_as_a_picture_and_a_chart(box):
    box.run_code("import matplotlib.pyplot as plt")

    (bars,) = box.run_code("plt.bar(['a', 'b'], [3, 4]); plt.title('Sales'); plt.show()").results
    (boxes,) = box.run_code("plt.boxplot([[1, 2, 3], [2, 5, 9]]); plt.show()").results

    assert base64.b64decode(bars.png).startswith(b"\x89PNG")
    assert (bars.chart.type, bars.chart.title) == ("bar", "Sales")
    assert [(bar.label, bar.value) for bar in bars.chart.elements] == [("a", 3), ("b", 4)]
    assert boxes.chart.type == "box_and_whisker"


def test_code_runs_as_the_user_among_the_sandboxes_files(box):
    box.files.write("note", "written")

    execution = box.run_code("!id -un; pwd; sudo id -un; cat note")

    assert printed(execution).split() == ["user", "/home/user", "root", "written"]


@pytest.mark.parametrize(
    ("language", "code"),
    [("python", "import os; print(os.environ['GREETING'])"), ("bash", "printenv GREETING")],
)
def test_a_calls_variables_hide_the_sandboxes_for_that_call(box, language, code):
    assert printed(box.run_code(code, language, envs={"GREETING": "it's me"})) == "it's me\n"
    assert printed(box.run_code(code, language)) == "hello\n"


@pytest.mark.parametrize(
    ("language", "forever", "show"),
    [
        ("python", "import time; time.sleep(9999)", "print(kept)"),
        ("bash", "sleep 9999", "echo $kept"),
    ],
)
def test_a_time_out_interrupts_the_cell_and_keeps_the_state(box, language, forever, show):
    box.run_code("kept=7", language)

    with pytest.raises(TimeoutException):
        box.run_code(forever, language, timeout=3)

    assert printed(box.run_code(show, language)) == "7\n"


def test_bash_reports_a_failure(box):
    execution = box.run_code("echo no >&2; (exit 3)", language="bash")

    assert (execution.error.value, execution.logs.stderr) == ("3", ["no\n"])


def test_a_missing_language_is_refused_by_name(box):
    with pytest.raises(SandboxException, match="cannot run 'java'"):
        box.run_code("1", language="java")


def test_a_context_has_its_own_state_until_it_is_restarted_or_removed(box):
    context = box.create_code_context(cwd="/tmp")
    assert box.run_code("import os; own = os.getcwd(); own", context=context).text == "/tmp"
    assert box.run_code("own").error.name == "NameError"
    assert context in box.list_code_contexts()

    box.restart_code_context(context)
    assert box.run_code("own", context=context).error.name == "NameError"
    assert box.run_code("import os; os._exit(1)", context=context).error.name == "KernelEnded"
    assert box.run_code("1 + 1", context=context).text == "2"

    box.remove_code_context(context)
    with pytest.raises(NotFoundException):
        box.run_code("1", context=context)


def test_each_sandbox_and_fork_is_reseeded_once(platform):
    draw = "import numpy, random; print(random.random(), numpy.random.random())"

    with create() as other:
        draws = [printed(other.run_code(draw))]
    with create() as one:
        draws.append(printed(one.run_code(draw)))
        one.run_code("random.seed(1); numpy.random.seed(1)")
        (forked,) = fireyard.Sandbox.connect(one.sandbox_id, client=platform.client).fork()
        with forked:
            child = Sandbox.connect(forked.id, timeout=LIFETIME_SECONDS)
            draws += [printed(each.run_code(draw)) for each in (child, one)]

    assert draws[-1] == "0.13436424411240122 0.417022004702574\n"
    assert len(set("".join(draws).split())) == 8
