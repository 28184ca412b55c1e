"""A sandbox that counts, with a client that reads along and another that keeps calling."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event

from fireyard import Client, Sandbox

_COUNT = "n=0; until [ -e stop ]; do n=$((n+1)); echo $n; sleep 0.3; done"


@contextmanager
def counting(platform, boxes):
    """Afterwards each has counted on in one process, and no client has seen an error.

    The clients retry nothing, so that it is the platform that hides each move.
    """
    client = Client(platform.url, platform.api_key, retry_seconds=0)
    boxes = [Sandbox.connect(box.id, client=client) for box in boxes]
    is_over = Event()

    def keep_calling():
        calls = 0
        while not is_over.wait(0.5):
            box = boxes[calls % len(boxes)]
            assert box.run("hostname").stdout == f"{box.id}\n"
            calls += 1

    with ThreadPoolExecutor(len(boxes) + 1) as threads:
        streams = [box.stream(_COUNT) for box in boxes]
        for stream in streams:
            next(stream)  # It has started.
        readers = [threads.submit(list, stream) for stream in streams]
        caller = threads.submit(keep_calling)
        try:
            yield
        finally:
            is_over.set()
            for box in boxes:
                box.run("touch stop")
        caller.result()
        for reader in readers:
            *output, ending = reader.result()
            numbers = "".join(event.text for event in output).split()
            assert ending.exit_code == 0
            assert numbers == [str(number + 1) for number in range(len(numbers))]
            assert len(numbers) > 1
