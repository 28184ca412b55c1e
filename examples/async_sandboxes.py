"""Run each job in its own sandbox, with a limit on how many sandboxes exist at once."""

import asyncio

from fireyard import AsyncSandbox

JOBS = ["echo $((6 * 7))", "seq -s + 4", "exit 3"]
MAX_SANDBOXES = 2
TIMEOUT_SECONDS = 300


async def run_job(job: str, slots: asyncio.Semaphore) -> str:
    """Run the job in a new sandbox, and return its output or how it failed."""
    async with slots, await AsyncSandbox.create() as box:
        result = await box.run(job, timeout=TIMEOUT_SECONDS)
    if result.exit_code != 0:
        return f"{result.reason} with code {result.exit_code}"
    return result.stdout.strip()


async def main() -> None:
    """Run all the jobs, and print the results in order."""
    slots = asyncio.Semaphore(MAX_SANDBOXES)
    results = await asyncio.gather(*(run_job(job, slots) for job in JOBS))
    for job, result in zip(JOBS, results, strict=True):
        print(f"{job} -> {result}")


asyncio.run(main())
