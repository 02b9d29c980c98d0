import os
import socket
import time
from pathlib import Path

import lightning
import torch

IS_RESTART = "SLURM_RESTART_COUNT" in os.environ


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def on_train_start(self):
        line = f"{socket.gethostname()} {self.trainer.world_size} resumed={self.current_epoch > 0}\n"
        with Path(f"rank{self.global_rank}").open("a") as file:
            file.write(line)

    def training_step(self, batch):
        # Lightning saves in its signal handler, which hangs if the signal finds one rank inside a collective.
        while self.current_epoch > 0 and not IS_RESTART:
            Path(f"waiting{self.global_rank}").touch()
            time.sleep(0.1)
            if self.trainer.received_sigterm:
                break
        self.trainer.should_stop = IS_RESTART
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


trainer = lightning.Trainer(
    accelerator="cpu",
    devices=1,
    num_nodes=2,
    strategy="ddp",
    max_epochs=-1,
    logger=False,
    enable_progress_bar=False,
)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(16, 4), batch_size=2))
