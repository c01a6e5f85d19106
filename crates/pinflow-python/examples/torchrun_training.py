"""Data-parallel training, in which each process's feed finds its own shard and GPU.

    torchrun --standalone --nproc-per-node 2 torchrun_training.py

Across machines, start it as any other torchrun job. With no GPU, it runs on the CPU.
"""

import numpy as np
import torch
import torch.distributed as dist

import pinflow

RECORDS, FEATURES, EPOCHS = 4001, 16, 3


def main():
    # Every process sees the whole set. A real one would be a path, or an h5py or Zarr array.
    random = np.random.default_rng(0)
    inputs, truth = random.normal(size=(RECORDS, FEATURES)), random.normal(size=(FEATURES, 1))
    source = {"x": inputs, "y": inputs @ truth, "index": np.arange(RECORDS)}
    feed = pinflow.Feed(
        source, 50, shuffle=True, dtype={"x": "float32", "y": "float32"}, framework="torch"
    )

    device = torch.device(pinflow.device_name().replace("host", "cpu"))
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(FEATURES, 1).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    for _ in range(EPOCHS):
        seen = []
        for batch in feed:
            loss = torch.nn.functional.mse_loss(model(batch["x"]), batch["y"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            seen.append(batch["index"])

    ours = torch.cat(seen)
    shards = [torch.empty_like(ours) for _ in range(feed.world_size)]
    dist.all_gather(shards, ours)
    distinct = len(torch.cat(shards).unique())
    assert distinct == len(ours) * feed.world_size, "the shards overlap"
    assert loss < 1e-4, "the model did not converge"
    if feed.rank == 0:
        print(f"{feed.world_size} shards of {len(ours)} records, {distinct} distinct")
        print(f"loss {loss:.1e}; {feed.report}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
