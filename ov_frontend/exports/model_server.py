"""Writes `graph.pbtxt`, in protobuf text format, which tells OpenVINO Model Server how to serve a directory."""

import json
from pathlib import Path

_LOOPBACK_FIELDS = (
    'input_stream: "LOOPBACK:loopback"',
    'output_stream: "LOOPBACK:loopback"',
    'input_stream_info { tag_index: "LOOPBACK:0" back_edge: true }',
    'input_stream_handler { input_stream_handler: "SyncSetInputStreamHandler" options {'
    ' [mediapipe.SyncSetInputStreamHandlerOptions.ext] { sync_set { tag_index: "LOOPBACK:0" } } } }',
)


def write_language_graph(directory: Path, device: str, is_paged: bool) -> None:
    options = f"device: {json.dumps(device)} " + ("enable_prefix_caching: true" if is_paged else "pipeline_type: LM")
    _write_graph(
        directory,
        "HttpLLMCalculator",
        "LLM_NODE_RESOURCES:llm",
        "LLMCalculatorOptions",
        options,
        "HTTP_",
        _LOOPBACK_FIELDS,
    )


def write_embedding_graph(directory: Path, device: str) -> None:
    resources = "EMBEDDINGS_NODE_RESOURCES:embeddings_servable"
    options = f"target_device: {json.dumps(device)}"
    _write_graph(directory, "EmbeddingsCalculatorOV", resources, "EmbeddingsCalculatorOVOptions", options, "")


def write_speech_graph(directory: Path, device: str) -> None:
    options = f"target_device: {json.dumps(device)}"
    _write_graph(
        directory, "S2tCalculator", "STT_NODE_RESOURCES:s2t_servable", "S2tCalculatorOptions", options, "HTTP_"
    )


def _write_graph(
    directory: Path,
    calculator: str,
    resources: str,
    options_type: str,
    options: str,
    stream_prefix: str,
    extra_fields: tuple[str, ...] = (),
) -> None:
    streams = (
        f'input_stream: "{stream_prefix}REQUEST_PAYLOAD:input"',
        f'output_stream: "{stream_prefix}RESPONSE_PAYLOAD:output"',
    )
    fields = [f'name: "{calculator}"', f'calculator: "{calculator}"', f'input_side_packet: "{resources}"', *streams]
    fields += [
        *extra_fields,
        f'node_options {{ [type.googleapis.com/mediapipe.{options_type}] {{ models_path: "./" {options} }} }}',
    ]
    lines = [*streams, "node {", *(f"  {field}" for field in fields), "}\n"]
    (directory / "graph.pbtxt").write_text("\n".join(lines), encoding="utf-8")
