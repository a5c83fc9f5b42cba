import tracemalloc
from datetime import datetime

import pytest

from op_table.errors import FormatError, InputError
from ov_frontend.text.chat.sandbox import render_template


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("  {% if true %}\na\n  {% endif %}\nb\n", "a\nb"),
        (
            "{% for n in range(9) if n %}{% if n == 3 %}{% break %}{% endif %}{{ n }}/{{ loop.length }}{% endfor %}",
            "1/82/8",
        ),
        ("{% generation %}a{% endgeneration %}", "a"),
        ("{{ {'b': '<é>', 'a': [1]} | tojson }}", '{"b": "<é>", "a": [1]}'),
        ("{{ ('[1]' | from_json) | tojson(indent=2) }}", "[\n  1\n]"),
        (
            "{% set ns = namespace(a=[]) %}{% for n in 'xy' %}{% set ns.a = ns.a + [n] %}{% endfor %}{{ ns.a }}",
            "['x', 'y']",
        ),
        ("{% set a = [] %}{% do a.append(1) %}{{ a | map('string') | join(', ') }}{{ '-'.join('ab') }}", "1a-b"),
        ("{% macro m(n) %}{{ n }}{{ m(n - 1) if n }}{% endmacro %}{{ m(2) }}", "210"),
        ("{{ '{} {x:>3}'.format(1, x=2) ~ '%03d' % 7 ~ '=' * 2 ~ 2 ** 3 }}", "1   2007==8"),
        ("{{ '<' | safe + '<' }}{{ '<' | e }}{{ 'a\nb' | indent(2) }}{{ 1.26 | round(1) }}", "<<&lt;a\n  b1.3"),
        (
            "{{ 4 is even }} {{ 4 is divisibleby 3 }} {{ [1, 2] | sum }} {{ 'a b'.rsplit(' ', 1)[1:] }}",
            "True False 3 ['b']",
        ),
        ("{{ missing }}{{ missing | default('d') }}{{ {'a': 1}.get('b', 2) }}", "d2"),
    ],
)
def test_chat_template_dialect(source, text):
    assert render_template(source, {}) == text


def test_strftime_now():
    start_year = datetime.now().year
    assert start_year <= int(render_template("{{ strftime_now('%Y') }}", {})) <= datetime.now().year


def test_raise_exception_raises_input_error():
    with pytest.raises(InputError, match="rejected the messages: roles must alternate"):
        render_template("{{ raise_exception('roles must\nalternate') }}", {})


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("\n{% if %}", "syntax error at line 2"),
        ("{{ 1 | nonexistent }}", "nonexistent"),
        ("{{ missing.a }}", "'missing' is undefined"),
        ("{{ 1 + 'a' }}", "TypeError"),
        ("{{ ''.__class__.__mro__ }}", "SecurityError"),
        ("{{ raise_exception.__globals__.json }}", "SecurityError"),
        ("{{ '{0.__class__.__mro__}'.format('') }}", "SecurityError"),
        ("{% include 'other' %}", "other templates"),
        ("{{ (1).to_bytes(10**9, 'big') }}", "SecurityError"),
        ("{{ '\t'.expandtabs(10**9) }}", "SecurityError"),
        ("{{ '{a:999999999}'.format_map({'a': 1}) }}", "SecurityError"),
        ("{{ [1] | batch(10**9, 0) }}", "batch"),
        ("{{ 0 | _charge_work('nan' | float) }}", "NaN"),
        ("{{ lipsum(10**9) }}", "lipsum"),
        ("{{ range(10**9) }}", "Range too big"),
    ],
)
def test_invalid_or_unsafe_template_raises_format_error(source, message):
    with pytest.raises(FormatError, match=message):
        render_template(source, {})


def make_update_loop(initial, update, suffix=""):
    """Return a template that sets `ns.x` to `initial`, assigns `update` to it 99 times, and ends with `suffix`."""
    loop = f"{{% for _ in range(99) %}}{{% set ns.x = {update} %}}{{% endfor %}}"
    return f"{{% set ns = namespace(x={initial}) %}}{loop}{suffix}"


@pytest.mark.parametrize(
    "source",
    [
        "{% set a = range(99999) %}{% for _ in a %}{% for _ in a %}{% endfor %}{% endfor %}",
        "{% set a = range(99999) %}{% for _ in a %}{% for _ in a if false %}{% endfor %}{% endfor %}",
        "{% set a = [1] %}{% for _ in a %}{% do a.append(1) %}{% endfor %}",
        "{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}",
        "{% macro m(n) %}{{ m(n - 1) ~ m(n - 1) if n }}{% endmacro %}{{ m(50) }}",
        "{% for _ in [1] recursive %}{{ loop([1]) }}{% endfor %}",
        "{% set a = 'a' * 900000 %}{% for _ in range(99999) %}{% if 'b' in a %}{% endif %}{% endfor %}",
        "{{ " + "(" * 2000 + "1" + ")" * 2000 + " }}",
        "".join(f"{{% if a{n} %}}{{% endif %}}" for n in range(2500)),
        " " * 200_001,
    ],
    ids=range(10),
)
def test_unbounded_computation_is_aborted(source):
    with pytest.raises(FormatError, match="was aborted"):
        render_template(source, {})


@pytest.mark.parametrize(
    "source",
    [
        "{{ 'a' * 10**9 }}",
        "{{ 10**9 * [0] }}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ 1 | round(-999999999) }}",
        "{{ 'a' | center(999999999) }}",
        "{{ 'a'.ljust(10**9) }}",
        "{{ 'a' | indent(10**9, true) }}",
        "{{ '%999999999d' % 1 }}",
        "{{ '%*d' | format(10**9, 1) }}",
        "{{ '%999999999d' is odd }}",
        "{{ '{:999999999}'.format(1) }}",
        "{{ '{:{}}'.format(1, 10**9) }}",
        "{{ ('{0}' * 999).format('a' * 99999) }}",
        "{{ [1] | tojson(indent=10**9) }}",
        "{{ ([1] * 9999) | tojson(indent=99999) }}",
        "{{ ('a' * 99999).replace('a', 'b' * 9999) }}",
        "{{ ('a' * 99999) | replace('', 'b' * 9999) }}",
        "{{ ('a' * 99999).join('b' * 9999) }}",
        "{{ range(9999) | join('a' * 99999) }}",
        "{{ range(9999) | map(attribute='a', default='a' * 99999) | join }}",
        "{{ range(9999) | map('center', 99999) | list }}",
        "{{ ([[1]] * 9999) | sum(start=[]) }}",
        "{% for _ in range(99999) %}{{ 'a' * 9999 }}{% endfor %}",
        "{% set a = [] %}{% do a.append(a) %}{{ a == [a] }}",
        make_update_loop("'a'", "ns.x + ns.x"),
        make_update_loop("'a'", "ns.x ~ ns.x"),
        make_update_loop("[1]", "ns.x + ns.x"),
        make_update_loop("3", "ns.x * ns.x"),
        make_update_loop("[]", "[ns.x, ns.x]", "{{ ns.x }}"),
        make_update_loop("()", "(ns.x, ns.x)", "{{ {ns.x: 1} | length }}"),
        make_update_loop("()", "(ns.x, ns.x)", "{{ {}[ns.x] }}"),
    ],
)
def test_huge_value_is_rejected_before_allocation(source):
    tracemalloc.start()
    try:
        with pytest.raises(FormatError, match="was aborted"):
            render_template(source, {})
        assert tracemalloc.get_traced_memory()[1] < 50_000_000
    finally:
        tracemalloc.stop()


def test_limits_scale_with_input():
    source = (
        "{% set ns = namespace(text='') %}{% for m in messages %}{% if loop.index <= messages | length %}"
        "{% set ns.text = ns.text + m.content | trim %}{% endif %}{% endfor %}{{ ns.text }}"
    )
    assert render_template(source, {"messages": [{"content": "a" * 10_000}] * 300}) == "a" * 3_000_000
