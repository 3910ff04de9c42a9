"""The fields of a request. One that would change the answer is honoured or refused, and so is one that is unknown."""

import re
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

MOST_CHOICES = 16  # for one request
_Fraction = Annotated[float, Field(ge=0, le=1)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Count = Annotated[int, Field(ge=1, strict=True)]
_Stop = Annotated[str, Field(max_length=1024)]
_Tokens = list[Annotated[int, Field(strict=True)]]
_Fields = TypeVar("_Fields", bound=BaseModel)


class RequestError(Exception):
    """It reaches the client in OpenAI's form."""

    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class _Closed(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given


class StreamOptions(_Closed):
    include_usage: bool = False
    include_obfuscation: bool = False


class Sampling(_Closed):
    """What is left unset is the server's default."""

    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: _Fraction | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: _Fraction | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    presence_penalty: _Penalty = 0
    frequency_penalty: _Penalty = 0
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = {}
    seed: Annotated[int, Field(ge=-(1 << 63), lt=1 << 64)] | None = None


class Common(Sampling):
    model: str = ""
    max_tokens: _Count | None = None
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] = []
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # These only label a request.
    user: Any = None
    metadata: Any = None
    service_tier: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None
    store: Any = None

    @property
    def stops(self) -> list[str]:
        return [each for each in ([self.stop] if isinstance(self.stop, str) else self.stop) if each]


class CompletionRequest(Common):
    prompt: str | _Tokens | list[str] | list[_Tokens]
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    echo: Literal[False] = False
    suffix: Literal[""] = ""
    best_of: Literal[1] = 1

    @property
    def prompts(self) -> list[Any]:
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)


class TextPart(_Closed):
    type: Literal["text"]
    text: str
    cache_control: Any = None


class CalledFunction(BaseModel):
    name: str
    arguments: str


class ToolCall(BaseModel):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(_Closed):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] = []
    tool_call_id: str | None = None
    annotations: Annotated[list[Any], Field(max_length=0)] = []


class Function(_Closed):
    name: str
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: Literal[False] = False  # nothing holds the model to the schema


class Tool(_Closed):
    type: Literal["function"]
    function: Function


class TextFormat(_Closed):
    type: Literal["text"]


class TemplateOptions(_Closed):
    enable_thinking: bool | None = None


class ChatRequest(Common):
    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: _Count | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0
    tools: list[Tool] = []
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    response_format: TextFormat | None = None
    modalities: list[Literal["text"]] = []
    chat_template_kwargs: TemplateOptions = TemplateOptions()


def read(kind: type[_Fields], body: bytes) -> _Fields:
    try:
        return kind.model_validate_json(body.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        errors = error.errors(include_input=False)
        # Of the ways in which a field may be written, the one that came furthest says most.
        worst = max((each for each in errors if each["loc"][:1] == errors[0]["loc"][:1]), key=lambda e: len(e["loc"]))
        path = ".".join(str(part) for part in worst["loc"] if not re.search(r"\[|^(constrained-)?str$", str(part)))[
            :200
        ]
        why = "this server does not support it" if worst["type"] == "extra_forbidden" else worst["msg"]
        if worst["type"] == "literal_error":
            why = f"this server supports only {worst['ctx']['expected']}"
        raise RequestError(f"{path or 'the body'}: {why}", path or None) from None
