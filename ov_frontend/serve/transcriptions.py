"""`/v1/audio/transcriptions`."""

import asyncio
import shutil
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import CancelledError
from typing import Any, BinaryIO

from starlette.datastructures import UploadFile
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from op_table.errors import FormatError
from ov_frontend.api import SpeechModel
from ov_frontend.audio.decoding import SAMPLE_RATE, read_audio
from ov_frontend.audio.subtitles import render
from ov_frontend.audio.transcript import Segment, Transcript
from ov_frontend.formats.atomic import use_temporary_directory
from ov_frontend.serve.admission import CLEANUP_SCOPE_KEY
from ov_frontend.serve.bodies import TranscriptionBody
from ov_frontend.serve.errors import HTTPError, create_json_response
from ov_frontend.serve.events import create_event_stream_response
from ov_frontend.serve.served_model import find_served_model


async def handle_transcriptions(request: Request) -> Response:
    form_data = await request.form(max_files=1, max_fields=32)
    cleanup = request.scope[CLEANUP_SCOPE_KEY]
    if not isinstance(upload := form_data.get("file"), UploadFile):
        raise HTTPError(400, "the audio must be uploaded as the `file` field of a multipart form", param="file")
    cleanup.callback(upload.file.close)
    granularities = form_data.getlist("timestamp_granularities[]")
    body = TranscriptionBody.model_validate({**form_data, "timestamp_granularities": granularities})
    served_model = find_served_model(request, body.model, SpeechModel)
    loop = asyncio.get_running_loop()
    request_ended = threading.Event()
    segments: asyncio.Queue[Segment | None] = asyncio.Queue()

    def forward_segment(segment: Segment) -> None:
        if request_ended.is_set():
            raise CancelledError
        loop.call_soon_threadsafe(segments.put_nowait, segment)

    task = asyncio.ensure_future(
        served_model.run_in_executor(lambda: _transcribe_upload(served_model.model, upload.file, body, forward_segment))
    )
    task.add_done_callback(lambda _: segments.put_nowait(None))
    cleanup.callback(request_ended.set)
    cleanup.callback(task.cancel)

    async def stream_events() -> AsyncIterator[dict[str, str]]:
        separator = ""
        while segment := await segments.get():
            yield {"type": "transcript.text.delta", "delta": separator + segment.text.strip()}
            separator = " "
        yield {"type": "transcript.text.done", "text": (await task)[0].text}

    return create_event_stream_response(stream_events()) if body.stream else _format_response(*await task, body)


def _transcribe_upload(
    model: SpeechModel, upload: BinaryIO, body: TranscriptionBody, on_segment: Callable[[Segment], None]
) -> tuple[Transcript, float]:
    """Return the transcript, and the audio duration in seconds for `verbose_json` (otherwise 0)."""
    # As in OpenAI's API, temperature 0 enables the temperature fallback for windows that decode poorly.
    options: dict[str, Any] = {"temperature": body.temperature} if body.temperature else {}
    options |= {"initial_prompt": body.prompt, "word_timestamps": "word" in body.timestamp_granularities}
    with use_temporary_directory() as directory:
        path = directory / "audio"  # the client's file name is untrusted
        with path.open("wb") as file:
            shutil.copyfileobj(upload, file)
        try:
            transcript = model.transcribe(path, body.language or None, on_segment=on_segment, **options)
        except FormatError as error:
            raise HTTPError(400, str(error).replace(str(path), "the file"), param="file") from None
        is_verbose = body.response_format == "verbose_json"
        return transcript, sum(map(len, read_audio(path).chunks)) / SAMPLE_RATE if is_verbose else 0


def _format_response(transcript: Transcript, duration_seconds: float, body: TranscriptionBody) -> Response:
    if body.response_format == "json":
        return create_json_response({"text": transcript.text})
    if body.response_format == "text":
        return PlainTextResponse(transcript.text + "\n")
    if body.response_format != "verbose_json":
        return PlainTextResponse(render(transcript, body.response_format))
    segments = [
        {"id": index, "start": segment.start, "end": segment.end, "text": segment.text, "tokens": [*segment.tokens]}
        for index, segment in enumerate(transcript.segments)
    ]
    words = [
        {"word": word.text, "start": word.start, "end": word.end}
        for segment in transcript.segments
        for word in segment.words
    ]
    fields = {
        "task": "transcribe",
        "language": transcript.language,
        "duration": duration_seconds,
        "text": transcript.text,
    }
    return create_json_response(fields | {"segments": segments} | ({"words": words} if words else {}))
