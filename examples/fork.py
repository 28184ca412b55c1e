"""Prepare one sandbox, and try each candidate fix in a separate copy."""

from contextlib import ExitStack

from fireyard import Sandbox

BUGGY_CODE = "def area(width, height): return width + height\n"
TEST = "from shapes import area; assert area(3, 4) == 12"
CANDIDATE_OPERATORS = ["-", "*"]

with Sandbox.create() as parent, ExitStack() as cleanup:
    # Slow set-up, such as installing packages, goes here and runs only once.
    parent.files.write("shapes.py", BUGGY_CODE)

    children = [cleanup.enter_context(child) for child in parent.fork(len(CANDIDATE_OPERATORS))]
    for child, operator in zip(children, CANDIDATE_OPERATORS, strict=True):
        child.run(["sed", "-i", f"s/+/{operator}/", "shapes.py"])
        result = child.run(["python", "-c", TEST])
        print(f"width {operator} height:", "passes" if result.exit_code == 0 else "fails")

    print("The parent is unchanged:", parent.files.read_text("shapes.py") == BUGGY_CODE)
