import socket

import ray


@ray.remote(num_cpus=2)
class Worker:
    def host(self):
        return socket.gethostname()


ray.init(address="auto")
workers = [Worker.remote(), Worker.remote()]
print(f"actors on {len(set(ray.get([it.host.remote() for it in workers])))} hosts")
