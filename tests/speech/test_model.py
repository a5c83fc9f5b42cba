"""The compiled model, with random weights."""

import numpy as np
import openvino as ov
import pytest

import ov_frontend as ovf
from ov_frontend.formats.whisper_bin import read_whisper_bin
from ov_frontend.models.architectures.whisper import CAUSAL_MASK, INPUT_IDS, POSITION_IDS, Whisper
from tests.references.reference import sample_logits
from tests.speech.tiny_models import N_CONTEXT, N_FRAMES, N_MELS, N_VOCAB, create_noise, write_tiny_whisper
from tests.support.graphs import compute_nmse, convert_graph, count_emitted_ops, count_executed_ops, create_random_array

MEL = create_random_array(N_MELS, 2 * N_FRAMES)
TOKEN_IDS = np.random.default_rng(0).integers(0, N_VOCAB, N_CONTEXT).tolist()
GREEDY_OPTIONS = {"temperature": 0, "no_speech_threshold": 1}


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    return write_tiny_whisper(tmp_path_factory.mktemp("speech") / "tiny")


@pytest.fixture(scope="module")
def model(model_path):
    return ovf.load(model_path, precision="exact")


@pytest.fixture(scope="module")
def static(model_path):
    return ovf.load(model_path, precision="exact", static=True)


def compute_decoder_logits(model, n_prompt):
    """Return the logits from the last of `n_prompt` prompt tokens to the last position, decoding one at a time."""
    runner = model.runner
    runner.encode_audio(MEL)
    runner.reset_cache()
    rows = [TOKEN_IDS[:n_prompt], *([token] for token in TOKEN_IDS[n_prompt:])]
    return np.concatenate([runner.decode_tokens([row], [0]) for row in rows])


def test_logits_match_whisper_cpp(reference, tmp_path):
    path = write_tiny_whisper(tmp_path / "tiny.bin", convolution_type="F16")  # whisper.cpp runs only f16 kernels
    actual = compute_decoder_logits(ovf.load(path, precision="exact"), 1)
    assert compute_nmse(reference.compute_whisper_logits(path, MEL, TOKEN_IDS), sample_logits(actual)) < 1e-5


def test_static_logits_match_dynamic(model, static):
    assert compute_nmse(compute_decoder_logits(model, 19), compute_decoder_logits(static, 19)) < 1e-10


def test_prefill_matches_token_by_token_decoding(model):
    assert compute_nmse(compute_decoder_logits(model, 1)[18:], compute_decoder_logits(model, 19)) < 1e-10


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("matrix_type", ["F16", "Q5_0"])
def test_default_precision_is_close_to_exact(tmp_path, matrix_type, static):
    path = write_tiny_whisper(tmp_path / "tiny.bin", matrix_type)
    assert (
        compute_nmse(
            compute_decoder_logits(ovf.load(path, precision="exact"), 3),
            compute_decoder_logits(ovf.load(path, static=static), 3),
        )
        < 2e-3
    )


@pytest.mark.parametrize("fixture_name", ["model", "static"])
def test_beams_continue_from_their_parents(fixture_name, request):
    runner = request.getfixturevalue(fixture_name).runner
    runner.encode_audio(MEL)
    runner.reset_cache()
    runner.decode_tokens([[1, 2]], [0])
    runner.decode_tokens([[3], [4], [5]], [0, 0, 0])
    beams = runner.decode_tokens([[6], [7], [8]], [2, 0, 2])
    for row, text in zip(beams, ([1, 2, 5, 6], [1, 2, 3, 7], [1, 2, 5, 8]), strict=True):
        runner.reset_cache()
        assert compute_nmse(runner.decode_tokens([text], [0])[0], row) < 1e-10


def test_static_model_has_static_shapes_and_scatters_into_caches(model_path, static):
    for compiled in static.compiled.values():
        assert all(
            port.partial_shape.is_static for op in compiled.get_runtime_model().get_ops() for port in op.outputs()
        )
    decoder = convert_graph(Whisper(read_whisper_bin(model_path), static=True).decoder.bind(n_tokens=1))
    assert (count_emitted_ops(decoder)["ScatterUpdate"], decoder.get_variables()) == (4, [])


def test_dynamic_caches_fuse_with_attention(model_path):
    nodes = count_executed_ops(ovf.load(model_path).compiled["decoder"])
    assert (nodes["ScaledDotProductAttention"], nodes["Softmax"]) == (2, 2)  # Softmax is the cross-attention
    assert "ScatterUpdate" not in nodes


def test_converted_models_connect_by_port_name(model_path, model):
    parts = ovf.convert(model_path, "exact")
    assert list(parts) == ["encoder", "cross", "decoder"]
    values = {"input_features": MEL, INPUT_IDS: np.array([TOKEN_IDS[:3]], "i4"), POSITION_IDS: np.arange(3, dtype="i4")}
    values[CAUSAL_MASK] = np.triu(np.full((3, 3), -np.inf, "f4"), 1)
    values = {name: np.array(array, ndmin=4) for name, array in values.items()} | {"beam_idx": np.zeros(1, "i4")}
    for part in parts.values():
        compiled = ov.compile_model(part, "CPU", {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"})
        results = compiled({port.any_name: values[port.any_name] for port in part.inputs})
        values |= {port.any_name: array for port, array in results.items()}
    assert compute_nmse(compute_decoder_logits(model, 3)[0], values["logits"].ravel()) < 1e-10


@pytest.mark.parametrize("fixture_name", ["model", "static"])
def test_state_does_not_leak_between_transcriptions(model_path, fixture_name, request):
    model = request.getfixturevalue(fixture_name)
    model.transcribe(
        create_noise(5, seed=1), "de", initial_prompt="ab", beam_size=2, word_timestamps=True, **GREEDY_OPTIONS
    )
    transcript = model.transcribe(create_noise(3))
    assert transcript.text
    assert transcript == ovf.load(model_path, precision="exact", static=fixture_name == "static").transcribe(
        create_noise(3)
    )


def test_segment_and_word_times_are_ordered(model, static):
    reported_segments = []
    transcript = model.transcribe(
        create_noise(3), word_timestamps=True, on_segment=reported_segments.append, **GREEDY_OPTIONS
    )
    assert reported_segments == transcript.segments != []
    times = [
        time
        for segment in reported_segments
        for time in (segment.start, *(time for word in segment.words for time in (word.start, word.end)), segment.end)
    ]
    assert times == sorted(times) and times[-1] <= 3
    assert all(segment.words for segment in reported_segments)
    static_transcript = static.transcribe(create_noise(3), word_timestamps=True, **GREEDY_OPTIONS)
    assert [(segment.tokens, len(segment.words)) for segment in static_transcript.segments] == [
        (segment.tokens, len(segment.words)) for segment in reported_segments
    ]


@pytest.mark.parametrize("samples", [np.zeros(30 * 16000), create_noise(0.001)])
def test_silence_yields_empty_transcript(model, samples):
    assert model.transcribe(samples) == ovf.Transcript("", "en", [])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"language": "klingon"}, "language 'klingon' is not supported"),
        ({"language": "yue"}, "language 'yue' is not supported"),
        ({"beam_size": 0}, "beam_size must be"),
        ({"temperature": [0, -1]}, "temperature must be"),
        ({"temperature": []}, "temperature must be"),
        ({"initial_prompt": [1]}, "initial_prompt must be text"),
    ],
)
def test_invalid_options_raise_input_error(model, options, message):
    with pytest.raises(ovf.InputError, match=message):
        model.transcribe(create_noise(1), **options)


def test_language_name_is_accepted(model):
    assert model.transcribe(create_noise(1), "German", **GREEDY_OPTIONS).language == "de"


def test_nan_weight_raises_device_error(tmp_path):
    with pytest.raises(ovf.DeviceError, match="not finite"):
        ovf.load(write_tiny_whisper(tmp_path / "tiny.bin", nan_tensor="decoder.ln.bias")).transcribe(create_noise(1))


@pytest.mark.parametrize("method", ["generate", "chat", "stream"])
def test_text_generation_methods_raise_input_error(model, method):
    with pytest.raises(ovf.InputError, match="is a speech model"):
        getattr(model, method)("Hello")
