"""Token search and the loop over audio windows, tested with scripted fake networks."""

import numpy as np
import pytest

from ov_frontend.audio.windows import AudioWindow
from tests.speech.tiny_models import (
    VOCABULARY,
    ScriptedNetwork,
    create_fixed_script,
    create_noise,
    encode_parts,
    get_timestamp_token,
    transcribe_window,
)

END_TOKEN = VOCABULARY.end_id


def create_window(seconds, samples=None):
    samples = create_noise(seconds) if samples is None else samples
    return AudioWindow(iter(np.array_split(samples, int(seconds) + 1)), ScriptedNetwork.n_frames)


def transcribe_noise(network, seconds=10, **options):
    return [
        (segment.start, segment.end, segment.text)
        for segment in transcribe_window(network, create_window(seconds), **options)
    ]


def create_stepwise_network(*steps):
    return ScriptedNetwork(
        lambda prompt, generated: steps[len(generated)] if len(generated) < len(steps) else {END_TOKEN: 1}
    )


def test_timestamps_split_text_into_segments():
    network = ScriptedNetwork(create_fixed_script(encode_parts(0.5, " One.", 3, 4, " Two.", 9.9)))
    assert transcribe_noise(network) == [(0.5, 3, "One."), (4, 9.9, "Two.")]
    assert network.n_windows == 1


def test_segments_are_clamped_to_audio_duration():
    assert transcribe_noise(
        ScriptedNetwork(create_fixed_script(encode_parts(0, " One.", 12, 12, " Invented.", 20)))
    ) == [(0, 10, "One.")]
    assert transcribe_noise(ScriptedNetwork(create_fixed_script(encode_parts(0, " Never closed")))) == [
        (0, 10, "Never closed")
    ]


def test_timestamp_rules_constrain_decoding():
    a, b = b"ab"
    network = create_stepwise_network(
        {
            a: 0.8,
            get_timestamp_token(5): 0.15,
            get_timestamp_token(1): 0.05,
        },  # the first token must be an early timestamp
        {get_timestamp_token(2): 0.9, a: 0.1},  # a segment must not be empty
        {
            get_timestamp_token(0.5): 0.6,
            get_timestamp_token(1): 0.3,
            get_timestamp_token(3): 0.1,
        },  # a segment must end after its start
        {b: 0.6, get_timestamp_token(2): 0.3, get_timestamp_token(3): 0.1},  # the next segment must not start earlier
        {b: 1},
        {
            a: 0.4,
            get_timestamp_token(9.8): 0.35,
            get_timestamp_token(9.9): 0.25,
        },  # the timestamps' total probability exceeds the text's
    )
    assert transcribe_noise(network) == [(1, 3, "a"), (3, 9.8, "b")]


def test_non_speech_and_control_tokens_are_suppressed():
    probabilities = {ord("["): 0.5, VOCABULARY.previous_text_id: 0.3, get_timestamp_token(1): 0.15, ord("a"): 0.05}
    assert transcribe_noise(create_stepwise_network(probabilities), timestamps=False) == [(0, 10, "a")]


def test_beam_search_finds_sequence_that_greedy_misses():
    a, b, c, d = b"abcd"
    tree = {(): {a: 0.6, b: 0.4}, (a,): {c: 0.36, d: 0.34, a: 0.3}, (b,): {d: 1}}
    network = ScriptedNetwork(lambda prompt, generated: tree.get(tuple(generated), {END_TOKEN: 1}))
    assert transcribe_noise(network, timestamps=False) == [(0, 10, "ac")]
    assert transcribe_noise(network, timestamps=False, beam_size=3) == [(0, 10, "bd")]


def test_repetition_triggers_temperature_fallback():
    def get_probabilities(prompt, generated):
        return {ord("a"): 1} if len(network.prompts) == 1 else create_fixed_script(b"Fine")(prompt, generated)

    network = ScriptedNetwork(get_probabilities)
    assert transcribe_noise(network, timestamps=False, temperatures=[0, 0.2, 0.4]) == [(0, 10, "Fine")]
    assert len(network.prompts) == 2


def test_sampling_is_seeded():
    network = create_stepwise_network(*[dict.fromkeys(b"abcdefgh", 1 / 8)] * 12)
    first, repeated, other = (
        transcribe_noise(network, timestamps=False, temperatures=[1], seed=seed) for seed in (1, 1, 2)
    )
    assert first == repeated != other


@pytest.mark.parametrize(
    ("no_speech", "n_choices", "n_segments"), [(0.7, 20, 0), (0.1, 20, 1), (0.7, 1, 1), (0.9, 1, 0)]
)
def test_segment_is_dropped_by_no_speech_and_logprob_thresholds(no_speech, n_choices, n_segments):
    probabilities = dict.fromkeys(range(97, 97 + n_choices), 1 / n_choices)
    network = ScriptedNetwork(
        lambda prompt, generated: probabilities if len(generated) < 12 else {END_TOKEN: 1}, no_speech
    )
    assert len(transcribe_noise(network, timestamps=False)) == n_segments


def test_silence_skips_the_network():
    network = ScriptedNetwork(create_fixed_script(encode_parts(0, " Thank you.", 2)))
    assert transcribe_window(network, create_window(70, np.full(70 * 16000, 0.01, "f4"))) == []
    assert network.n_windows == 0


def test_prompt_has_context_language_and_task():
    vocabulary = VOCABULARY
    network = ScriptedNetwork(create_fixed_script(encode_parts(0, " Hi", 9.9)), language="de")
    transcribe_noise(network, initial_prompt="ab", translate=True)
    transcribe_noise(network, language="fr", timestamps=False)
    assert network.prompts == [
        [
            vocabulary.previous_text_id,
            *vocabulary.encode_text(" ab"),
            vocabulary.start_id,
            vocabulary.language_ids["de"],
            vocabulary.translate_id,
        ],
        [vocabulary.start_id, vocabulary.language_ids["fr"], vocabulary.transcribe_id, vocabulary.no_timestamps_id],
    ]


def create_sentence_network(window, sentences, ends_truncated_segments):
    """Return a network that transcribes the `sentences` in `window`. Each is (start, words), at a word a second."""

    def get_probabilities(prompt, generated):
        window_start = window.frame_to_seconds(0)
        parts = []
        for start, words in sentences:
            if window_start <= start < window_start + 29:
                audible_words = words[: int(window_start + 30 - start)]
                is_complete = audible_words == words or ends_truncated_segments
                parts += (
                    [start - window_start, "".join(audible_words), start - window_start + len(audible_words)]
                    if is_complete
                    else [start - window_start]
                )
        tokens = encode_parts(*parts)
        if VOCABULARY.no_timestamps_id in prompt:
            tokens = [token for token in tokens if token < END_TOKEN]
        return create_fixed_script(tokens)(prompt, generated)

    return ScriptedNetwork(get_probabilities)


@pytest.mark.parametrize("timestamps", [True, False])
@pytest.mark.parametrize("ends_truncated_segments", [True, False])
def test_window_boundaries_neither_drop_nor_repeat_words(ends_truncated_segments, timestamps):
    sentences = [(start, [f" w{start + i}" for i in range(7)]) for start in range(0, 98, 7)]
    window = create_window(98)
    segments = transcribe_window(
        create_sentence_network(window, sentences, ends_truncated_segments), window, timestamps=timestamps
    )
    assert " ".join(segment.text for segment in segments).split() == [f"w{i}" for i in range(98)]
    assert [segment.start for segment in segments] == list(range(0, 98, 7 if timestamps else 28))


def test_full_window_segment_is_split_at_longest_pause():
    samples = create_noise(45)
    samples[18 * 16000 : 19 * 16000] = 0
    network = ScriptedNetwork(
        create_fixed_script(encode_parts(0, " ab cd ef gh ijklm", 30))
    )  # 18 tokens and the end: 1.58 s each
    first, second = transcribe_window(network, create_window(45, samples))
    assert (first.text, first.end, second.start) == ("ab cd ef gh", 18, 18.7)


def test_context_is_dropped_at_high_no_speech_probability():
    network = ScriptedNetwork(create_fixed_script(encode_parts(0, " Hi", 9.9)), no_speech=0.7)
    assert transcribe_noise(network, language="en", initial_prompt="ab") == [(0, 9.9, "Hi")]
    assert network.prompts[-1][0] == VOCABULARY.start_id


def test_word_times_exclude_pauses():
    samples = create_noise(30)
    samples[: 4 * 16000] = samples[11 * 16000 : 14 * 16000] = 0
    network = ScriptedNetwork(create_fixed_script(encode_parts(0, " a b", 30)))  # 4 tokens and the end: 6 s each
    (segment,) = transcribe_window(network, create_window(30, samples), word_timestamps=True)
    assert [(word.start, word.end, word.text) for word in segment.words] == [(4, 11, "a"), (14, 24, "b")]
    assert segment.start == 3.5


@pytest.mark.parametrize("carry_context", [True, False])
def test_previous_text_prompts_next_window(carry_context):
    network = ScriptedNetwork(create_fixed_script(encode_parts(0, " Hi", 25)))
    transcribe_noise(network, 50, carry_context=carry_context)
    context = [VOCABULARY.previous_text_id, *encode_parts(0, " Hi", 25)]
    assert network.prompts[1] == context * carry_context + network.prompts[0]


def test_window_read_ahead_is_bounded():
    consumed_chunks = []
    window = AudioWindow((consumed_chunks.append(second) or create_noise(1) for second in range(10_000)), 1500)
    window.advance_frames(1000)
    assert (len(consumed_chunks), window.frame_to_seconds(0), window.is_last) == (51, 20, False)
