import parsl
from parsl.addresses import address_by_interface
from parsl.executors import HighThroughputExecutor
from parsl.launchers import SrunLauncher
from parsl.providers import SlurmProvider


@parsl.python_app
def meet():
    """Returns once it has run on two hosts."""
    import socket
    import time
    from pathlib import Path

    Path(f"on-{socket.gethostname()}").touch()
    while len(list(Path().glob("on-*"))) < 2:
        time.sleep(0.1)
    return socket.gethostname()


provider = SlurmProvider(nodes_per_block=2, launcher=SrunLauncher(), max_blocks=1)
address = address_by_interface("eth0")
executor = HighThroughputExecutor(
    provider=provider, address=address, max_workers_per_node=1
)
with parsl.load(parsl.Config(executors=[executor], usage_tracking=0)):
    assert len({future.result() for future in [meet(), meet()]}) == 2
    statuses = provider.status(list(provider.resources))
    assert [status.state.name for status in statuses] == ["RUNNING"], statuses
