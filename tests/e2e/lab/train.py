"""Trains on every rank, saves on SIGUSR1, and resumes. It knows nothing of Tender but two variables that it prints."""

import json
import os
import signal
import socket
import sys
import time
from pathlib import Path

import pynvml
import torch
import torch.distributed as dist

STEPS = 20
CHECKPOINT = Path("checkpoint.pt")
warned = False


def on_warning(signum, frame):
    global warned
    warned = True


def visible_uuids():
    pynvml.nvmlInit()
    numbers = [int(number) for number in os.environ["CUDA_VISIBLE_DEVICES"].split(",")]
    return [
        pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(number))
        for number in numbers
    ]


def anyone_warned():
    flag = torch.tensor(int(warned))
    dist.all_reduce(flag)
    return flag.item() > 0


signal.signal(signal.SIGUSR1, on_warning)
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(rank)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
first = 0
if CHECKPOINT.exists():
    first, weights = torch.load(CHECKPOINT)
    model.load_state_dict(weights)

for step in range(first, STEPS):
    # The first attempt is to meet its time limit half way, however fast the machine is.
    if step == STEPS // 2 and first == 0:
        while not anyone_warned():
            time.sleep(0.2)
        if rank == 0:
            torch.save((step, model.state_dict()), CHECKPOINT)
        time.sleep(3600)
    inputs = torch.randn(32, 4)
    loss = torch.nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True))
    model.zero_grad()
    loss.backward()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= 0.2 * parameter.grad

report = {
    "rank": rank,
    "world": dist.get_world_size(),
    "host": socket.gethostname(),
    "resumed_at": first,
    "attempt": os.environ["TENDER_ATTEMPT"],
    "weights": model.module.weight.tolist()[0],
    "visible": visible_uuids(),
    "given": os.environ["TENDER_GPU_UUIDS"].split(","),
}
sys.stdout.write(json.dumps(report) + "\n")
dist.destroy_process_group()
# PyTorch aborts if one of gloo's threads drops a tensor while Python shuts down.
sys.stdout.flush()
os._exit(0)
