import itertools
import json
import re
from typing import Annotated, Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field

import ov_frontend as ovf
from ov_frontend.runtime.generation.settings import GenerationSettings
from ov_frontend.runtime.generation.speculation import Speculator
from ov_frontend.runtime.generation.structured_output import ConstraintFactory
from ov_frontend.text.tokenizer import Tokenizer
from tests.support.tiny_models import N_VOCAB, write_tiny_model
from tests.text.vocabularies import make_bpe_file, make_spm_file

PROPERTIES = {
    "name": {"type": "string", "maxLength": 6},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "tags": {"type": "array", "items": {"enum": ["a", "é", None]}, "maxItems": 3},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": [*PROPERTIES], "additionalProperties": False}


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_sampled_replies_match_schema(models, name):
    replies = models[name].generate_many([[n] for n in range(25)], response_format=SCHEMA, temperature=1.5, seed=0)
    for reply in replies:
        jsonschema.validate(json.loads(reply.text), SCHEMA)
    assert len({reply.text for reply in replies}) > 10


def test_schema_with_space_prefix_vocabulary(tmp_path):
    n_extra_tokens = N_VOCAB - 259
    metadata = make_spm_file().metadata | {"tokenizer.ggml.bos_token_id": 1, "tokenizer.ggml.eos_token_id": 2}
    metadata["tokenizer.ggml.tokens"][259:] = ["▁" + "a" * n for n in range(n_extra_tokens)]
    metadata["tokenizer.ggml.token_type"][259:] = [1] * n_extra_tokens
    metadata["tokenizer.ggml.scores"][259:] = [0.0] * n_extra_tokens
    model = ovf.load(write_tiny_model(tmp_path / "spm.gguf", metadata=metadata))
    jsonschema.validate(json.loads(model.generate("a", response_format=SCHEMA, seed=0).text), SCHEMA)


def test_draft_tokens_do_not_change_output(models, monkeypatch):
    options = {"response_format": SCHEMA, "seed": 1, "logprobs": 0}
    expected = models["llama"].generate([1], speculate=False, **options)
    proposal_calls = []

    def propose_two_valid_tokens_and_one_invalid(self, tokens, max_count, replay_count):
        proposal_calls.append(tokens)
        return [*expected.tokens[len(tokens) - 1 :][:2], 0]

    monkeypatch.setattr(Speculator, "propose_tokens", propose_two_valid_tokens_and_one_invalid)
    assert models["llama"].generate([1], **options).tokens == expected.tokens
    assert 0 < len(proposal_calls) < len(expected.tokens) / 2


class Cat(BaseModel):
    species: Literal["cat"]
    life_count: Annotated[int, Field(ge=1, le=9)]


class Dog(BaseModel):
    species: Literal["dog"]


class Owner(BaseModel):
    pet: Annotated[Cat | Dog, Field(discriminator="species")]


def test_pydantic_model_is_a_response_format(models):
    for seed in range(5):
        text = models["llama"].generate("a", response_format=Owner, seed=seed, max_tokens=100).text
        assert json.loads(text) == Owner.model_validate_json(text).model_dump()


@pytest.mark.parametrize("options", [{"regex": r"[0-9]{3}-(a|é)"}, {"grammar": 'root ::= [0-9]{3} "-" ("a" | "é")'}])
def test_sampled_replies_match_grammar(models, options):
    replies = models["llama"].generate_many([[n] for n in range(8)], temperature=2, seed=0, **options)
    assert all(re.fullmatch(r"[0-9]{3}-(a|é)", reply.text) and reply.finish_reason == "stop" for reply in replies)


@pytest.mark.parametrize(
    ("grammar", "pattern"),
    [
        ('root ::= word "a"\nword ::= [ab]+', "[ab]+a"),
        ('root ::= ("a" | "ab") "b" . # comment', "(?s)ab?b."),
        (r'root ::= "\x61\[" [^\]a]? | "\n"{2,3} |', r"a\[[^\]a]?|\n{2,3}|"),
        ('root ::= start Start\r\nstart ::= "a"\r\nStart ::= [b&&]*', "a[b&]*"),
        ('root ::= word "a" | "&" root\nword ::= [ab]+', "&*[ab]+a"),
        ('root ::= "[" root? "]" | "a"', r"a|\[a?\]|\[\[\]\]"),
    ],
)
def test_gbnf_accepts_exactly_its_language(grammar, pattern):
    tokenizer = Tokenizer(make_bpe_file())
    factory = ConstraintFactory(tokenizer, len(tokenizer.vocabulary.tokens), ())
    initial_matcher = factory.create_constraint(GenerationSettings(grammar=grammar))._matcher
    for length in range(5):
        for text in map("".join, itertools.product("ab[]\n&", repeat=length)):
            matcher = initial_matcher.deep_copy()
            is_accepted = matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()
            assert is_accepted == bool(re.fullmatch(pattern, text)), text


def test_openai_response_format_types(models):
    def generate_text(response_format):
        return models["llama"].generate("a", response_format=response_format, seed=0, max_tokens=8).text

    assert generate_text({"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": 12}}}) == "12"
    assert generate_text({"type": "json_object"}).startswith("{")
    assert generate_text({"type": "text"}) == generate_text(None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"response_format": "json"}, "as a dict"),
        ({"response_format": {"type": "json_schema"}}, "must be like"),
        ({"response_format": {"type": "colour"}}, "colour"),
        ({"response_format": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"response_format": {"const": {1}}}, "not a JSON schema"),
        ({"response_format": SCHEMA, "stop": "}"}, "stop"),
        ({"response_format": BaseModel}, "no JSON schema"),
        ({"response_format": SCHEMA, "regex": "a"}, "one constraint"),
        ({"grammar": 'root ::= "a'}, "not valid GBNF: Unexpected end"),
        ({"grammar": 'root ::= "a\\'}, "not valid GBNF"),
        ({"grammar": "root ::= item"}, "'item' is not defined"),
        ({"grammar": ""}, "'root' is not defined"),
        ({"grammar": "root ::= [z-a]"}, "grammar cannot be followed"),
        ({"grammar": 5}, "expected a str"),
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos"),
    ],
)
def test_invalid_response_format_raises_input_error(models, options, message):
    with pytest.raises(ovf.InputError, match=message):
        models["llama"].generate("a", **options)
