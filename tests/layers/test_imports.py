"""The package and its layers stand without transformers."""

import sys

from commands import run

PROGRAM = """
import sys, torch, torch.distributed as dist, flashcomm

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
config = flashcomm.Config(quantization="w8a8_dynamic", fc1="on")
ctx = flashcomm.build_context(3, config=config)
embedding, head = flashcomm.VocabParallelEmbedding(9, 4), flashcomm.ParallelLMHead(9, 4)
qkv = flashcomm.QKVParallelLinear(4, 2, 1, config=config)
head.tie_weights(embedding).load_weight("weight", torch.ones(9, 4))
qkv.load_weight("weight", torch.ones(6, 4))
row = flashcomm.RowParallelLinear.from_linear(torch.nn.Linear(6, 4), config=config)
x = embedding(torch.arange(3), ctx)
normed, _ = row.forward_with_norm(qkv(x, ctx), x, torch.ones(4), ctx, eps=1e-6)
print(list(head(normed, ctx).shape), [name for name in ("transformers", "safetensors") if name in sys.modules])
"""


def test_the_layers_load_no_transformers():
    result = run(sys.executable, "-c", PROGRAM)
    assert result.stdout.strip() == "[3, 9] []", result.stderr
