"""The result types of a transcription. Times are in seconds from the start of the audio."""

from collections.abc import Sequence
from dataclasses import dataclass

from op_table.display import Displayed


@dataclass(frozen=True)
class Word:
    start: float
    end: float
    text: str
    probability: float


@dataclass(frozen=True)
class Segment:
    """About one sentence of speech. `words` is empty unless word timestamps were requested."""

    start: float
    end: float
    text: str
    tokens: Sequence[int]
    words: Sequence[Word] = ()


@dataclass(frozen=True)
class Transcript(Displayed):
    text: str
    language: str
    segments: Sequence[Segment]
