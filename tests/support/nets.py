"""A small network, plain and sharded, with the gradients of both."""

import torch
import torch.utils.checkpoint
from torch import nn

from fsdp_mt.checkpoint_activations import checkpoint_wrapper
from fsdp_mt.sharding import FullyShardedDataParallel as Fsdp
from fsdp_mt.sharding.shard_layout import Layout


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(5, 7), nn.Linear(7, 5)

    def forward(self, x, notes=None):
        hidden = self.up(x).tanh()
        if notes is not None:
            notes.append(hidden)
        return self.down(hidden)


class Net(nn.Module):
    def __init__(self, wrap=lambda block: block):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Linear(5, 5)
        self.blocks = nn.ModuleList(wrap(Block()) for _ in range(3))

    def forward(self, x, route=None):
        return (route or straight)(self, self.first(x))


def straight(net, x):
    for block in net.blocks:
        x = block(x)
    return x


def repeated(net, x):
    return net.blocks[0](net.blocks[1](net.blocks[0](x)))


def inputs(rank, seed=0):
    return torch.randn(2, 3, 5, generator=torch.Generator().manual_seed(rank + 10 * seed))


def one_backward(loss_of):
    loss_of(0).backward()


def two_forwards_then_two_backwards(loss_of):
    first, second = loss_of(0), loss_of(1)
    first.backward()
    second.backward()


ORDERS = {
    "no recomputation": lambda block, options: Fsdp(block, **options),
    "inside": lambda block, options: Fsdp(checkpoint_wrapper(block), **options),
    "outside": lambda block, options: checkpoint_wrapper(Fsdp(block, **options)),
    "both": lambda block, options: checkpoint_wrapper(Fsdp(checkpoint_wrapper(block), **options)),
}


def sharded_net(order="inside", **options):
    options["compute_device"] = torch.device("cpu")
    return Fsdp(Net(lambda block: ORDERS[order](block, options)), **options)


def whole_gradients(model):
    layout, slices = Layout(model), {}
    for shard in layout.shards:
        if shard.master.grad is not None:
            parts = zip(
                layout.entries_of(shard.master),
                shard.split_shard(shard.master.grad),
                shard.gradient.used,
                strict=True,
            )
            slices |= {entry.name: part for entry, part, used in parts if used}
    return layout.gather(slices)


def plain_gradients(route, schedule):
    net = Net()
    for rank in range(2):
        schedule(lambda seed, rank=rank: net(inputs(rank, seed), route).square().sum() / 2)
    return {name: param.grad for name, param in net.named_parameters() if param.grad is not None}
