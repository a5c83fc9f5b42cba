"""A loaded language model."""

from collections.abc import Generator, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NoReturn

import openvino as ov

from op_table.errors import InputError
from ov_frontend.runtime.backend.device import Device
from ov_frontend.runtime.base_text_model import BaseTextModel
from ov_frontend.runtime.cache.prefix import PrefixCache
from ov_frontend.runtime.generation.chat_factory import ChatOptions, Messages
from ov_frontend.runtime.generation.request import GenerationRequest, Reply
from ov_frontend.runtime.generation.request_factory import RequestFactory
from ov_frontend.runtime.generation.scheduler import Scheduler, SchedulerConfig
from ov_frontend.runtime.generation.speculator_factory import SpeculatorFactory, check_speculation_support
from ov_frontend.runtime.perplexity import Perplexity, measure_perplexity
from ov_frontend.runtime.runners.base import DecoderRunner
from ov_frontend.runtime.sequence import Sequence, StrPath
from ov_frontend.runtime.text_model_spec import TextModelSpec
from ov_frontend.runtime.validation import check_number
from ov_frontend.text.chat.replies.calls import ReplyDelta

type Prompt = str | Iterable[int]


class Stream(Iterator[str]):
    """The text of a reply, as it is generated."""

    def __init__(self, request: GenerationRequest, pieces: Generator[str]) -> None:
        self._request = request
        self._pieces = pieces
        self._delta_count = 0

    def __next__(self) -> str:
        return next(delta.text for delta in self.iterate_deltas() if delta.type == "text")

    def iterate_deltas(self) -> Iterator[ReplyDelta]:
        """Yield the rest of the reply, including its reasoning and tool calls."""
        deltas = self._request.deltas
        is_running = True
        while is_running or self._delta_count < len(deltas):
            if self._delta_count < len(deltas):
                self._delta_count += 1
                yield deltas[self._delta_count - 1]
            else:
                is_running = next(self._pieces, None) is not None

    def close(self) -> None:
        """Stop generating."""
        self._pieces.close()
        self._delta_count = len(self._request.deltas)

    @property
    def reply(self) -> Reply | None:
        """The complete reply, or None until it has finished."""
        return self._request.create_reply() if self._request.finish_reason else None


class TextModel(BaseTextModel):
    """Created by `load`. docs/api.md lists the generation options."""

    def __init__(self, spec: TextModelSpec, device: Device, parallel: int, draft: TextModelSpec | None = None) -> None:
        check_number("parallel", parallel, 1)
        super().__init__(spec.model_file, device, spec.n_vocab, spec.limits.context, spec.create_pooler)
        self._limits = spec.limits
        self._identity = spec.identity
        self._parallel = parallel
        file = spec.model_file.contents
        self._request_factory = self._add_resource(
            partial(RequestFactory, file, self.tokenizer, self.n_vocab, self.context, spec.decoder_start_token_id)
        )
        self._runner = self._add_resource(spec.create_runner, is_lazy=spec.is_for_embeddings)
        self._prefix_cache = PrefixCache(self.context) if spec.decoder_start_token_id is None else None
        self._speculator_factory = SpeculatorFactory(self._runner, spec.limits.chunk)
        if draft:
            check_speculation_support(self.runner, self.path.name)
            draft_runner = self._add_resource(draft.create_runner)
            check_speculation_support(draft_runner.get_value(), draft.model_file.path.name)
            self._speculator_factory.set_draft_model(draft_runner, draft.limits)

    @property
    def runner(self) -> DecoderRunner:
        """For tools that run steps themselves, from one thread."""
        return self._runner.get_value()

    @property
    def compiled(self) -> ov.CompiledModel:
        return self.runner.models.compiled_models[0]

    @property
    def n_compilations(self) -> int:
        return self.runner.models.compilation_count

    def tokenize_chat(self, messages: Messages | str, **chat_options: Any) -> list[int]:
        """Return the prompt that `chat` would use."""
        return self._request_factory.get_value().tokenize_chat(_to_messages(messages), ChatOptions(**chat_options))

    def sequence(self, path: StrPath | None = None) -> Sequence:
        """Return an empty sequence, or the one that is saved at `path`."""
        if self._identity is None:
            raise InputError(f"{self.path.name} is an encoder-decoder model, which has no sequence to extend")
        return Sequence(self._runner, self._limits, self._identity, path)

    def compute_perplexity(self, text: str) -> float:
        """Return the perplexity of a text of any length. docs/api.md describes the windows."""
        return self.measure_perplexity(text).perplexity

    def measure_perplexity(self, text: str) -> Perplexity:
        """Return the perplexity, with its standard error and the token counts."""
        if self._identity is None:
            raise InputError(f"{self.path.name} is an encoder-decoder model; perplexity needs a decoder-only model")
        return measure_perplexity(text, self.tokenizer, self.context, self.sequence)

    def transcribe(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError(f"{self.path.name} is a language model; transcription needs a Whisper model")

    def generate(self, prompt: Prompt, **options: Any) -> Reply:
        """Continue a text or a list of token ids, without a chat template."""
        return self.generate_many([prompt], **options)[0]

    def chat(self, messages: Messages | str, **options: Any) -> Reply:
        """Return the assistant's next turn. A string is one user message."""
        return self._run_requests([self._create_request(_to_messages(messages), options, is_chat=True)])[0]

    def generate_many(self, prompts: Iterable[Prompt | Messages], **options: Any) -> list[Reply]:
        """Return a reply for each prompt, in order. The prompts are batched."""
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise InputError(f"expected a list of prompts, not {type(prompts).__name__}")
        return self._run_requests([self._create_request(prompt, options, _is_chat(prompt)) for prompt in prompts])

    def stream(self, prompt: Prompt | Messages, **options: Any) -> Stream:
        request = self.create_request(prompt, **options)
        return Stream(request, self.create_scheduler().run_requests([request]))

    def create_request(self, prompt: Prompt | Messages, **options: Any) -> GenerationRequest:
        """Return a validated request, to add to a scheduler."""
        return self._create_request(prompt, options, _is_chat(prompt))

    def create_scheduler(self) -> Scheduler:
        """Return a scheduler, for a caller that adds and removes requests and runs each step itself."""
        create_speculator = self._speculator_factory.create_speculator
        config = SchedulerConfig(self._limits.chunk, self._parallel, self._prefix_cache, create_speculator)
        return Scheduler(self._runner, config)

    def _create_request(self, prompt: Any, options: Mapping[str, Any], is_chat: bool) -> GenerationRequest:
        needs_checkpoint = is_chat and self.runner.info.is_recurrent
        return self._request_factory.get_value().create_request(prompt, options, is_chat, needs_checkpoint)

    def _run_requests(self, requests: list[GenerationRequest]) -> list[Reply]:
        for _ in self.create_scheduler().run_requests(requests):
            pass
        return [request.create_reply() for request in requests]


def _to_messages(messages: Messages | str) -> Messages:
    return [{"role": "user", "content": messages}] if isinstance(messages, str) else messages


def _is_chat(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)
