import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest

import ov_frontend as ovf
from ov_frontend import explore, ggml
from ov_frontend.audio.transcript import Segment
from ov_frontend.explore.write_plot import compute_access_masks
from tests.support.graphs import create_leaf, create_random_array
from tests.support.tiny_models import write_tiny_model

MARKUP = r'<script>"&$\bad{$\N</b>'


class ParsedHTML(HTMLParser):
    def __init__(self, displayed):
        super().__init__()
        self.tags = set()
        self.text = ""
        self.feed(displayed._repr_html_())

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data + "\n"


def extract_svg_text(drawing):
    return [node.text for node in ElementTree.fromstring(drawing.svg).iter("{http://www.w3.org/2000/svg}text")]


def build_silu_chain(length, name=""):
    x = create_leaf(create_random_array(4), name)
    for _ in range(length):
        x = ggml.silu(x).named(name)
    return ovf.Graph.of(x)


@pytest.mark.parametrize(
    ("model_name", "expected"), [("llama", "llama"), ("whisper", "speech"), ("bert", "bert"), ("t5", "t5")]
)
def test_model_displays_summary(model_paths, model_name, expected):
    text = ParsedHTML(ovf.load(model_paths[model_name], precision="exact")).text
    assert expected in text and "CPU, exact" in text and "memory needed" in text and "private-directory" not in text


def test_model_displays_when_path_is_missing(tmp_path):
    model = ovf.load(write_tiny_model(tmp_path / "tiny.gguf"))
    model.path = tmp_path / "missing.gguf"
    assert "CPU, auto" in ParsedHTML(model).text


@pytest.mark.parametrize("model_name", ["llama", "whisper", "bert", "t5"])
def test_closed_model_displays_name_and_device(model_paths, model_name):
    model = ovf.load(model_paths[model_name], precision="exact")
    model.close()
    text = ParsedHTML(model).text
    assert model_paths[model_name].name in text and "CPU, exact" in text and "private-directory" not in text


def test_names_are_escaped_in_html(tmp_path):
    graph = build_silu_chain(1, MARKUP)
    displayed_objects = [
        graph.nodes[0],
        ovf.Graph(graph.nodes, graph.outputs, MARKUP),
        ovf.Transcript(MARKUP, "en", [Segment(0, 61.5, MARKUP, [])]),
        explore.inspect(write_tiny_model(tmp_path / "tiny.gguf", metadata={"general.name": MARKUP})),
        explore.nodes(graph),
        explore.values(graph, "*"),
        explore.translation(graph),
        explore.compare(graph),
    ]
    for page in map(ParsedHTML, displayed_objects):
        assert MARKUP in page.text and "script" not in page.tags


def test_names_are_escaped_in_drawings_and_plots():
    name = MARKUP + "\0"
    cache = create_leaf(np.zeros((4, 4), "f4"), name, cache="slots")
    graph = ovf.Graph.of(
        writes=[ggml.cpy(ggml.silu(create_leaf(create_random_array(4), name)).named(name), ggml.view_1d(cache, 4, 0))]
    )
    for drawing in (explore.draw(graph), explore.translation(graph).draw("SILU")):
        assert MARKUP + r"\x00" in extract_svg_text(drawing)
    comparison = explore.compare(graph, translators={"SILU": lambda op: -op.input(0)})
    for plot in (explore.draw_write(graph), comparison.plot()):  # as a formula, the name would fail to parse
        assert plot._repr_png_().startswith(b"\x89PNG")


def test_large_graph_displays_summary_and_draws_subgraph():
    graph = build_silu_chain(10_000)
    for summary in (graph, explore.draw(graph)):
        assert "10,000" in ParsedHTML(summary).text and len(summary._repr_html_()) < 4000
    assert (
        extract_svg_text(explore.draw(graph, around="SILU#5000", steps=1)).count("SILU") == 4
    )  # 3 nodes and their operand


def test_repeated_layers_are_collapsed(model, model_paths):
    lines = extract_svg_text(explore.draw(model))
    assert lines.count("FLASH_ATTN_EXT") == 1 and {"layer 0", "layers 1 to 2", "same as layer 0", "logits"} <= set(
        lines
    )
    lines = extract_svg_text(explore.draw(model_paths["hybrid"]))
    assert (lines.count("SSM_CONV"), lines.count("FLASH_ATTN_EXT")) == (1, 1) and "layer 2" in lines
    assert "blk.2.attention" in extract_svg_text(explore.draw(model, layer=2))


def test_norms_and_adds_are_assigned_to_their_layer(model):
    table = explore.nodes(model).to_pandas()
    counts = table[table.op.isin(["RMS_NORM", "ADD"])].groupby("layer").size()
    assert counts.tolist() == [2 + 2 + 3] * 3  # norms, residual sums and biases


def test_read_has_edge_from_preceding_write():
    cache = create_leaf(np.zeros(8, "f4"), "cache", role="state")
    write = ggml.cpy(create_leaf(create_random_array(4), "new"), ggml.view_1d(cache, 4, 0)).named("write")
    graph = ovf.Graph.of(ggml.sqr(cache).named("read"), writes=[write])
    assert "write" in extract_svg_text(explore.draw(graph, around="read", steps=0))


def test_access_masks_match_modified_elements():
    cache = create_leaf(np.zeros((6, 4), "f4"), "cache", cache="slots")
    previous_rows = ggml.get_rows(cache, create_leaf(np.array([5, 0], "i4")))
    by_rows = ggml.set_rows(cache, ggml.scale(previous_rows, 0, 1), create_leaf(np.array([1, 4], "i8")))
    by_view = ggml.cpy(create_leaf(np.ones((3, 2), "f4")), ggml.view_2d(cache, 2, 3, cache.nb[1], 9 * cache.nb[0]))
    for write in (by_view, by_rows):
        graph = ovf.Graph.of(writes=[write])
        masks = compute_access_masks(graph, write)
        assert (masks["replaced"] == (ovf.run(graph)[0].ravel() != 0)).all()
    assert masks["read before"].reshape(6, 4).all(1).tolist() == [True, False, False, False, False, True]
    assert not masks["read after"].any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: explore.draw(model, layer=9), "the last layer is 2"),
        (lambda model: explore.draw(model, around="blk.0.atention"), "closest labels: 'blk.0.attention'"),
        (lambda model: explore.draw(model, part="encoder"), "available parts: decoder$"),
        (lambda model: explore.draw_write(model), "pass values for the symbols n_kv"),
        (lambda model: explore.draw_write(model, "logits"), "no write matches"),
        (lambda model: explore.values(model, "nothing"), "no node matches"),
        (lambda model: explore.values(model, "logits", [10**6]), "token"),
        (lambda model: explore.profile(model, stage="sound"), "available stages: prompt, step"),
        (lambda model: explore.compare(model, translators={"SULI": abs}), "no SULI node"),
        (lambda model: explore.draw(3), "not int"),
    ],
)
def test_invalid_argument_raises_input_error(model, call, message):
    with pytest.raises(ovf.InputError, match=message):
        call(model)


@pytest.mark.parametrize(
    ("module", "call"),
    [("pygraphviz", explore.draw), ("pandas", lambda graph: explore.nodes(graph).to_pandas())],
)
def test_missing_extra_error_has_install_command(monkeypatch, module, call):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ovf.Error, match=rf'requires {module}.*pip install "ov-frontend\[notebook\]"'):
        call(build_silu_chain(1))
