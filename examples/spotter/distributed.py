"""Trains the spotter in several processes, with DistributedDataParallel.

Usage: torchrun --nproc-per-node 2 distributed.py
"""

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from train import STEPS, Spotter, report, train


def main(steps: int = STEPS) -> Spotter:
    dist.init_process_group("gloo")
    model = Spotter()
    train(DistributedDataParallel(model), steps, dist.get_rank(), dist.get_world_size())
    if dist.get_rank() == 0:
        report(model)
    dist.destroy_process_group()
    return model


if __name__ == "__main__":
    main()
