"""Trains on every rank, with a checkpoint at each step. In its first run, rank 2 stops for good."""

import os
import signal
import socket
import sys
from pathlib import Path

import torch
import torch.distributed as dist

CHECKPOINT = Path("checkpoint.pt")

dist.init_process_group("gloo")
rank = dist.get_rank()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
first = 0
if CHECKPOINT.exists():
    first, weights = torch.load(CHECKPOINT)
    model.load_state_dict(weights)

for step in range(first, 10):
    if (first, step, rank) == (0, 5, 2):
        Path("stopped-on").write_text(socket.gethostname())
        os.kill(os.getpid(), signal.SIGSTOP)
    model(torch.randn(32, 4)).sum().backward()
    if rank == 0:
        torch.save((step + 1, model.state_dict()), CHECKPOINT)

print(socket.gethostname(), "resumed at", first, flush=True)
dist.destroy_process_group()
# PyTorch aborts if one of gloo's threads drops a tensor while Python shuts down.
sys.stdout.flush()
os._exit(0)
