"""Upload a script and its input, stream the script's output, and read the file that it writes."""

from fireyard import Output, Sandbox

ORDERS = """\
item,price
tea,3
cake,4
"""
SCRIPT = """\
import csv
from pathlib import Path

orders = list(csv.DictReader(open("orders.csv")))
for order in orders:
    print("Adding", order["item"], flush=True)
Path("total.txt").write_text(str(sum(int(order["price"]) for order in orders)))
"""

with Sandbox.create() as box:  # Leaving the block deletes the sandbox.
    box.files.write("orders.csv", ORDERS)
    box.files.write("add_up.py", SCRIPT)

    for event in box.stream(["python", "add_up.py"], timeout=60):
        if isinstance(event, Output):
            print(event.text, end="")
    print("Total:", box.files.read_text("total.txt"))

    # A failed command does not raise, so check the exit code.
    result = box.run("test -e refunds.csv")
    print("Exit code of a failed command:", result.exit_code)
