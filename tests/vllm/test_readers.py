"""Whatever else reads the residual stream gets whole rows, while FC1 stays on."""

from unittest import mock

import pytest
import torch

from checkpoints import BLOCKS, HIDDEN, save_eagle3, save_tokenizer
from engines import (
    MIN_TOKENS,
    PROMPTS,
    assert_same,
    collectives,
    fresh_ranks,
    generate,
    serve_prompts,
    start,
    unseen_release,
)


def _generate_in_stages(model, implementation):
    with unseen_release():  # each stage proves itself
        llm = start(model, pipeline_parallel_size=2, model_impl=implementation)
    llm.collective_rpc(lambda worker: worker.model_runner._dummy_run(1))  # or an eager stage has no input buffer
    return serve_prompts(llm, scored_prompts=0)


def test_pipeline_stages(expected, models):
    stock = expected(models("llama"))
    with fresh_ranks("1", 4, FLASHCOMM_FC1_MIN_TOKENS=MIN_TOKENS) as ranks:
        for implementation in ("vllm", "transformers"):
            runs = ranks.run(_generate_in_stages, models("llama"), implementation)
            for run in runs:
                assert run.tokens == stock.tokens
                torch.testing.assert_close(run.logprobs, stock.logprobs[-len(run.logprobs) :], atol=1e-4, rtol=0)
            # The first stage hands on its MLP's whole sum.
            long, _ = runs[0].count_steps()
            assert [run.ops["flashcomm::reduce_scatter"] for run in runs] == [long, long, 2 * long, 2 * long]


def _speculate(model, draft, **settings):
    """The hidden states that the model hands to its draft model, those that the draft model returns, and the run."""
    from vllm.model_executor.models.llama_eagle3 import Eagle3LlamaForCausalLM as Draft

    speculation = {"method": "eagle3", "model": str(draft), "num_speculative_tokens": 2}
    llm, states, drafts = start(model, speculative_config=speculation, **settings), [], []

    def record(_module, _args, output):
        states.append(torch.cat(output[1], 1))

    def record_draft(*args, forward=Draft.forward, **kwargs):
        output = forward(*args, **kwargs)
        assert isinstance(output[1], torch.Tensor), "a device's graph can return only tensors"
        drafts.append(output[1].clone())
        return output

    llm.apply_model(lambda model: model.register_forward_hook(record))
    with mock.patch.object(Draft, "forward", record_draft):
        run = serve_prompts(llm)
    return torch.cat(states).tolist(), torch.cat(drafts).tolist(), run


@pytest.fixture(scope="module")
def speculation(stock, models, tmp_path_factory):
    paths = models("llama"), save_eagle3(tmp_path_factory.mktemp("eagle3"), models("llama"))
    return paths, stock.run(_speculate, *paths)[0]


@pytest.mark.parametrize(
    ("implementation", "mode"), [("vllm", "eager"), ("transformers", "eager"), ("vllm", "compiled")]
)
def test_the_hidden_states_of_speculative_decoding(sharded, speculation, implementation, mode):
    paths, (want, want_drafts, stock) = speculation
    settings = {"model_impl": implementation, "enforce_eager": mode == "eager"}
    for states, drafts, run in sharded.run(_speculate, *paths, **settings):
        assert len(states[0]) == 2 * HIDDEN
        torch.testing.assert_close(torch.tensor(states), torch.tensor(want), atol=1e-3, rtol=1e-4)
        torch.testing.assert_close(torch.tensor(drafts), torch.tensor(want_drafts), atol=1e-3, rtol=1e-4)
        assert_same([run], stock)
        assert run.ops["flashcomm::reduce_scatter"] >= BLOCKS // 2 * run.count_steps()[0] > 0


def _generate_with_deepstack(model):
    """Qwen3-VL's own language model, with a function of the position in place of an image's features."""
    from vllm import ModelRegistry
    from vllm.model_executor.models.qwen3_vl import Qwen3LLMForCausalLM
    from vllm.sequence import IntermediateTensors

    class WithDeepstack(Qwen3LLMForCausalLM):
        def forward(self, input_ids, positions, intermediate_tensors=None, inputs_embeds=None):
            features = 3 * torch.sin(positions[:, None] * torch.arange(HIDDEN))
            deepstack = IntermediateTensors({"deepstack_input_embeds_0": features})
            return self.model(input_ids, positions, intermediate_tensors, inputs_embeds, deepstack)

    ModelRegistry.register_model("WithDeepstack", WithDeepstack)
    return generate(model, hf_overrides={"architectures": ["WithDeepstack"]})


def test_deepstack_inputs(stock, fused, expected, models):
    want, runs = (ranks.run(_generate_with_deepstack, models("qwen3")) for ranks in (stock, fused))
    assert want[0].tokens != expected(models("qwen3")).tokens
    assert_same(runs, want[0])
    assert runs[0].ops["flashcomm::mm_reduce_scatter"] == (BLOCKS - 1) * runs[0].count_steps()[0]


def _embed_each_token(model, tokenizer):
    from vllm.config import PoolerConfig

    pooling = {"runner": "pooling", "convert": "embed", "pooler_config": PoolerConfig(task="token_embed")}
    llm = start(model, tokenizer=str(tokenizer), skip_tokenizer_init=False, **pooling)
    with collectives() as ops:
        outputs = llm.encode([{"prompt_token_ids": PROMPTS[0][:33]}], pooling_task="token_embed", use_tqdm=False)
    return outputs[0].outputs.data.tolist(), ops


def test_pooling(stock, sharded, qwen2, tmp_path):
    tokenizer = save_tokenizer(tmp_path)
    want, _ = stock.run(_embed_each_token, qwen2, tokenizer)[0]
    assert len(want) == 33
    for rows, ops in sharded.run(_embed_each_token, qwen2, tokenizer):
        torch.testing.assert_close(torch.tensor(rows), torch.tensor(want), atol=1e-5, rtol=0)
        assert ops.count("flashcomm::reduce_scatter") == BLOCKS
