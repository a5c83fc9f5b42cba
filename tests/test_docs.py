"""Tests of the manual's generated tables, links and examples. The examples run on tiny placeholder models."""

import contextvars
import re
import runpy
import shlex
import shutil
import subprocess
from pathlib import Path
from unittest import mock

import pytest
from click.testing import CliRunner

import ov_frontend as ovf
from op_table import ops, registry  # noqa: F401 (importing ops registers the translators)
from ov_frontend import cli, models
from ov_frontend.llama_cpp.library import DIRECTORY_VARIABLE, find_library_directory
from ov_frontend.runtime.backend.device import list_devices
from tests.serve.servers import run_server
from tests.support import manual
from tests.support.manual import PAGES, ROOT
from tests.support.placeholders import EMBEDDING_MODEL_ID, LANGUAGE_MODEL_ID, SPEECH_MODEL_ID, write_placeholders

BLOCKS_BY_PAGE = {page: list(manual.read_code_blocks(page)) for page in PAGES}
ALL_BLOCKS = [block for blocks in BLOCKS_BY_PAGE.values() for block in blocks]
COMMAND_LOCATIONS = {
    command.removeprefix(".venv/bin/"): block.location
    for block in ALL_BLOCKS
    if block.language == "sh"
    for command in manual.split_commands(block)
}

# The value of MODEL for the commands that do not take a language model.
MODEL_IDS_BY_COMMAND = {"embed": EMBEDDING_MODEL_ID, "transcribe": SPEECH_MODEL_ID}
PLACEHOLDERS = {"AUDIO": "talk.wav", "CONTEXT": "64", "D": "CPU", "FILE": "texts.txt", "TOKENS": "8"}
SKIP_REASONS = {
    "docker run": "needs Docker and Model Server's image",
    "pip install": "needs the network",
    "pytest": "is this suite",
    "python benchmarks/": "needs real models and the compared runtimes, and takes minutes",
    "python docs/ray_files.py": "needs Ray; with it, tests/exports/test_ray.py runs the script",
    "python3 -m venv": "is run by .ci/run",
}


def test_ops_page_is_current():
    page = runpy.run_path(str(ROOT / "docs/generate_ops.py"))["render_page"]()
    assert (ROOT / "docs/ops.md").read_text("utf-8") == page, "run python docs/generate_ops.py"


def test_architecture_table_is_current():
    table = runpy.run_path(str(ROOT / "docs/generate_models.py"))["render_table"]()
    assert f"\n{table}\n" in (ROOT / "docs/models.md").read_text("utf-8"), "run python docs/generate_models.py"


def test_every_ggml_op_is_translated_or_listed_as_unsupported(peers):
    header = (peers / "llama-src/vendor/llama.cpp/ggml/include/ggml.h").read_text()
    names = set(re.findall(r"^\s+GGML_(?:UNARY_|GLU_)?OP_(\w+)(?: = 0)?,", header, re.MULTILINE))
    views = {"NONE", "VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE"}
    non_op_names = {"COUNT", "UNARY", "GLU", "POOL_MAX", "POOL_AVG", "POOL_COUNT"}  # op groups and pooling modes
    assert names - non_op_names == {*registry.TRANSLATORS, *registry.UNSUPPORTED_OPS, *views}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    for link in (link for link in manual.read_links(page) if "://" not in link):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in manual.read_anchors(target)), link


def test_readme_links_to_every_page():
    assert {ROOT / link for link in manual.read_links(ROOT / "README.md")} >= set(PAGES[1:])


def test_text_blocks_contain_no_runnable_examples():
    """Every `python` and `sh` block is tested, and an unknown command fails. Only `text` blocks are exempt."""
    assert [block.location for block in ALL_BLOCKS if block.language not in ("python", "sh", "text")] == []
    text_blocks = (block for block in ALL_BLOCKS if block.language == "text")
    assert [
        block.location for block in text_blocks if re.search(r"(?m)^(\$ |ov-frontend |import )|ovf\.", block.code)
    ] == []


@pytest.fixture(scope="module")
def placeholder_directory(tmp_path_factory):
    return write_placeholders(tmp_path_factory.mktemp("placeholders"))


@pytest.fixture
def working_directory(placeholder_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(placeholder_directory, tmp_path / "work"))
    monkeypatch.setattr(
        "ov_frontend.formats.hub.fetch_model", lambda name, *_: pytest.fail(f"{name} has no placeholder")
    )
    with mock.patch.dict(registry.TRANSLATORS), mock.patch.dict(models.FAMILIES):
        yield


def require_llama_cpp(request):
    if not find_library_directory():
        request.getfixturevalue("monkeypatch").setenv(
            DIRECTORY_VARIABLE, str(request.getfixturevalue("peers") / "llama/bin")
        )


def run_with_llama_cpp(code, namespace, request):
    require_llama_cpp(request)
    exec(code, namespace)


def run_with_server(code, namespace, request):
    request.getfixturevalue("monkeypatch").setenv("no_proxy", "127.0.0.1")
    with run_server({LANGUAGE_MODEL_ID: ovf.load(LANGUAGE_MODEL_ID)}) as server:
        assert "127.0.0.1:8080" in code
        exec(code.replace("127.0.0.1:8080", f"127.0.0.1:{server.port}"), namespace)


def run_in_genai(code, namespace, request):
    python = request.getfixturevalue("genai_python")
    ovf.export(LANGUAGE_MODEL_ID, "smollm2")
    subprocess.run([python, "-c", f"import sys; sys.modules['openvino_telemetry'] = None\n{code}"], check=True)


# An example that contains one of these markers has an extra dependency. It is a separate test, so only it is skipped.
EXAMPLE_RUNNERS = {
    'graphs="llama.cpp"': run_with_llama_cpp,
    "OpenAI(": run_with_server,
    "import openvino_genai": run_in_genai,
}


def find_example_runner(block):
    return next((runner for marker, runner in EXAMPLE_RUNNERS.items() if marker in block.code), None)


def collect_python_examples():
    """Yield the blocks of each test. An example may use names that earlier examples on its page define."""
    for page, blocks in BLOCKS_BY_PAGE.items():
        standalone_blocks = []
        for block in (block for block in blocks if block.language == "python"):
            if find_example_runner(block):
                yield pytest.param([*standalone_blocks, block], id=block.location)
            else:
                standalone_blocks.append(block)
        if standalone_blocks:
            yield pytest.param(standalone_blocks, id=page.name)


@pytest.mark.parametrize("blocks", list(collect_python_examples()))
def test_python_example_runs(blocks, working_directory, request):
    namespace = {}
    for block in blocks:
        if runner := find_example_runner(block):
            runner(block.code, namespace, request)
        else:
            exec(compile(block.code, block.location, "exec"), namespace)


@pytest.mark.parametrize(
    "command", COMMAND_LOCATIONS, ids=lambda command: f"{COMMAND_LOCATIONS[command]} {command[:48]}"
)
def test_shell_command_runs(command, working_directory, request, monkeypatch):
    stdin_path, program, line = re.fullmatch(r"(?:cat (\S+) \| )?(\S+) ?(.*?)(?: > \S+)?", command).groups()
    if program != "ov-frontend":
        check_and_skip_external_command(command)
    name, *arguments = expand_arguments(line)
    cli.dispatch_command.commands[name].make_context(name, [*arguments])  # invalid flags fail even if the test skips
    if name == "record" or "llama.cpp" in arguments:
        require_llama_cpp(request)
    if name != "convert" and (missing_devices := {"GPU", "NPU"}.intersection(arguments) - list_devices().keys()):
        pytest.skip(f"needs the device {min(missing_devices)}")
    if name == "serve":  # start on a free port and exit immediately
        monkeypatch.setattr("uvicorn.Server.main_loop", mock.AsyncMock())
        arguments += ["--port", "0"]
    stdin_bytes = Path(stdin_path).read_bytes() if stdin_path else b"Hello\n"
    run_in_context = contextvars.copy_context().run
    result = run_in_context(
        CliRunner().invoke, cli.dispatch_command, [name, *arguments], stdin_bytes, catch_exceptions=False
    )
    assert result.exit_code == 0, result.output


def expand_arguments(line):
    """Return the arguments of `line`, with optional parts included, globs expanded and placeholders substituted."""
    words = shlex.split(re.sub(r"[\[\]]|\.\.\.", "", line))
    replacements = PLACEHOLDERS | dict.fromkeys(
        ("MODEL", "MODEL_OR_GRAPH"), MODEL_IDS_BY_COMMAND.get(words[0], LANGUAGE_MODEL_ID)
    )
    return [
        str(argument)
        for word in words
        for argument in (Path().glob(word) if "*" in word else [replacements.get(word, word)])
    ]


def check_and_skip_external_command(command):
    """Assert that the extras, scripts and flags in `command` exist, then skip the test without running it."""
    reason = next((reason for prefix, reason in SKIP_REASONS.items() if command.startswith(prefix)), None)
    assert reason, "SKIP_REASONS has no entry for this command"
    for extras in re.findall(r"(?:ov-frontend|\.)\[([\w,-]+)\]", command):
        assert all(f"\n{extra} = [" in (ROOT / "pyproject.toml").read_text("utf-8") for extra in extras.split(","))
    if command.startswith("python "):
        source = (ROOT / command.split()[1]).read_text("utf-8") + (ROOT / "benchmarks/common.py").read_text("utf-8")
        assert [flag for flag in re.findall(r"[ \[](--?[a-z][\w-]*)", command) if f'"{flag}"' not in source] == []
    pytest.skip(f"this command {reason}")
