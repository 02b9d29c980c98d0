import os
import socket
import sys

import torch.distributed as dist

dist.init_process_group("gloo")
hosts = [None] * dist.get_world_size()
dist.all_gather_object(hosts, socket.gethostname())
if dist.get_rank() == 0:
    print(f"{len(hosts)} ranks on {len(set(hosts))} hosts")
dist.destroy_process_group()
# PyTorch aborts if one of gloo's threads drops a tensor while Python shuts down.
sys.stdout.flush()
os._exit(0)
