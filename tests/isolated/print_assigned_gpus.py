"""Print this Slurm task's rank and the physical indices of its assigned GPUs. slurm.py runs this with `srun`."""

import json
import os

import jax

from msrnet_jax import distributed

if __name__ == "__main__":
    distributed.initialize_cluster(distributed.Launch())
    visible_gpus = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    assigned_indices = jax.config.read("jax_cuda_visible_devices").split(",")
    assigned_gpus = [int(visible_gpus[int(index)]) for index in assigned_indices]
    print("GPUs", json.dumps([jax.process_index(), assigned_gpus]))
