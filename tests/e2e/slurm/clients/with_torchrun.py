import socket

import torch.distributed as dist

dist.init_process_group("gloo")
hosts = [None] * dist.get_world_size()
dist.all_gather_object(hosts, socket.gethostname())
if dist.get_rank() == 0:
    print(f"{len(hosts)} ranks on {len(set(hosts))} hosts")
dist.destroy_process_group()
