"""GBNF, against a listing of each grammar's short texts."""

import re
from itertools import product
from random import Random

import pytest

from atomic.errors import InputError
from atomic.generation import Prompt
from atomic.generation.grammar import Grammar
from support import constraints
from support.constraints import allowed, allows

QUESTION = [{"role": "user", "content": "Hello"}]
LETTERS, LONGEST = "abé", 4
TEXTS = ["".join(each) for size in range(LONGEST + 1) for each in product(LETTERS, repeat=size)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    blueprint = constraints.blueprint(tokens=["</think>"], kind=constraints.USER_DEFINED)
    return constraints.load(blueprint, tmp_path_factory.mktemp("gbnf"))


def compiled(model, gbnf):
    return Grammar(model.tokenizer, Prompt([97]), None, gbnf=gbnf)


def takes(model, gbnf, text):
    return allows(model, compiled(model, gbnf).constraint(), text)


def joined(starts, ends):
    return {a + b for a in starts for b in ends if len(a + b) <= LONGEST}


def random_part(random, depth):
    """Returns some GBNF, and what gives its short texts from those of the rules."""
    kind = random.choice(["text", "class", "rule"] + ["sequence", "choice", "repeat"] * depth)
    if kind == "text":
        text = "".join(random.choices(LETTERS, k=random.randrange(3)))
        return f'"{text}"', lambda _: {text}
    if kind == "class":
        listed, negated = random.sample(LETTERS, random.randint(1, 2)), random.random() < 0.3
        texts = set(LETTERS) - set(listed) if negated else set(listed)
        return f"[{'^' * negated}{''.join(listed)}]", lambda _: texts
    if kind == "rule":
        name = random.choice(["root", "x", "y", "y"])
        return name, lambda rules: rules[name]
    (a, of_a), (b, of_b) = random_part(random, depth - 1), random_part(random, depth - 1)
    if kind == "sequence":
        return f"({a} {b})", lambda rules: joined(of_a(rules), of_b(rules))
    if kind == "choice":
        return f"({a} | {b})", lambda rules: of_a(rules) | of_b(rules)
    counts = {"*": (0, 5), "+": (1, 5), "?": (0, 1), "{2}": (2, 2), "{1,2}": (1, 2), "{2,}": (2, 6)}
    sign, (least, most) = random.choice(list(counts.items()))

    def repeated(rules):
        levels, once = [{""}], of_a(rules)
        for _ in range(most):
            levels.append(joined(levels[-1], once))
        return set().union(*levels[least:])

    return a + sign, repeated


@pytest.mark.parametrize("seeds", [range(50), pytest.param(range(50, 500), marks=pytest.mark.slow)])
def test_a_random_grammar_allows_its_texts_and_no_others(model, seeds):
    for random in map(Random, seeds):
        depths = {"root": 3, "x": 2, "y": 1}
        parts = {name: random_part(random, depth) for name, depth in depths.items()}
        gbnf = "\n".join(f"{name} ::= {text}" for name, (text, _) in parts.items())
        before, texts = None, {name: set() for name in parts}
        while before != texts:
            before, texts = texts, {name: of(texts) for name, (_, of) in parts.items()}
        try:
            grammar = compiled(model, gbnf)
        except InputError as error:
            assert not texts[re.search(r"start the rule '(\w+)'", str(error))[1]], gbnf
            continue
        found = {text for text in TEXTS if allows(model, grammar.constraint(), text)}
        assert found == texts["root"], gbnf


@pytest.mark.parametrize(
    ("gbnf", "good", "bad"),
    [
        ('root ::= word "s" root?\nword ::= [a-z]+', "catsdogs", "cat"),
        ('root ::= "[" (root | "1" | "12") "23" "]"', "[123]", "[12]"),
        (r'root ::= "\x41\u00e9\U0001F600\t\"\\\[" [\]\-]', 'Aé😀\t"\\[-', "A"),
        ("root ::= [a-] [^^] [/.]", "-é/", "-^/"),
        ('root ::= "#" . # a comment', "#\n", "#"),
        ('\ufeff# top\r\n\r\nroot ::=\r\n  "a" |\r\n  ( "b" # c\r\n "c" )\r\n', "bc", "b"),
        ('root ::= A-1 a-1\nA-1 ::= "x"\na-1 ::= | "y"', "x", "xx"),
        ('root ::= "ab"{ 2 , 3 } "c"{0}', "ababab", "ababc"),
        (r"root ::= [\x00-\U0010FFFF]{3000}", "é" * 3000, "é" * 2999),
    ],
    ids=lambda value: value[:12],
)
def test_the_syntax(model, gbnf, good, bad):
    assert takes(model, gbnf, good) and not takes(model, gbnf, bad)


def test_token_rules_match_whole_tokens(model):
    opening, closing = model.tokenizer.encode("<think></think>")
    gbnf = 'root ::= <think> !</think>* </think> <[97,99-100]> "z"'
    constraint = compiled(model, gbnf).constraint()
    assert allowed(model, constraint) == {opening}
    for token in (opening, 120, 256, closing):
        assert token in allowed(model, constraint)
        constraint.accept(token)
    assert allowed(model, constraint) == {97, 99, 100}
    assert re.fullmatch(
        "(?s)<think>.*</think>[acd]z",
        "".join(model.generate("a", grammar=gbnf, seed=0, logit_bias={closing: 5})),
    )
    with pytest.raises(InputError, match="answer alone"):
        model.chat(QUESTION, grammar=gbnf)


def test_replies_follow_the_grammar(model):
    gbnf = 'root ::= ("yes" | "no") ", " [0-9]{2}'
    for seed in range(5):
        answer = model.chat(QUESTION, grammar=gbnf, seed=seed, think_budget=3).text
        plain = "".join(model.generate("a", grammar=gbnf, seed=seed))
        assert all(re.fullmatch(r"(yes|no), \d\d", text) for text in (answer, plain))


@pytest.mark.parametrize(
    ("gbnf", "words"),
    [
        (" ", "GBNF"),
        ('start ::= "a"', "no rule 'root'"),
        ("root ::= other", "no rule 'other'"),
        ('root ::= "a"\nmy_rule ::= "b"', "line 2: expected ::="),
        ('root ::= "a', "expected a character"),
        (r'root ::= "\d"', "known escape"),
        ('root ::= ("a"', r"expected \)"),
        ('root ::= "a"\n  | "b"', "line 2: expected a rule's name"),
        ('root ::= * "a"', "end of the rule"),
        ('root ::= "a"{3,2}', "counts must rise"),
        ("root ::= [z-a]", "backwards"),
        ('root ::= "\ud800"', "no character"),
        (r'root ::= "\U00110000"', "no character"),
        ("root ::= <nothing>", "not one token"),
        ("root ::= <[9999]>", "token ids go up to"),
        ('root ::= "a" x\nx ::= x "b"', "no text can start the rule 'x'"),
        ("root ::= " + "(" * 5000, "too deeply"),
        ('root ::= "a"' + "?" * 5000, "too deeply"),
        ("root ::= r0\n" + "".join(f"r{i} ::= r{i + 1}\n" for i in range(5000)), "too deeply"),
        ("#" * 200_001, "200,000"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_a_faulty_grammar_is_refused_before_the_first_token(model, gbnf, words):
    with pytest.raises(InputError, match=f"^grammar .*{words}"):
        model.generate("a", grammar=gbnf)


def test_a_grammar_is_the_only_constraint(model):
    tool = {"type": "function", "function": {"name": "f"}}
    for other in ({"json_schema": {}}, {"tools": [tool]}):
        with pytest.raises(InputError, match="leave one out"):
            model.chat(QUESTION, grammar='root ::= "a"', **other)
