"""From tokens to text and tool calls, for the ways in which chat templates write those."""

import dataclasses

import pytest
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from flashcomm.serve.text import Text
from flashcomm.serve.tools import Call, ToolFormat

TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"properties": {"n": {"type": "integer"}}}}}]
CALLS = {  # how a template writes the call `c`, and how the model then answers
    "tags": (
        "<tool_call>\n{{ c.function | tojson }}\n</tool_call>",
        'Hm. <tool_call>\n{"name": "f", "arguments": {"n": 7}}\n</tool_call>',
    ),
    "list": ("[TOOL_CALLS] [{{ c.function | tojson }}]", 'Hm.[TOOL_CALLS] [{"name": "f", "arguments": {"n": 7}}]'),
    "bare": (
        '{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}',
        ' {"name": "f", "parameters": {"n": 7}}',
    ),
    "xml": (
        "<tool_call>\n<function={{ c.function.name }}>\n{% for k, v in c.function.arguments.items() %}"
        "<parameter={{ k }}>\n{{ v }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
        "Hm.\n\n<tool_call>\n<function=f>\n<parameter=n>\n7\n</parameter>\n</function>\n</tool_call>",
    ),
}


def byte_tokenizer(call=""):
    """A token for each byte, so that characters are cut too."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    own = tokenizers.Tokenizer(tokenizers.models.BPE({letter: n for n, letter in enumerate(alphabet)}, []))
    own.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    own.decoder = tokenizers.decoders.ByteLevel()
    own.add_special_tokens(["[TOOL_CALLS]"])
    template = "{{ tools | tojson }}{% for m in messages %}<{{ m.role }}>{{ m.content }}{% for c in m.tool_calls %}"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=own, chat_template=template + call + "{% endfor %}{% endfor %}"
    )


BYTES = byte_tokenizer()


def streamed(text, tokenizer, answer, is_whole=True):
    pieces = []
    for token in tokenizer(answer)["input_ids"]:
        pieces.append("" if text.is_stopped else text.add(token))
    return [*pieces, text.finish(is_whole)]


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.text("ab é😀", max_size=12), st.text("ab é😀", min_size=1, max_size=3))
def test_pieces_add_up_to_the_text_before_the_stop(answer, stop):
    assert "".join(streamed(Text(BYTES, [], [stop], None), BYTES, answer)) == answer.partition(stop)[0]


@pytest.mark.parametrize("style", CALLS)
def test_a_call_is_read_as_the_template_writes_it(style):
    tokenizer, answer = byte_tokenizer(CALLS[style][0]), CALLS[style][1]
    found = dataclasses.replace(ToolFormat.of(tokenizer, transformers.Qwen3_5TextConfig()), tools=TOOLS)
    text = Text(tokenizer, [], [], found)
    assert "".join(streamed(text, tokenizer, answer)) == ("" if style == "bare" else "Hm.")
    assert text.calls == [Call("f", {"n": 7})]
    for other, is_whole in (('Just {"text": 1} <t ', True), (answer[: answer.index("7")], False)):
        text = Text(tokenizer, [], [], found)
        assert ("".join(streamed(text, tokenizer, other, is_whole)), text.calls) == (other, [])


def test_thoughts_hold_no_calls_and_text_between_calls_is_kept():
    tokenizer = byte_tokenizer(CALLS["tags"][0])
    found = dataclasses.replace(ToolFormat.of(tokenizer, transformers.LlamaConfig()), tools=TOOLS)
    call, broken = '<tool_call>{"name": "f"}</tool_call>', "<tool_call>{oh</tool_call>"
    for prompt, opening in (("Hello.", "<think>"), ("Hello.<think>", "")):
        text, thought = Text(tokenizer, tokenizer(prompt)["input_ids"], [], found), f"{opening}Or {call}?</think>"
        assert (
            "".join(streamed(text, tokenizer, f"{thought}{call}{broken} So[TOOL_CALLS].")) == f"{thought}{broken} So."
        )
        assert text.calls == [Call("f", {})]


def test_a_special_token_may_be_a_stop():
    assert "".join(streamed(Text(BYTES, [], ["[TOOL_CALLS]"], None), BYTES, "é[TOOL_CALLS]b")) == "é"


def test_a_template_whose_calls_cannot_be_read_offers_no_tools():
    assert ToolFormat.of(byte_tokenizer("call {{ c.function.name }}"), transformers.LlamaConfig()) is None
