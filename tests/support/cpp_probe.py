"""The C++ interface, in the shape of the Python one, by way of tests/cpp/probe."""

import dataclasses
import functools
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import torch

import contract
import flashcomm
from ranks import GroupSpec

ROOT = Path(__file__).parents[2]
BUILD = ROOT / "build" / f"probe-{torch.__version__}"
NUMBERS = ["enabled", "rank", "size", "align", "num_tokens", "padded_tokens", "local_tokens", "pad_size"]


def build():
    cmake = Path(sys.executable).with_name("cmake")
    prefix = f"-DCMAKE_PREFIX_PATH={flashcomm.cmake_prefix_path}"
    subprocess.run([cmake, "-S", ROOT / "tests/cpp/probe", "-B", BUILD, prefix], check=True)
    subprocess.run([cmake, "--build", BUILD], check=True)


@functools.cache
def probe():
    torch.ops.load_library(BUILD / "libprobe.so")
    return torch.ops.probe


@functools.cache
def communicator(group_name, bare_device=None):
    return probe().new_communicator(group_name, bare_device and torch.device(bare_device))


@dataclasses.dataclass(frozen=True)
class ThroughCpp(GroupSpec):
    """The ranks of a group, calling the C++ ops on their ProcessGroup or on its bare Backend."""

    name: str = ""
    group: object = None
    bare: bool = False

    @classmethod
    def on(cls, tp, bare):
        return cls(tp.backend, tp.world_size, tp.members, tp.device, tp.hosts, tp.name, tp.group, bare)

    @property
    def handle(self):
        return communicator(self.name, self.device if self.bare else None)

    def call(self, name, tensors, keywords):
        if name == "all_reduce_":
            return probe().all_reduce_(self.handle, *tensors)
        if name.endswith("_norm"):
            return probe().call_norm(self.handle, name, tensors, **keywords)
        return probe().call(self.handle, name, *tensors, **{k: v for k, v in keywords.items() if v is not None})


def build_context(tokens, group, *, device=None, **options):
    device = device and torch.device(device)
    handle, reason, shape, numbers = probe().build_context(
        communicator(group.group_name), tokens, device=device, **options
    )
    return SimpleNamespace(handle=handle, reason=reason, shape=tuple(shape), **dict(zip(NUMBERS, numbers, strict=True)))


def pad_sequence(x, ctx):
    return probe().pad_sequence(x, ctx.handle)


def shard_sequence(x, ctx):
    return probe().shard_sequence(x, ctx.handle)


def gather_sequence(x, ctx):
    return probe().gather_sequence(x, ctx.handle)


def check_contract(tp):
    assert probe().warmup(tp.handle) == tp.backend
    contract.check_fused_ops_match_float64(tp, torch.bfloat16)
    contract.check_shards_may_be_uneven_or_empty(tp, "on")
    contract.check_plain_sums(tp, torch.float32)
    contract.check_all_gather_moves_any_dtype_and_shape(tp, torch.int64)
    contract.check_int8_with_scales_that_differ_between_ranks(tp, torch.float16)
    contract.check_inputs_are_kept_and_outputs_are_new(tp)
    contract.check_inference_mode(tp)
