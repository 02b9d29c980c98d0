import os
from pathlib import Path

import hydra


@hydra.main()
def main(config):
    Path(f"rate-{config.rate}").write_text(os.environ["SLURMD_NODENAME"])


if __name__ == "__main__":
    main()
