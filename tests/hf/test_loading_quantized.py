"""Quantised checkpoints against float64, and every way in which one is refused."""

import copy
import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

import flashcomm
from commands import run_forked
from flashcomm import Config
from flashcomm._group import group_info
from flashcomm.hf.loading import checkpoint, load_unsharded, skeleton
from flashcomm.hf.loading.reader import CheckpointReader
from flashcomm.hf.split_model import shard_model
from flashcomm.hf.split_weights import Splitter
from flashcomm.layers.reader import Reader
from generation_cases import SMOLLM
from quantized_models import (
    DYNAMIC,
    FLOAT,
    MIX,
    STATIC,
    assert_same_logits,
    compressed_group,
    float64_model,
    prefill_and_step,
    write_compressed,
    write_modelslim,
)
from ranks import c10d, shm
from saved_models import edit_config, edit_tensors
from tiny_models import tiny, token_ids

ALL = "_proj"
# A family, a writer, each layer's type by a pattern of its name, and the writer's options.
CASES = {
    "static": ("llama", write_modelslim, {"0.mlp.down": FLOAT, "down": DYNAMIC, ALL: STATIC}, {"smoothed": True}),
    "dynamic": ("qwen3", write_modelslim, {ALL: DYNAMIC}, {}),
    "mix": ("qwen2", write_modelslim, {"down": DYNAMIC, ALL: MIX}, {"smoothed": True}),
    "old": ("qwen2", write_modelslim, {ALL: STATIC}, {"smoothed": True, "old": True}),
    "unmerged": (
        "llama",
        write_modelslim,
        {"0.mlp.gate": FLOAT, "1.self_attn.k": DYNAMIC, ALL: STATIC, "lm_head": STATIC},
        {"apart": True, "int64": False},
    ),
    "moe": ("qwen3_moe", write_modelslim, {"mlp": DYNAMIC, "attn": STATIC}, {}),
    "static-moe": (
        "qwen3_moe",
        write_modelslim,
        {"experts.1": FLOAT, "experts.2.down": DYNAMIC, ALL: STATIC},
        {"smoothed": True},
    ),
    "shared-expert": ("qwen3_5_moe_text", write_modelslim, {"in_proj_[ab]": FLOAT, f"{ALL}|expert_gate": DYNAMIC}, {}),
    "static-shared": ("qwen3_5_moe_text", write_modelslim, {r"\.experts": DYNAMIC, ALL: STATIC}, {}),
    "latent": ("deepseek_v3", write_modelslim, {"kv_b": FLOAT, f"mlp.*{ALL}": DYNAMIC, ALL: STATIC}, {}),
    "ct-dynamic": ("qwen3_moe", write_compressed, {ALL: DYNAMIC}, {}),
    "ct-static": ("llama", write_compressed, {"down": DYNAMIC, ALL: STATIC}, {"per_tensor": True}),
    "ct-asymmetric": ("qwen3_5_moe_text", write_compressed, {ALL: STATIC}, {"symmetric": False}),
}
QUICK = ["static", "unmerged", "moe", "ct-dynamic", "ct-asymmetric"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("quantized")
    for case, (family, write, rules, options) in CASES.items():
        write(root / case, tiny(family), rules, **options)
    return root


def check_against_float64(tp, folder, family):
    ids = token_ids(7, 4)
    for fc1, ep_size in [("off", 1), ("on", 2 if tp.size == 4 else tp.size if "moe" in family else 1)]:
        model = flashcomm.from_pretrained(folder, tp.group, Config(fc1=fc1, ep_size=ep_size))
        expected = float64_model(folder, family, model, tp.size, ep_size)(ids).logits
        assert_same_logits(prefill_and_step(model, ids), expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.on(shm(3))
@pytest.mark.parametrize("case", CASES)
def test_against_float64(tp, case, saved):
    check_against_float64(tp, saved / case, CASES[case][0])


@pytest.mark.slow
@pytest.mark.on(shm(2, 4) + c10d(2, 3, 4))
@pytest.mark.parametrize("case", QUICK)
def test_on_other_groups(tp, case, saved):
    check_against_float64(tp, saved / case, CASES[case][0])


@pytest.mark.versions
@pytest.mark.parametrize("case", ["old", "static-moe", "shared-expert", "ct-dynamic", "ct-asymmetric"])
def test_unsharded(case, saved):
    ids = token_ids(7, 4)
    assert_same_logits(
        load_unsharded(saved / case)(ids).logits, float64_model(saved / case, CASES[case][0])(ids).logits
    )


@pytest.mark.on(shm(2))
@pytest.mark.parametrize("case", ["static", "static-moe", "ct-dynamic"])
def test_a_state_round_trips_and_a_cast_keeps_the_scales(tp, case, saved, tmp_path):
    ids, (model, other) = token_ids(2, 5), (flashcomm.from_pretrained(saved / case) for _ in range(2))
    torch.save(model.state_dict(), file := tmp_path / f"{tp.rank}.pt")
    for tensor in other.state_dict().values():
        tensor.fill_(1)
    other.load_state_dict(torch.load(file))
    assert torch.equal(other(ids).logits, model(ids).logits)
    assert torch.equal(copy.deepcopy(model)(ids).logits, model(ids).logits)
    loaded = flashcomm.from_pretrained(saved / case, dtype=torch.bfloat16)
    torch.testing.assert_close(other.bfloat16().state_dict(), loaded.state_dict(), rtol=0, atol=0)
    with pytest.raises(RuntimeError, match=r"torch\.int8 in the state"):
        flashcomm.parallelize(tiny(CASES[case][0])).load_state_dict(model.state_dict())


@pytest.mark.on(shm(2))
def test_ranks_that_read_other_calibrations_are_refused(tp, saved, tmp_path):
    folder = shutil.copytree(saved / "ct-static", tmp_path / str(tp.rank))
    name = "model.layers.1.self_attn.o_proj"
    edit_tensors(folder, lambda tensors: tensors[f"{name}.input_scale"].mul_(1 + tp.rank))
    with pytest.raises(ValueError, match=f"{name}.* on rank 0, but .* on rank 1"):
        flashcomm.from_pretrained(folder)


@pytest.mark.on(shm(3))
@pytest.mark.parametrize("case", ["old", "ct-dynamic", "ct-asymmetric"])
def test_a_rank_reads_just_the_int8_that_it_keeps(tp, case, saved):
    read, pieces = checkpoint.StoredTensor.read, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpoint.StoredTensor, "read", lambda *args: pieces.append(read(*args)) or pieces[-1])
        patch.setattr(CheckpointReader, "samples", lambda self: {})  # of so small a model they would be nearly all
        model = flashcomm.from_pretrained(saved / case)

    def int8_weights(tensors):
        return sum(tensor.numel() for tensor in tensors if tensor.dtype == torch.int8 and tensor.dim() > 1)

    stored = int8_weights(load_file(next((saved / case).glob("*.safetensors"))).values())
    assert int8_weights(pieces) == int8_weights(model.parameters()) < 0.5 * stored
    assert sum(tp.gather(int8_weights(pieces))) >= stored


@pytest.mark.on(shm(2))
def test_blocks_that_stay_whole_stay_int8(tp, saved):
    ids, model = token_ids(7, 4), flashcomm.from_pretrained(saved / "old", plan={"layers.*.mlp": "replicate"})
    assert model.model.layers[0].mlp.down_proj.weight.dtype == torch.int8
    assert_same_logits(model(ids).logits, float64_model(saved / "old", "qwen2")(ids).logits)


@pytest.mark.on(shm(2))
def test_which_layers_take_the_fast_route(tp, saved):
    def routes(case):
        return set(flashcomm.explain(flashcomm.from_pretrained(saved / case)).layers.values())

    assert routes("dynamic") == routes("ct-dynamic") == {"fast route"}
    assert routes("ct-static") == routes("old") == {"fast route"}


WEIGHTS, DESCRIPTION = "quant_model_weight_w8a8.safetensors", "quant_model_description_w8a8.json"
LAYER = "model.layers.1.mlp.up_proj"


@pytest.mark.parametrize(
    ("weights", "description"),
    [
        ("quant_model_weight.safetensors", "quant_model_description.json"),
        ("quant_model_weights.safetensors", "quant_model_description.json"),
        ("model.safetensors", DESCRIPTION),
        ("my_name.safetensors", "quant_model_description_w8a8_dynamic.json"),
        (WEIGHTS, None),
    ],
)
def test_file_names(weights, description, saved, tmp_path):
    folder = shutil.copytree(saved / "old", tmp_path / "model")
    (folder / WEIGHTS).rename(folder / weights)
    text = (folder / DESCRIPTION).read_text()
    (folder / DESCRIPTION).unlink()
    if description:
        (folder / description).write_text(text, encoding="utf-8-sig")
    edit_config(folder, quantize=None, quantization_config=None if description else json.loads(text))
    if weights.startswith("quant"):
        (folder / "model.safetensors.index.json").write_text('{"weight_map": {"x": "of-the-float-model.safetensors"}}')
    expected = load_unsharded(saved / "old").state_dict()
    torch.testing.assert_close(load_unsharded(folder).state_dict(), expected, rtol=0, atol=0)


def described(**entries):
    return lambda folder: edit_config(folder, DESCRIPTION, **entries)


def stored(suffix, change):
    """Changes or adds one tensor of a layer; None removes it."""

    def edit(tensors):
        value = change(tensors.pop(f"{LAYER}.{suffix}", None))
        tensors.update({} if value is None else {f"{LAYER}.{suffix}": value})

    return lambda folder: edit_tensors(folder, edit, next(folder.glob("*.safetensors")).name)


def configured(weights=(), inputs=(), **settings):
    group = compressed_group(DYNAMIC)
    for name, changes in [("weights", weights), ("input_activations", inputs)]:
        group[name] = None if changes is None else group[name] | dict(changes)
    settings = {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "config_groups": {"0": group},
    } | settings
    return lambda folder: edit_config(folder, quantization_config=settings)


REFUSED = {
    "old": {
        **{
            f"msModelSlim's {kind} .in '{LAYER}.weight": described(**{f"{LAYER}.weight": kind})
            for kind in ("W4A4_DYNAMIC", "W8A16", "W8A8_MXFP8", "W8A8S")
        },
        "kv_cache_type C8": described(kv_cache_type="C8"),
        "fa_quant_type FAQuant": described(fa_quant_type="FAQuant"),
        "online QuaRot": described(metadata={"quarot": {"max_tp_size": 4}}),
        "already quantised, as I8": described(**{f"{LAYER}.weight": FLOAT}),
        f"msModelSlim's '{LAYER}.div.mul_scale'": stored("div.mul_scale", lambda _: torch.ones(36)),
        f"has no tensor '{LAYER}.quant_bias'": stored("quant_bias", lambda _: None),
        r"deq_scale.* is I64 \[69\]": stored("deq_scale", lambda tensor: tensor[1:]),
        r"is F32 \[70, 36\], but a W8A8 weight must be an I8": stored("weight", lambda tensor: tensor.float()),
        r"is \[70, 35\], but config.json makes it \[70, 36\]": stored("weight", lambda t: t[:, 1:].contiguous()),
        "input_scale.* is 0.0 with": stored("input_scale", lambda tensor: tensor * 0),
        "asymmetric weights": stored("weight_offset", lambda tensor: tensor + 1),
        "keep only one": lambda folder: [
            edit_config(folder, quantize=None),
            shutil.copy(folder / DESCRIPTION, folder / "quant_model_description_w8a16.json"),
        ],
        "no quant_model_weights.safetensors": lambda folder: (folder / WEIGHTS).unlink(),
    },
    "ct-static": {
        "compressed-tensors's W2A16 of the type int": configured({"num_bits": 2}, None, format="pack-quantized"),
        "W8A16 in the format int-quantized": configured(inputs=None),
        "W8A8 of the type float": configured({"type": "float"}, {"type": "float"}),
        "static symmetric per-group weights": configured({"strategy": "group", "group_size": 4}),
        "static asymmetric per-channel weights": configured({"symmetric": False}),
        "dynamic asymmetric per-token activations": configured(inputs={"symmetric": False}),
        "dynamic symmetric per-tensor activations": configured(inputs={"strategy": "tensor"}),
        "kv_cache_scheme": configured(kv_cache_scheme={"num_bits": 8}),
        "transform_config": configured(transform_config={"config_groups": {"u": {}}}),
        "format sparse-24-bitmask": configured(sparsity_config={"format": "sparse-24-bitmask"}),
        "format dense": configured(format="dense"),
        "has no tensor '.*down_proj.input_scale'": configured(inputs={"strategy": "tensor", "dynamic": False}),
        f"has no tensor '{LAYER}.weight_scale'": stored("weight_scale", lambda _: None),
        r"is F32 \[70, 2\].*no finer scales": stored("weight_scale", lambda _: torch.ones(70, 2)),
        "are not all finite": stored("weight_scale", lambda tensor: tensor / 0),
    },
}


@pytest.mark.parametrize(("case", "message"), [(case, message) for case in REFUSED for message in REFUSED[case]])
def test_refusals_name_the_cause(case, message, saved, tmp_path):
    folder = shutil.copytree(saved / case, tmp_path / "model")
    REFUSED[case][message](folder)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        load_unsharded(folder)


def test_an_adapter_is_refused(saved, tmp_path):
    with pytest.raises(ValueError, match=r"cannot merge the adapter .* which is quantised"):
        load_unsharded(saved / "dynamic", adapter=tmp_path)


@pytest.mark.on(shm(2))
def test_a_fault_in_one_ranks_share_is_named_on_all(tp, saved, tmp_path):
    folder = shutil.copytree(saved / "old", tmp_path / str(tp.rank))
    stored("weight_offset", lambda tensor: tensor.index_fill(0, torch.tensor(69), 3))(folder)
    with pytest.raises((ValueError, RuntimeError), match="asymmetric weights"):
        flashcomm.from_pretrained(folder)


def test_explain_and_check(saved):
    explained = run_forked("flashcomm", "explain", saved / "static-moe")
    assert explained.returncode == 0, explained.stderr
    assert "run one by one" in explained.stdout
    checked = run_forked("flashcomm", "check", saved / "static-moe", "--tp", "2")
    assert (checked.returncode, checked.stdout.count("| ok")) == (0, 2), checked.stdout + checked.stderr


@pytest.mark.slow
def test_bench_leaves_transformers_out(saved):
    options = ["--tp", "2", "--prompts", "4", "--new-tokens", "2", "--rounds", "1"]
    result = run_forked("flashcomm", "bench", "model", saved / "static", *options)
    assert result.returncode == 0, result.stderr
    assert "transformers is left out" in result.stdout


@pytest.mark.on(shm(2))
def test_explain_counts_the_bytes_that_a_rank_holds(tp, saved):
    for case in ("unmerged", "shared-expert"):
        planned, loaded = skeleton(saved / case), flashcomm.from_pretrained(saved / case)
        shard_model(planned, Splitter(group_info(None), Config(), Reader()))
        layouts = [{name: (t.shape, t.dtype) for name, t in each.state_dict().items()} for each in (planned, loaded)]
        assert layouts[0] == layouts[1]


@pytest.mark.slow
def test_the_commands_on_a_real_model(tmp_path):
    whole = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    write_modelslim(tmp_path, whole, {"0.mlp.down": FLOAT, ALL: DYNAMIC})
    transformers.AutoTokenizer.from_pretrained(SMOLLM).save_pretrained(tmp_path)
    prompt = ["--raw", "--prompt", "The capital of France is", "--max-new-tokens", "3"]
    result = run_forked("flashcomm", "generate", tmp_path, "--tp", "2", *prompt)
    assert (result.returncode, result.stdout.split()[:1]) == (0, ["Paris."]), result.stdout + result.stderr
