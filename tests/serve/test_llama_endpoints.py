from contextlib import closing

import pytest

from tests.serve.servers import UNBOUNDED_REQUEST, run_server

REQUEST = {"model": "llama", "prompt": "a", "seed": 1, "max_tokens": 12}


def read_metrics(server):
    with closing(server.send_request("/metrics")) as connection:
        lines = connection.getresponse().read().decode().splitlines()
    return {line.split()[0].removeprefix("llamacpp:"): float(line.split()[1]) for line in lines if line[0] != "#"}


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"grammar": 'root ::= "yes" | "no"'}, None),
        ({"logit_bias": {"70": 100}}, None),
        ({"logit_bias": [[70, 100]], "dry_multiplier": 1000, "dry_allowed_length": 1}, None),
        ({"xtc_probability": 1, "xtc_threshold": 0.001}, None),
        ({"logit_bias": {"70": 100}, "presence_penalty": 1000, "repeat_last_n": 2}, None),
        ({"json_schema": {"const": 12}}, {"response_format": {"const": 12}}),
        ({"n_predict": 3, "max_tokens": -1}, {"max_tokens": 3}),
        ({"top_k": -1, "temperature": 50, "grammar": "", "mirostat": 0}, {"top_k": 0, "temperature": 50}),
    ],
)
def test_generation_field_is_obeyed(server, models, fields, options):
    expected = models["llama"].generate("a", **{"seed": 1, "max_tokens": 12} | (options or fields)).text
    assert expected != models["llama"].generate("a", seed=1, max_tokens=12).text
    assert server.fetch_json("/v1/completions", REQUEST | fields)[1]["choices"][0]["text"] == expected


@pytest.mark.parametrize(
    "fields",
    [
        {"mirostat": 2},
        {"echo": True},
        {"samplers": ["temperature", "top_k"]},
        {"grammar": "root ::= x"},
        {"n_predict": -2},
        {"json_schema": {}, "response_format": {"type": "json_object"}},
    ],
)
def test_field_that_cannot_be_obeyed_gets_400(server, fields):
    status, response = server.fetch_json("/v1/completions", REQUEST | fields)
    assert status == 400
    assert next(iter(fields)) in response["error"]["message"]


def test_tokenize_and_detokenize(server, models):
    def tokenize_text(**fields):
        return server.fetch_json("/tokenize", {"model": "llama", "content": "a é"} | fields)[1]["tokens"]

    token_ids = tokenize_text()
    assert token_ids == models["llama"].tokenize("a é", add_special=False)
    assert tokenize_text(model="bert", add_special=True) == models["bert"].tokenize("a é")
    assert tokenize_text(with_pieces=True)[-1] == {"id": token_ids[-1], "piece": [0xA9]}
    assert server.fetch_json("/detokenize", {"model": "llama", "tokens": token_ids}) == (200, {"content": "a é"})
    assert server.fetch_json("/detokenize", {"model": "llama", "tokens": [10**6]})[0] == 400


def test_only_language_model_is_selected_and_metered(models):
    with run_server({name: models[name] for name in ("llama", "bert")}) as server:
        _, response = server.fetch_json("/v1/completions", REQUEST | {"model": "gpt-4o", "ignore_eos": True})
        assert response["model"] == "llama"
        assert server.fetch_json("/v1/models/gpt-4o")[0] == 404
        properties = server.fetch_json("/props")[1]
        assert properties["default_generation_settings"]["n_ctx"] == models["llama"].context
        assert properties["default_generation_settings"]["params"]["top_k"] == 40
        with closing(server.send_request("/v1/completions", UNBOUNDED_REQUEST | {"stream": True})) as connection:
            stream = connection.getresponse()
            stream.readline()
            metrics = read_metrics(server)
            stream.close()
        assert (metrics["tokens_predicted_total"], metrics["requests_processing"]) == (12, 1)
        assert metrics["n_tokens_max"] == response["usage"]["total_tokens"]
        server.wait_for_generation_count(0)
        assert read_metrics(server)["requests_processing"] == 0


def test_metrics_of_several_models_have_labels(server):
    assert 'prompt_tokens_total{model="mamba"}' in read_metrics(server)


def test_endpoints_require_api_key(models):
    requests = {"/tokenize": {"content": "a"}, "/detokenize": {"tokens": []}, "/props": None, "/metrics": None}
    with run_server({"llama": models["llama"]}, api_key="test") as server:
        for path, body in requests.items():
            assert server.fetch_json(path, body)[0] == 401
            with closing(server.send_request(path, body, {"Authorization": "Bearer test"})) as connection:
                assert connection.getresponse().status == 200
