"""FlashComm1 in a hand-written decoder block.

torchrun --nproc-per-node 2 examples/decoder_block.py
"""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import gelu, scaled_dot_product_attention

import flashcomm
from flashcomm import ColumnParallelLinear, FC1Context, RowParallelLinear

HIDDEN, HEAD = 192, 16


def attend(qkv: Tensor) -> Tensor:
    """Causal attention over however many heads `qkv` holds, each as its query, key and value side by side."""
    q, k, v = qkv.unflatten(-1, (-1, 3, HEAD)).permute(3, 0, 2, 1, 4)
    return scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)


class Block(nn.Module):
    def __init__(self, qkv: nn.Linear, out: nn.Linear, up: nn.Linear, down: nn.Linear) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(HIDDEN, elementwise_affine=False)
        self.qkv, self.out = ColumnParallelLinear.from_linear(qkv), RowParallelLinear.from_linear(out)
        self.up, self.down = ColumnParallelLinear.from_linear(up), RowParallelLinear.from_linear(down)

    def forward(self, x: Tensor, ctx: FC1Context) -> Tensor:
        # Under FC1, x has only this rank's tokens. Between a column and a row layer there are all, with no padding.
        x = x + self.out(attend(self.qkv(self.norm(x), ctx)), ctx)
        return x + self.down(gelu(self.up(self.norm(x), ctx)), ctx)


dist.init_process_group("gloo")
torch.manual_seed(0)
torch.set_grad_enabled(False)
qkv, out = nn.Linear(HIDDEN, 3 * HIDDEN), nn.Linear(HIDDEN, HIDDEN)  # 12 heads: for 1, 2, 3, 4, 6 or 12 ranks
up, down = nn.Linear(HIDDEN, 500), nn.Linear(500, HIDDEN)
block = Block(qkv, out, up, down)

config = flashcomm.Config(fc1_min_tokens=256)  # on one host, auto would leave FC1 off
for length in (5, 301):
    x = torch.randn(1, length, HIDDEN)
    ctx = flashcomm.build_context(x.shape[:-1], config=config)
    y = flashcomm.gather_sequence(block(flashcomm.shard_sequence(x, ctx), ctx), ctx)

    half_way = x + out(attend(qkv(block.norm(x))))
    torch.testing.assert_close(y, half_way + down(gelu(up(block.norm(half_way)))))
    if dist.get_rank() == 0:
        print(f"{length} tokens, {ctx.local_tokens} on each rank: {ctx.reason}")
dist.destroy_process_group()
