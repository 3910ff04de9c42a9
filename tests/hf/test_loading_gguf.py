"""GGUF files against the gguf package and transformers. tests/formats has every family, from llama.cpp's converter."""

import resource
import struct

import gguf
import numpy as np
import pytest
import torch
import transformers

import flashcomm
from commands import run_forked
from flashcomm import Config, _ops
from flashcomm.hf.loading import load_unsharded, open_pretrained
from flashcomm.hf.prequantized import StoredReader, stored_of
from flashcomm.layers.reader import Reader
from packed_models import GGUF_TYPES, assert_near, is_packed, stored_as, write_gguf
from quantized_models import prefill_and_step
from ranks import c10d, shm
from tiny_models import assert_matches, token_ids

IDS = token_ids(3, 9)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A file of every type, and what transformers computes from it."""
    file = write_gguf(tmp_path_factory.mktemp("gguf") / "Mixed Model.GGUF")
    whole = transformers.AutoModelForCausalLM.from_pretrained(file.parent, gguf_file=file.name, dtype=torch.float32)
    return file, whole(IDS).logits.detach()


@pytest.mark.parametrize("kind", GGUF_TYPES)
def test_any_cut_holds_the_files_own_numbers(kind, tmp_path):
    data = stored_as(kind, 256, 512)
    model, _ = open_pretrained(write_gguf(tmp_path / "a.gguf", extra={"blk.0.ffn_down.weight": (kind, data)}))
    layer, expected = (
        stored_of(model.model.layers[0].mlp.down_proj),
        gguf.dequantize(data, gguf.GGMLQuantizationType[kind]),
    )
    for rows, cols in [(range(256), range(512)), (range(3, 40), range(171, 341)), (range(255, 256), range(288, 320))]:
        weight = StoredReader(Reader(), torch.empty(0)).local([(layer, rows)], cols).tensors["weight"]
        got = _ops.unpack_rows(weight, torch.arange(len(rows), dtype=torch.int32), len(cols), torch.float32)
        # A product and a sum may be rounded once or twice.
        np.testing.assert_allclose(got, expected[rows.start : rows.stop, cols.start : cols.stop], rtol=0, atol=1e-7)


@pytest.mark.on(shm(1, 2, 3, 5) + c10d(2))
@pytest.mark.parametrize("fc1", ["off", "on"])
def test_mixed_types_on_both_routes(tp, fc1, mixed):
    file, expected = mixed
    model = flashcomm.from_pretrained(file, tp.group, Config(fc1=fc1))
    assert model.dtype is torch.float32
    assert is_packed(model)
    with torch.profiler.profile() as profile:
        assert_near(prefill_and_step(model, IDS), expected)
    assert sum(event.name == "flashcomm::_decoder" for event in profile.events()) == 2
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert_near(prefill_and_step(model, IDS), expected)


@pytest.mark.on(shm(3))
def test_parts_a_repository_and_a_saved_state(tp, mixed, tmp_path):
    (folder := tmp_path / str(tp.rank)).mkdir()
    write_gguf(folder / "a.gguf", split_max_tensors=8)
    model = flashcomm.from_pretrained(folder, gguf_file="a-00002-of-00003.gguf", dtype="bfloat16")
    expected = flashcomm.from_pretrained(mixed[0], dtype="bfloat16")(IDS).logits
    assert torch.equal(model(IDS).logits, expected)
    other = flashcomm.from_pretrained(mixed[0], dtype="bfloat16")
    for weight in other.parameters():
        weight.data.zero_()
    other.load_state_dict(model.state_dict())
    assert torch.equal(other(IDS).logits, expected)
    (folder / "a-00003-of-00003.gguf").unlink()
    with pytest.raises(FileNotFoundError, match=r"has no a-00003-of-00003\.gguf"):
        open_pretrained(folder / "a-00001-of-00003.gguf")
    with pytest.raises(ValueError, match="says that it is part 1 of 3"):
        open_pretrained((folder / "a-00001-of-00003.gguf").rename(folder / "renamed.gguf"))


@pytest.mark.parametrize(
    ("kinds", "dtype"), [(["F32"], torch.float32), (["F16"], torch.float16), (["BF16"], torch.bfloat16)]
)
def test_floating_types_are_read_exactly(kinds, dtype, tmp_path):
    file = write_gguf(tmp_path / "a.gguf", kinds, tied=True)
    assert load_unsharded(file).dtype is dtype
    whole = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=file.name, dtype=torch.float32)
    assert_matches(load_unsharded(file, "float32")(IDS).logits, whole(IDS).logits.detach())


def test_with_no_launcher_and_in_the_commands(mixed):
    file, expected = mixed
    assert_near(flashcomm.from_pretrained(file, tp=2)(IDS).logits, expected)
    explained, generated = (
        run_forked("flashcomm", "explain", file),
        run_forked("flashcomm", "generate", file, "--prompt", "a"),
    )
    assert "LlamaForCausalLM (llama) in float32, on 2 ranks" in explained.stdout, explained.stderr
    assert "has no tokenizer that transformers reads" in generated.stderr


REFUSED = {
    "the architecture 'mamba'": {"architecture": "mamba"},
    "type Q2_K, such as 'output.weight'": {"extra": {"output.weight": ("Q2_K", np.zeros((101, 84), np.uint8))}},
    "sets llama.attention.max_alibi_bias to 8.0": {"settings": {"attention.max_alibi_bias": 8.0}},
    "sets llama.rope.scaling.type to 'ntk'": {"settings": {"rope.scaling.type": "ntk"}},
    "sets llama.rope.dimension_count to 8": {"settings": {"rope.dimension_count": 8}},
    "lacks the setting llama.embedding_length": {"settings": {"embedding_length": None}},
    "it counts 4000000000 layers": {"settings": {"block_count": 4_000_000_000}},
    "freq_base is 0.0": {"settings": {"rope.freq_base": 0.0}},
    "settings do not fit together": {"settings": {"attention.head_count": 0}},
    r"is \[512, 256\], but its metadata makes it \[1024, 256\]|is \[256, 512\]": {
        "settings": {"feed_forward_length": 1024}
    },
    "'blk.0.attn_sinks.weight', which flashcomm has no place for": {
        "extra": {"blk.0.attn_sinks.weight": ("F32", np.zeros(16, np.float32))}
    },
    "has no tensor 'model.layers.1.mlp.up_proj.weight'": {"extra": {"blk.1.ffn_up.weight": None}},
    "big-endian": {"kinds": ["F32"], "endianess": gguf.GGUFEndian.BIG},
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_lacking_is_refused_by_name(message, tmp_path):
    with pytest.raises(ValueError, match=message):
        open_pretrained(write_gguf(tmp_path / "a.gguf", **REFUSED[message]))


@pytest.mark.parametrize(("kind", "row_bytes"), [("Q4_0", 144), ("Q4_K", 144), ("Q6_K", 210), ("MXFP4", 136)])
def test_a_scale_that_is_not_a_number(kind, row_bytes, tmp_path):
    extra = {"output.weight": (kind, np.full((101, row_bytes), 0xFF, np.uint8))}
    with pytest.raises(ValueError, match=r"output\.weight.* is damaged: its scales are not all finite"):
        load_unsharded(write_gguf(tmp_path / "a.gguf", extra=extra))


def test_another_file_or_none(tmp_path):
    with pytest.raises(FileNotFoundError, match="there is no file"):
        open_pretrained(tmp_path / "a.gguf")
    (tmp_path / "a.gguf").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ValueError, match="is not a GGUF file"):
        open_pretrained(tmp_path / "a.gguf")


def test_truncation_and_absurd_sizes_anywhere_in_the_header(mixed, tmp_path):
    whole, file = mixed[0].read_bytes(), tmp_path / "a.gguf"
    first_tensor = whole.index(b"token_embd.weight") + len("token_embd.weight")
    array = b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1) + b"a" + struct.pack("<I", gguf.GGUFValueType.ARRAY)
    files = [whole[:length] for length in (4, 20, 100, first_tensor, len(whole) - 40)]
    files += [
        array + struct.pack("<IQQ", kind, count, 1 << 63) for kind in (6, 8, 9) for count in (3, 1 << 20, 1 << 60)
    ]
    for place in (8, 16, 24, *(first_tensor + after for after in (0, 4, 12, 24))):
        files += [whole[:place] + struct.pack("<Q", size) + whole[place + 8 :] for size in (1 << 31, (1 << 64) - 1)]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for data in files:
        file.write_bytes(data)
        with pytest.raises(ValueError, match="is truncated or damaged"):
            open_pretrained(file)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak < 100 << 10
