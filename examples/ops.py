"""The ops on their own.

torchrun --nproc-per-node 2 examples/ops.py
"""

import torch
import torch.distributed as dist

import flashcomm

dist.init_process_group("gloo")
rank, size, group = dist.get_rank(), dist.get_world_size(), dist.new_group().group_name
ops = torch.ops.flashcomm

torch.manual_seed(0)  # the same whole problem on every rank, of which each takes some input features
x, weight, bias = torch.randn(7, 96), torch.randn(40, 96), torch.randn(40)
my_x, my_weight = x.tensor_split(size, dim=1)[rank], weight.tensor_split(size, dim=1)[rank]

whole = ops.mm_all_reduce(my_x, my_weight.t(), group, bias=bias)  # [7, 40]
my_rows = ops.mm_reduce_scatter(my_x, my_weight.t(), group, size, bias=bias)  # [4, 40] on 2 ranks
gathered = ops.all_gather(my_rows, group, num_tokens=7)  # [7, 40]

torch.testing.assert_close(whole, x @ weight.t() + bias, rtol=1e-4, atol=1e-4)
torch.testing.assert_close(gathered, whole)
if rank == 0:
    print(flashcomm.explain("mm_all_reduce", my_x, my_weight.t(), group))
dist.destroy_process_group()
