"""From a request's fields to the answers that the engine is to generate."""

import dataclasses
import json
from typing import Any

from jinja2 import TemplateError

from flashcomm.serve.engine import Answer
from flashcomm.serve.fields import MOST_CHOICES, ChatRequest, Common, CompletionRequest, Message, RequestError, Sampling
from flashcomm.serve.sampler import Sampler
from flashcomm.serve.text import Text
from flashcomm.serve.tools import ToolFormat

_COMPLETION_TOKENS = 16  # OpenAI's default
_TURN_ON_SAMPLING = {"top_k", "top_p", "min_p"}


@dataclasses.dataclass
class Defaults:
    """For what a request leaves unset."""

    sampling: dict[str, Any]  # fields of `Sampling`
    samples: bool
    most_tokens: int | None
    system: str | None


class Prompts:
    def __init__(self, model: Any, tokenizer: Any, context: int, defaults: Defaults) -> None:
        self._tokenizer, self._context, self._defaults = tokenizer, context, defaults
        self._vocabulary = model.config.get_text_config().vocab_size
        self._most_characters = context * max(map(len, tokenizer.get_vocab()))
        self._tools = ToolFormat.of(tokenizer, model.config) if tokenizer.chat_template else None
        end = model.generation_config.eos_token_id
        self._end_tokens = [end] if isinstance(end, int) else list(end or ())

    def of_chat(self, request: ChatRequest) -> list[Answer]:
        if not self._tokenizer.chat_template:
            raise RequestError("this model has no chat template; use /v1/completions", "messages")
        if request.top_logprobs and not request.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        tools = [tool.model_dump(exclude_unset=True) for tool in request.tools if request.tool_choice == "auto"]
        if tools and not self._tools:
            raise RequestError("this model's chat template has no tool calls that this server can read", "tools")
        chat = [_for_template(message) for message in request.messages]
        if self._defaults.system is not None and chat[0]["role"] != "system":
            chat.insert(0, {"role": "system", "content": self._defaults.system})
        options = request.chat_template_kwargs.model_dump(exclude_none=True) | {"add_generation_prompt": True}
        try:
            text = self._tokenizer.apply_chat_template(chat, tools=tools or None, tokenize=False, **options)
        except (TemplateError, TypeError, ValueError) as error:
            raise RequestError(f"the model's chat template refuses the messages: {error}", "messages") from None
        ids = self._encode(text, "messages", add_special_tokens=False)
        calls = dataclasses.replace(self._tools, tools=tools) if self._tools and tools else None
        most = request.max_completion_tokens or request.max_tokens or self._defaults.most_tokens or self._context
        return self._answers(request, ids, most, request.top_logprobs if request.logprobs else None, [], calls)

    def of_completion(self, request: CompletionRequest) -> list[Answer]:
        if len(request.prompts) * request.n > MOST_CHOICES:
            raise RequestError(f"a request can have {MOST_CHOICES} answers at most, for all its prompts", "prompt")
        most = request.max_tokens or self._defaults.most_tokens or _COMPLETION_TOKENS
        prompts = [self._encode(each, "prompt") for each in request.prompts]
        return [each for ids in prompts for each in self._answers(request, ids, most, request.logprobs, ids, None)]

    def _encode(self, prompt: str | list[int], param: str, **options: bool) -> list[int]:
        is_far_too_long = len(prompt) > self._most_characters
        ids = (
            self._tokenizer(prompt, **options)["input_ids"]
            if isinstance(prompt, str) and not is_far_too_long
            else prompt
        )
        if len(ids) >= self._context:
            size = f"{len(ids)} {'characters' if isinstance(ids, str) else 'tokens'}"
            why = f"the prompt has {size}, but the model's context holds {self._context} tokens, with the answer"
            raise RequestError(why, param, code="context_length_exceeded")
        if not ids:
            raise RequestError("the prompt has no tokens", param)
        self._check_tokens(ids, param)
        return list(ids)  # type: ignore[arg-type]

    def _check_tokens(self, ids: Any, param: str) -> None:
        if (wrong := next((token for token in ids if not 0 <= token < self._vocabulary), None)) is not None:
            raise RequestError(f"{param}: {wrong} is not one of the model's {self._vocabulary} tokens", param)

    def _answers(
        self,
        request: Common,
        ids: list[int],
        most: int,
        top_logprobs: int | None,
        continued: list[int],
        tools: ToolFormat | None,
    ) -> list[Answer]:
        self._check_tokens(request.logit_bias, "logit_bias")
        given = {name: getattr(request, name) for name in request.model_fields_set & Sampling.model_fields.keys()}
        samples = self._defaults.samples or not _TURN_ON_SAMPLING.isdisjoint(given)
        defaults: dict[str, Any] = (
            {"temperature": 1} | self._defaults.sampling | ({} if samples else {"temperature": 0})
        )
        settings, most = Sampling.model_construct(**defaults | given), min(most, self._context - len(ids))
        end_tokens = [] if request.ignore_eos else self._end_tokens
        return [
            Answer(
                ids,
                most,
                end_tokens,
                Sampler(settings, choice, top_logprobs),
                Text(self._tokenizer, ids if tools else continued, request.stops, tools),
            )
            for choice in range(request.n)
        ]


def _for_template(message: Message) -> dict[str, Any]:
    fields = message.model_dump(exclude_defaults=True, exclude={"tool_calls"})
    content = message.content if isinstance(message.content, str) else "".join(part.text for part in message.content)
    fields |= {"role": "system" if message.role == "developer" else message.role, "content": content}
    for call in message.tool_calls:
        try:
            arguments = json.loads(call.function.arguments or "{}")
            json.dumps(arguments, ensure_ascii=False).encode()
        except (ValueError, RecursionError):
            raise RequestError(
                f"the arguments of the call to {call.function.name[:64]} are not JSON", "messages"
            ) from None
        function = {"name": call.function.name, "arguments": arguments}
        fields.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
    return fields
