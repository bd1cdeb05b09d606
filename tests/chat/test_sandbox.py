"""A template cannot reach the system, loop for ever or fill memory; an honest one is unchanged."""

import json

import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment

from atomic.chat.sandbox import Template
from support import capped

BIG = "{% set big = 'x' * 500000 %}{% set n = namespace(a='x', big=big) %}"
OFTEN = "{%% for i in range(99999) %%}%s{%% endfor %%}"

REACHING = [
    "{{ messages.__class__.__mro__ }}",
    "{{ cycler.__init__.__globals__.os.getcwd() }}",
    "{{ ('{0.__class__.__base__}' | attr('format'))(messages) }}",
    "{{ (messages | map('upper')).gi_frame.f_back }}",
    "{{ messages.pop() }}",
    "{{ dict.update(tool, a=1) }}",
    "{{ ('{a}' * 9999).format_map({'a': big}) }}",
    "{{ ('\t' * 9999).expandtabs(10**6) }}",
    "{{ big['translate']({120: big}) }}",
    "{{ (1).to_bytes(10**10) }}",
    "{{ ('{0.big}' * 9999).format(n) }}",
    "{{ ('{0[big]}' * 15).format(n) }}",
    "{{ lipsum(10**9) }}",
    "{% include 'pyproject.toml' %}",
    "{% from 'pyproject.toml' import x %}",
]
LOOPING = [
    OFTEN % (OFTEN % ""),
    OFTEN % "{% for j in range(99999) if false %}{% endfor %}",
    "{% macro f(n) %}{% if n %}{% set a = f(n - 1) + f(n - 1) %}{% endif %}"
    "{% endmacro %}{{ f(99) }}",
    "{{ (['a'] * 20000) | selectattr('0.' * 200000 ~ 'x') | list }}",
    "{% set a = range(20000) | list %}{{ range(-99999, 0) | select('in', a) | list }}",
]
GROWING = [
    "{{ 'x' * 10**10 }}",
    "{{ 10**10 * [0] }}",
    "{{ 9 ** (9 ** 12) }}",
    "{% set n.a = 3 %}" + OFTEN % "{% set n.a = n.a * n.a %}",
    OFTEN % "{% set n.a = n.a + n.a %}",
    OFTEN % "{% set n.a = n.a ~ n.a %}",
    OFTEN % "{% set n.a = [n.a, n.a] %}",
    OFTEN % "{% set n.a = {1: n.a, 2: n.a} %}",
    OFTEN % "{% set n.a = namespace(a=n.a, b=big ~ i) %}",
    OFTEN % "{% set n.a %}{{ n.a }}{{ n.a }}{% endset %}",
    OFTEN % "{{ big }}",
    OFTEN % "{{ big ~ i }}",
    OFTEN % "{% set a %}{{ big ~ i }}{% endset %}{% set n.a = namespace(a=n.a, b=a) %}",
    OFTEN % ("x" * 100000),
    "{% macro f(s) %}{{ f(s ~ '') ~ s[1:] }}{% endmacro %}{{ f(big ~ '𝔘') }}",
    "".join(f"{{% set a{i} = big[{i}:] %}}" for i in range(900)),
    "{% macro f() %}{{ varargs }}{% endmacro %}{{ f(" + "big," * 5000 + ") }}",
    "{{ '%9999999999s' % 1 }}",
    "{{ '%% % 9999999999d' % 1 }}",
    "{{ '%((a))9999999999s' % {'(a)': 1} }}",
    "{{ strftime_now('%99999999Y' * 90000) }}",
    "{% set p = 2**61 - 1 %}{{ dict.fromkeys(range(0, p * 100000, p)) | length }}",
    "{{ '%*s' % (10**10, 1) }}",
    "{{ '%.*f' | format(10**9, 1) }}",
    "{{ ('%(a)s' * 9999) % {'a': big} }}",
    "{{ '{:9999999999}'.format(1) }}",
    "{{ '{:{}}'.format(1, '9999999999') }}",
    "{{ big.replace('', big) }}",
    "{{ big | replace('x', big) }}",
    "{{ big.join(big) }}",
    "{{ big | map('upper') | join(big) }}",
    "{{ ([n] * 9999) | join(attribute='big') }}",
    "{{ range(99999) | map(attribute='a', default=big) | join }}",
    "{{ ([n] * 50) | sort(attribute='big,' * 70 ~ 'a') }}",
    "{{ range(9999) | groupby('a', default=big) }}",
    "{{ {}.fromkeys(range(99999), big) }}",
    "{{ 'x'.ljust(10**10) }}",
    "{{ ['x'] | map('center', 10**10) | list }}",
    "{% set a %}" + "{{ big }}" * 99 + "{% endset %}{{ a | list }}",
    "{% filter list %}" + "{{ big }}" * 99 + "{% endfilter %}",
    "{% set f = namespace(__html_format__=big.join) %}{{ (('{:' ~ big ~ '}') | safe).format(f) }}",
    OFTEN % "{% set n.a = namespace(a=n.a, b=big[:29999].split('x')) %}",
    "{{ ('x\n' * 99999) | indent(99999) }}",
    "{{ (['x'] * 9999) | map('indent', big, true) | list }}",
    "{{ [1] | batch(10**10, 0) | list }}",
    "{{ [1] | slice(10**10) | list }}",
    "{{ 1 | round(10**9, 'ceil') }}",
    "{{ [1] | tojson(indent=10**10) }}",
    "{{ ([1] * 9999) | tojson(separators=(big, '')) }}",
    "{{ big.rfind('x' * 99999 ~ 'y' ~ 'x' * 99999) }}",
]
ENDLESS = [
    "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
    OFTEN % "{% set n.a = (n.a,) %}",
    "{{ " + "(" * 9999 + " }}",
]

RUN = """
import json
from atomic.chat.sandbox import Template
for source in json.loads(open(sys.argv[1]).read()):
    try:
        given = {"messages": ["hi"], "tool": {}}
        print(json.dumps(Template(source, float(sys.argv[2])).render(given)[:99]))
    except Exception as error:
        print(json.dumps(f"{type(error).__name__}: {error}"[:200]))
"""


@pytest.mark.parametrize(
    ("sources", "seconds", "causes"),
    [
        (REACHING, 60, ("SecurityError", "UndefinedError", "OverBudget: it is built from")),
        (LOOPING, 0.1, "OverBudget: it runs for more than"),
        (GROWING, 60, "OverBudget: it takes too much memory"),
        (ENDLESS, 60, "RecursionError"),
        (
            ["x" * 2**18, "{{ a }}" * 30000, "".join(f"{{{{ a{i} }}}}" for i in range(1001))],
            60,
            ("OverBudget: it is longer", "OverBudget: it has more"),
        ),
    ],
    ids=["reaching", "looping", "growing", "endless", "large"],
)
def test_hostile_templates(tmp_path, sources, seconds, causes):
    (tmp_path / "sources").write_text(json.dumps([BIG + source for source in sources]))
    lines = capped.python(RUN, tmp_path / "sources", seconds, megabytes=200).splitlines()
    outcomes = zip(sources, map(json.loads, lines), strict=True)
    assert not [(s[:99], outcome) for s, outcome in outcomes if not outcome.startswith(causes)]


@pytest.mark.parametrize(
    "source",
    [
        "{% for m in messages[::-1] if m.role != 'x' %}{{ loop.revindex ~ m ~ none }}{% endfor %}",
        "{{ 'Year 20240101: %s, 99999999' | format('a') }}{{ 'id 123456789 {:3}'.format('a') }}",
        "{% for a, b in messages[0] | dictsort %}{{ '%5s=%r' % (a, b) }}{% else %}-{% endfor %}",
        "{{ messages | map(attribute='content') | select | join(', ') | indent(2, true) }}",
        "{{ '-'.join(messages | map(attribute='role')).replace('-', '+').rstrip('t').center(30) }}",
        "{{ '{} {b:>4}'.format(2 ** 5 - 7 // 2, b=1 / 4) }} {{ 'ab' * 2 }} {{ 1.26 | round(1) }}",
        "{% macro f(a, b=[1]) %}{{ caller(a) ~ b }}{% endmacro %}"
        "{% call(x) f(1) %}{{ x }}{% endcall %}",
        "{% for x in [[1, [2]], 3] recursive %}{{ loop(x) if x is iterable else x }}{% endfor %}",
        "{% filter upper %}{{ missing }}{{ missing | default('d') ~ missing }}{% endfilter %}",
        "{{ (messages | sort(attribute='role') | first).role }} {{ 'y' if [] | select else 'n' }}",
        "{% set n = namespace(s='') %}{% for m in messages * 900 %}{% set n.s = n.s ~ m %}"
        "{% endfor %}{{ n.s }}",
    ],
)
def test_honest_templates_render_as_in_jinja(source):
    messages = [{"role": "user", "content": "a\nb"}, {"role": "assistant", "content": "ş"}]
    plain = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True).from_string(source)
    assert Template(source).render({"messages": messages}) == plain.render(messages=messages)


def test_the_budget_grows_with_the_messages():
    text = "word " * 2_000_000
    template = Template("{% for m in messages %}{{ '<' + m | trim + '>' }}{% endfor %}")
    assert template.render({"messages": [text, text]}) == f"<{text.strip()}>" * 2
