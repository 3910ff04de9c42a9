"""Edits saved checkpoints, and compares what flashcomm loads from them with what transformers does."""

import json

import torch
from safetensors.torch import load_file, save_file

from flashcomm.hf.loading import open_pretrained


def edit_tensors(folder, change, file="model.safetensors"):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / file).items()}
    change(tensors)
    save_file(tensors, folder / file)


def edit_config(folder, file="config.json", **values):
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | values))


def load_whole(name_or_path, **keywords):
    """As `from_pretrained` loads a model, less the sharding."""
    model, reader = open_pretrained(name_or_path, **keywords)
    reader.fill(model)
    return model


def tensors_of(model):
    return dict(model.named_parameters()) | dict(model.named_buffers())


def assert_same_model(got, expected):
    """The same class, values, types and ties: a tied weight is listed once."""
    assert type(got) is type(expected)
    torch.testing.assert_close(tensors_of(got), tensors_of(expected), rtol=0, atol=0)


def slices_of(shape):
    """For each dimension: a span across its middle, one in its second half, every second entry, and none."""
    for dim, size in enumerate(shape):
        for span in (slice(size // 3, size - size // 4), slice(size // 2, size), slice(1, None, 2), slice(1, 1)):
            yield (*[slice(None)] * dim, span)
            if dim:
                yield (shape[0] - 1, *[slice(None)] * (dim - 1), span)


def assert_reads_like(expected, folder, tolerance=0, **keywords):
    """Slices of every parameter are those of `expected`. Returns the filled model."""
    model, reader = open_pretrained(folder, **keywords)
    for name, parameter in model.named_parameters():
        for index in slices_of(parameter.shape):
            got, wanted = reader.read(parameter, index).to(parameter.dtype), expected.get_parameter(name)[index]
            assert got.shape == wanted.shape, (name, index)
            assert torch.allclose(got, wanted, rtol=0, atol=tolerance), (name, index)
    reader.fill(model)
    return model
