import io
import json

import numpy as np
import openvino as ov
import pytest
from click.testing import CliRunner

import ov_frontend as ovf
from ov_frontend.cli import dispatch_command
from tests.embeddings.tiny_models import CONTEXT_LENGTH, write_t5

LINES = ["naïve", "", "two words"]
READERS = {
    "jsonl": lambda output: [json.loads(line) for line in output.splitlines()],
    "json": json.loads,
    "txt": lambda output: np.loadtxt(io.BytesIO(output)),
    "npy": lambda output: np.load(io.BytesIO(output)),
}


def run_command(*arguments, input=b""):
    return CliRunner().invoke(dispatch_command, list(map(str, arguments)), input, catch_exceptions=False).stdout_bytes


@pytest.mark.parametrize("output_format", READERS)
def test_embed_writes_one_vector_per_line(bert, output_format):
    output = run_command(
        "embed", bert.path, "--precision", "exact", "--format", output_format, input="\n".join(LINES).encode()
    )
    np.testing.assert_array_equal(np.array(READERS[output_format](output), "f4"), bert.embed(LINES))


@pytest.mark.parametrize(("encoding", "flags"), [("utf-8-sig", []), ("utf-16", ["--encoding", "utf-16"])])
def test_embed_reads_bom_and_crlf_files(bert, tmp_path, encoding, flags):
    (tmp_path / "texts").write_bytes("".join(line + "\r\n" for line in LINES).encode(encoding))
    output = run_command("embed", bert.path, tmp_path / "texts", "--precision", "exact", "--no-normalize", *flags)
    np.testing.assert_array_equal(np.array(READERS["jsonl"](output), "f4"), bert.embed(LINES, normalize=False))


@pytest.mark.parametrize(
    ("flags", "stdin", "message"),
    [
        ([], b"a\n" + b"x" * CONTEXT_LENGTH, "line 2: .* do not fit"),
        ([], "é".encode("cp1252"), "not utf-8 text.*--encoding"),
        ([], "a".encode("utf-16-le"), "NUL bytes"),
        (["--encoding", "klingon"], b"a", "no text encoding"),
        (["absent.txt"], b"", "cannot read absent.txt"),
    ],
)
def test_invalid_input_raises_input_error(bert_file, flags, stdin, message):
    with pytest.raises(ovf.InputError, match=message):
        run_command("embed", bert_file, *flags, input=stdin)


def test_run_command_accepts_t5(tmp_path):
    path = write_t5(tmp_path / "t5.gguf")
    expected = ovf.load(path).generate("hello", temperature=0, max_tokens=8).text
    assert run_command("run", path, "hello", "--temp", 0, "-n", 8).decode().splitlines() == f"{expected}\n".splitlines()


def test_npu_export_has_every_length_bucket_and_runs(bert, tmp_path):
    output_directory = tmp_path / "npu"
    run_command("convert", bert.path, "-o", output_directory, "--device", "NPU")
    assert {path.name for path in output_directory.glob("*.xml")} == {
        f"encoder.{n}.xml" for n in (32, 128, CONTEXT_LENGTH)
    }
    compiled = ov.Core().compile_model(output_directory / "encoder.32.xml", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    ids = bert.tokenize("hello there")
    weight_index = json.loads((output_directory / "weights.json").read_text())
    inputs = {"input_ids": ids, "attention_mask": [1] * len(ids), "token_type_ids": []}
    inputs = {name: np.array([values + [0] * (32 - len(values))]) for name, values in inputs.items()}
    for name in weight_index.keys() & {port.any_name for port in compiled.inputs}:
        shape = weight_index[name]["shape"]
        offset = weight_index[name]["offset"]
        inputs[name] = np.fromfile(output_directory / "weights.bin", "f4", np.prod(shape), offset=offset).reshape(shape)
    np.testing.assert_allclose(compiled(inputs)["sentence_embedding"], bert.embed([ids], normalize=False), atol=1e-5)
