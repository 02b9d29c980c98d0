"""A whole framework: it runs a command once for each of N seeds, four at a time.

python3 sweep.py 20 sh -c 'echo seed $SEED'
"""

import asyncio
import sys

import tender


async def sweep(seeds: int, command: list[str]) -> int:
    needs = tender.Resources(cpus=1, mem_mib=128)
    want = tender.Want(id="seeds", resources=needs, count=4)
    tasks = [
        tender.Task(
            id=f"seed-{n}", command=command, resources=needs, env={"SEED": f"{n}"}
        )
        for n in range(seeds)
    ]
    failures = 0
    async with await tender.connect() as client:
        driver = await client.driver("sweep")
        await driver.queue(want, tasks)
        async for end in driver.ends():
            print(end.task, end.state, end.message)
            failures += end.state != "finished"
        await driver.teardown()
    return 1 if failures else 0


if __name__ == "__main__":
    if len(sys.argv) < 3 or not sys.argv[1].isdigit():
        sys.exit("usage: sweep.py N COMMAND...")
    try:
        sys.exit(asyncio.run(sweep(int(sys.argv[1]), sys.argv[2:])))
    except tender.TenderError as error:
        sys.exit(f"sweep: {error}")
