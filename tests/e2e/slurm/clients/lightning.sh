#!/bin/bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --time=0-02:00:00
#SBATCH --signal=SIGUSR1@90

srun python with_lightning.py
