"""Under torchrun: train with DDP, Accelerate and Hugging Face's Trainer in turn, as written and then watched."""

import torch
import torch.distributed as dist
from test_frameworks import text
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from watched import Images, Net, distance, images, plain, watched


def with_ddp():
    model = Net()
    wrapped, optimizer = DistributedDataParallel(model), torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    loader = DataLoader(Images(48), 6, sampler=DistributedSampler(Images(48)))
    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        for index, (x, y) in enumerate(loader):
            cross_entropy(wrapped(x), y).backward()
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()
            if index in (0, 1):  # on one rank alone, before and after a step
                if dist.get_rank() == 0:
                    model.eval()
                    with torch.no_grad():
                        [model(x) for x, _ in images(12)]
                    model.train()
                dist.barrier()
    return model


dist.init_process_group("gloo")
for script, samples, settings in (
    (with_ddp, 96, {"channels_last": True, "workers": 1}),
    (text("accelerate"), 48, {"trim_padding": True}),
    (text("huggingface"), 48, {"trim_padding": True}),
):
    model, loop = watched(script, settings | {"checkpointing": "full", "fused_optimizer": True})
    assert (loop.monitor.samples, loop.applied["devices"], loop.no_effect) == (samples, 2, {}), vars(loop)
    assert distance(model, plain(script)) < 1e-5
dist.destroy_process_group()
