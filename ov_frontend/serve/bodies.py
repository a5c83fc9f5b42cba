"""The request bodies. As in OpenAI's API, null selects the default. Undeclared fields are ignored."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, NonNegativeInt, StrictInt, model_validator

MAX_CHOICES = 128
MAX_TEXTS = 2048

Texts = str | list[StrictInt] | list[str] | list[list[StrictInt]]
TopLogprobs = Annotated[int, Field(ge=0, le=20)]
StopString = Annotated[str, Field(max_length=1024)]
TokenLimit = Annotated[
    Annotated[NonNegativeInt, Field(le=1 << 31)] | None, BeforeValidator(lambda value: None if value == -1 else value)
]

# Fields that are not implemented, each with the values for which ignoring it does not change the reply.
_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "echo": (False,),
    "suffix": ("",),
    "functions": ([],),
    "typical_p": (1,),
    "mirostat": (0,),
    "dynatemp_range": (0,),
    "top_n_sigma": (-1, 0),
    "min_keep": (0, 1),
    "n_indent": (0,),
    "n_cmpl": (1,),
    "t_max_predict_ms": (-1, 0),
    "lora": ([],),
}
_SAMPLER_ORDER = ["penalties", "dry", "top_k", "top_p", "min_p", "xtc", "temperature"]


class RequestBody(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    model: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


class SamplingBody(RequestBody):
    """The fields that the library accepts as generation options of the same name."""

    max_tokens: TokenLimit = None
    temperature: float | None = None
    top_k: int | None = Field(None, le=1 << 31)
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    repeat_last_n: int | None = Field(None, le=1 << 31)
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    dry_multiplier: float | None = None
    dry_base: float | None = None
    dry_allowed_length: int | None = Field(None, le=1 << 31)
    dry_penalty_last_n: int | None = Field(None, le=1 << 31)
    dry_sequence_breakers: list[StopString] | None = Field(None, max_length=64)
    xtc_probability: float | None = None
    xtc_threshold: float | None = None
    logit_bias: Any = None  # the library validates it
    stop: StopString | Annotated[list[StopString], Field(max_length=64)] | None = None
    ignore_eos: bool | None = None
    response_format: dict[str, Any] | None = None
    grammar: str | None = None
    regex: str | None = None


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class GenerationBody(SamplingBody):
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    seed: int | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    best_of: Literal[1] = 1

    # llama-server's fields
    n_predict: TokenLimit = None
    json_schema: dict[str, Any] | None = None
    samplers: list[str] = Field(_SAMPLER_ORDER)

    @model_validator(mode="before")
    @classmethod
    def _reject_unsupported_fields(cls, data: Any) -> Any:
        for name, neutral_values in _NEUTRAL_VALUES.items():
            if isinstance(data, dict) and data.get(name) not in (None, *neutral_values):
                raise ValueError(f"{name} is not supported")
        return data

    @model_validator(mode="after")
    def _convert_llama_fields(self) -> GenerationBody:
        if [name for name in self.samplers if name in _SAMPLER_ORDER] != _SAMPLER_ORDER:
            raise ValueError(f"samplers must have the order {', '.join(_SAMPLER_ORDER)}")
        if self.json_schema is not None:
            if self.response_format not in (None, {"type": "text"}):
                raise ValueError("json_schema and response_format cannot be combined")
            self.response_format = {"type": "json_schema", "json_schema": {"schema": self.json_schema}}
        self.max_tokens = self._apply_n_predict(self.max_tokens)
        self.top_k = 0 if self.top_k == -1 else self.top_k
        self.seed = None if self.seed == -1 else self.seed
        self.grammar = self.grammar or None
        return self

    def _apply_n_predict(self, max_tokens: int | None) -> int | None:
        return min((limit for limit in (max_tokens, self.n_predict) if limit is not None), default=None)

    def get_generation_options(self, choice_index: int) -> dict[str, Any]:
        seed = None if self.seed is None else (self.seed + choice_index) % 2**64
        return {name: getattr(self, name) for name in SamplingBody.model_fields if name != "model"} | {"seed": seed}


class CompletionBody(GenerationBody):
    prompt: Texts
    logprobs: TopLogprobs | None = None


class ToolFunction(BaseModel):
    name: str
    parameters: dict[str, Any] | None = None


class Tool(BaseModel):
    type: Literal["function"] = "function"
    function: ToolFunction


class ChatBody(GenerationBody):
    messages: list[dict[str, Any]]
    max_completion_tokens: TokenLimit = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: list[dict[str, Any]] = Field([])  # passed to the chat template unchanged
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    @model_validator(mode="after")
    def _limit_completion_tokens(self) -> ChatBody:
        if self.max_completion_tokens is not None:
            self.max_completion_tokens = self._apply_n_predict(self.max_completion_tokens)
        return self


class TokenizeBody(RequestBody):
    content: str
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeBody(RequestBody):
    tokens: list[StrictInt]


class EmbeddingBody(RequestBody):
    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)
    truncate: bool = False


class Document(BaseModel):
    text: str


class RerankBody(RequestBody):
    query: str
    documents: list[str | Document] = Field(max_length=MAX_TEXTS)
    top_n: int | None = Field(None, ge=1)
    return_documents: bool = False
    truncate: bool = False


class TranscriptionBody(RequestBody):
    language: str | None = None
    prompt: str | None = None
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    temperature: float = 0
    timestamp_granularities: list[Literal["word", "segment"]] = Field([])
    stream: bool = False


def to_batch(texts: Texts) -> list[Any]:
    """Return `texts` as a batch. A single string or a single list of token ids becomes a batch of one."""
    return [texts] if isinstance(texts, str) or not texts or isinstance(texts[0], int) else list(texts)
