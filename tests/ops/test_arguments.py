"""Every argument is checked, with a message that names it, by the real and the meta kernels alike."""

import pytest
import torch

import flashcomm
from ranks import c10d, new_group, shm, ucx
from wrong_arguments import WRONG, ones

ops = torch.ops.flashcomm


WRONG_FOR_THE_GROUP = [
    ("all_gather", [ones(2, 3)], {"num_tokens": 5}, "num_tokens is 5, but 2 ranks of 2 rows hold only 4"),
    ("mm_all_reduce", [ones(2, 4), ones(4, 5)], {"shard_sizes": [4]}, "K for each of the 2 ranks"),
    ("mm_all_reduce", [ones(2, 4), ones(4, 5)], {"shard_sizes": [3, 3]}, "K is 4 on rank"),
    ("all_gather_mm", [ones(2, 4), ones(4, 5)], {"num_tokens": 4, "shard_sizes": [4, 4]}, "N is 5 on rank"),
    ("mm_all_reduce", [ones(2, 4), ones(4, 5, device="meta")], {}, "x is on cpu but w is on meta"),
]


def to_meta(value):
    return value.to("meta") if isinstance(value, torch.Tensor) else value


@pytest.mark.on(shm(2))
def test_wrong_arguments(tp):
    for name, tensors, keywords, message in WRONG + WRONG_FOR_THE_GROUP:
        with pytest.raises((ValueError, TypeError), match=message):
            tp.call(name, tensors, keywords)
    for name, tensors, keywords, message in WRONG:
        with pytest.raises((ValueError, TypeError), match=message):
            tp.call(name, map(to_meta, tensors), {key: to_meta(value) for key, value in keywords.items()})
    with pytest.raises(ValueError, match="group_size is 3, but the group has 2 ranks"):
        ops.reduce_scatter(ones(2, 3), tp.name, 3)
    for name in ("all_reduce", "all_gather", "mm_all_reduce", "all_gather_mm"):
        keywords = {"group_size": 0} | ({"num_tokens": 1} if "gather" in name else {})
        with pytest.raises(ValueError, match="group_size is 0, but the group has 2 ranks"):
            tp.call(name, [ones(2, 2)] * (1 + ("mm" in name)), keywords)
    with pytest.raises(ValueError, match="no process group is named 'nobody'"):
        ops.all_reduce(ones(2, 3), "nobody")
    assert (tp.op("mm_all_reduce", ones(2, 4), ones(4, 5), fusion=" ON ", comm_mode="AIV") == 8).all()


def tensor_arguments(name):
    """Right ones, by their names."""
    right = {"x": ones(4, 4), "w": ones(4, 4), "residual": ones(4, 4), "weight": ones(4)}
    return {each.name: right[each.name] for each in getattr(ops, name).default._schema.arguments if each.name in right}


@pytest.mark.on(shm(2))
@pytest.mark.parametrize("name", flashcomm.ops.__all__)
def test_a_missing_tensor_is_named(tp, name):
    tensors, eps = tensor_arguments(name), {"eps": 1e-6} if "norm" in name else {}
    bare, function = ({key: 8} if "gather" in name else eps for key in ("num_tokens", "tokens"))
    group = [] if name == "add_rms_norm" else [tp.name, tp.size][: 1 + ("scatter" in name)]
    for missing in tensors:
        given = (tensors | {missing: None}).values()
        with pytest.raises(TypeError, match=f"{name}: {missing} is None, but must be a tensor"):
            getattr(ops, name)(*given, *group, **bare)
        with pytest.raises(TypeError, match=f"{name}: {missing} is None, but must be a tensor"):
            getattr(flashcomm.ops, name)(*given, **function)
    assert tp.op("all_reduce", ones(1, 1)).item() == 2


@pytest.mark.on(shm(2) + ucx(2) + c10d(2))
def test_a_missing_x_on_one_rank_fails_its_peer(tp):
    group = new_group()
    with pytest.raises(TypeError if tp.rank else RuntimeError, match="all_reduce: x is None"):
        ops.all_reduce(None if tp.rank else ones(2, 2), group)


def test_meta_kernels_need_no_group():
    x, w = torch.empty(37, 8, device="meta").half(), torch.empty(8, 5, device="meta").half()
    results = {
        (16, 5): ops.mm_reduce_scatter(x, w, "any", 3, align=4),
        (37, 5): ops.mm_all_reduce(x, w, "any"),
        (100, 5): ops.all_gather_mm(x, w, "any", num_tokens=100),
        (13, 8): ops.reduce_scatter(x, "any", 3),
        (100, 2, 4): ops.all_gather(x.view(37, 2, 4), "any", num_tokens=100),
        (37, 8): ops.all_reduce(x, "any"),
    }
    for shape, result in results.items():
        assert (result.shape, result.dtype, result.device.type) == (shape, torch.half, "meta")


@pytest.mark.on(shm(2))
def test_a_gradient_is_an_error(tp):
    y = tp.op("mm_all_reduce", ones(2, 4), ones(4, 5, requires_grad=True))
    with pytest.raises(RuntimeError, match="derivative for flashcomm::mm_all_reduce is not implemented"):
        y.sum().backward()
