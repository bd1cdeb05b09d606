"""Puzzles. The scratchpad quotes each term, gives it a letter, and reasons on the letters."""

import re
from functools import cache
from itertools import permutations, product
from typing import NamedTuple

from atomic.train.tasks.cast import Cast
from atomic.train.tasks.problem import QUOTE_END, QUOTE_START, Problem

YES, NO, UNKNOWN = VERDICTS = "Yes", "No", "Cannot tell"

_SO = {YES: "yes", NO: "no", UNKNOWN: "unknown"}
_TERM = re.compile(r"\{([pq])(_one|_asked)?\}")


def _verdict(outcomes: set[bool]) -> str:
    """From what a claim is in every case that the premises allow."""
    return UNKNOWN if len(outcomes) > 1 else YES if True in outcomes else NO


class _Puzzle:
    def __init__(self, cast: Cast) -> None:
        self.cast = cast
        self.steps: list[str] = []
        self._wordings: list[str] = []
        self._sentences: list[str] = []
        self._quotes = 0
        self.letters: dict[object, str] = {}

    def say(self, rule: str, **slots: str) -> dict[str, str]:
        """Adds a sentence. Gives the reply's references to its terms, p and q."""
        wording, quotes = self.cast.expand(rule), {}

        def quote(term: re.Match[str]) -> str:
            quotes[term[1]] = f"{{{self._quotes}}}"
            self._quotes += 1
            return QUOTE_START + slots[term[0][1:-1]] + QUOTE_END

        sentence = self.cast.fill(_TERM.sub(quote, wording), **slots)
        self._wordings.append(wording)
        # An adjective comes marked with "~", which takes the article before it away.
        self._sentences.append(re.sub(rf"(?:\b[Aa]n? )?({QUOTE_START})~", r"\1", sentence))
        return quotes

    def letter(self, term: object) -> str:
        return self.letters.setdefault(term, "ABCD"[len(self.letters) % 4])

    def finish(self, last_step: str, answer: str, terms: list[str]) -> Problem:
        wording, text = " ".join(self._wordings), " ".join(self._sentences)
        return Problem(wording, text, [*self.steps, last_step], answer, tuple(sorted(terms)))

    def conclude(self, found: str, asked: str, verdict: str, terms: list[str]) -> Problem:
        """Sets what is known beside what is asked, so the verdict needs only the last words."""
        return self.finish(f"Known: {found}, asked: {asked}, so {_SO[verdict]}", verdict, terms)


def _compared_terms(cast: Cast, count: int) -> list[str]:
    style = cast.random.random()
    if style < 0.06:
        return cast.random.sample(cast.random.choice(["ABCD", "WXYZ", "PQRS"]), count)
    if style < 0.16:
        return [f"the {cast.noun('things')[0]}" for _ in range(count)]
    if style < 0.22:
        noun = cast.noun("things")[0]
        return [f"the {cast.fresh('adjectives')[0]} {noun}" for _ in range(count)]
    return [cast.person()[0] for _ in range(count)]


def comparison(cast: Cast) -> Problem:
    random, puzzle = cast.random, _Puzzle(cast)
    words = cast.expand("scales").split(", ")
    scale = {">": words[:3], "<": words[3:]}
    usual, mixed = random.choice(">><"), random.choice([0, 0, 0.5])

    def direction() -> tuple[str, dict[str, str]]:
        sign = usual if random.random() >= mixed else "<>"[usual == "<"]
        return sign, dict(zip(("plain", "er", "est"), scale[sign], strict=True))

    asks = random.choices(["ask_compared", "ask_extreme", "ask_which"], [62, 30, 8])[0]
    undecided = random.random() < (0.33 if asks == "ask_compared" else 0.15)
    count = 3 if undecided or random.random() < 0.88 else 4
    terms = _compared_terms(cast, count)
    facts = [(index, index + 1) for index in range(count - 1)]  # (greater, lesser)
    if undecided:
        facts = random.choice([[(0, 1), (0, 2)], [(0, 2), (1, 2)]])
    if random.random() < 0.4:
        random.shuffle(facts)
    elif usual == "<":
        facts.reverse()

    def state(rule: str, p: int, q: int, sign: str, slots: dict[str, str], between: str) -> str:
        quotes = puzzle.say(rule, p=terms[p], q=terms[q], **slots)
        if list(quotes) == ["q", "p"]:
            p, q, between = q, p, between.translate(str.maketrans("<>", "><"))
        first, second = quotes.values()
        return f"{first} ({puzzle.letter(p)}) {between} {second} ({puzzle.letter(q)})"

    for fact in facts:
        sign, slots = direction()
        p, q = fact if sign == ">" else fact[::-1]
        puzzle.steps.append("Given: " + state("compared", p, q, sign, slots, sign))
    orders = [
        o for o in permutations(range(count)) if all(o.index(a) < o.index(b) for a, b in facts)
    ]
    known = " or ".join(sorted(" > ".join(map(puzzle.letter, order)) for order in orders))

    puzzle.steps.append(f"The order is {known}")

    mixed = max(mixed, 0.4)
    sign, slots = direction()
    orders = [order if sign == ">" else order[::-1] for order in orders]
    p, q = random.sample(range(count), 2)
    if random.random() < 0.85:  # the pair that no fact compares
        p, q = random.sample([t for t in range(count) if sum(t in f for f in facts) == 1], 2)
    if asks == "ask_compared":
        puzzle.steps.append("Asked: " + state(asks, p, q, sign, slots, sign))
        verdict = _verdict({order.index(p) < order.index(q) for order in orders})
        left, asked, right = re.findall(r"(?<=\()[A-D](?=\))|[<>]", puzzle.steps[-1])
        found = {YES: asked, NO: "<>"[asked == "<"], UNKNOWN: "?"}[verdict]
        return puzzle.conclude(f"{left} {found} {right}", f"{left} {asked} {right}", verdict, terms)

    end = {">": "greatest", "<": "least"}[sign]
    if asks == "ask_which":
        puzzle.steps.append(f"Asked: the {end} of " + state(asks, p, q, sign, slots, "and"))
        winners = {min(p, q, key=order.index) for order in orders}
    else:
        puzzle.say(asks, **slots)
        puzzle.steps.append(f"Asked: the {end}")
        winners = {order[0] for order in orders}
    if len(winners) > 1:
        return puzzle.finish("That is left open", UNKNOWN, terms)
    letter = puzzle.letter(winners.pop())
    quote = re.findall(rf"(\{{\d+\}}) \({letter}\)", " ".join(puzzle.steps))[0]
    return puzzle.finish(f"That is {letter}, {quote}", f" {quote}", terms)


class _Clause(NamedTuple):
    subject: str
    pronoun: str  # or the subject again
    verb: tuple[str, ...]  # base, third person, past, -ing; none for "to be"
    rest: str

    def text(self, true: bool, tense: str, asked: bool = False, brief: bool = False) -> str:
        subject = self.pronoun if brief else self.subject
        person = {"I": 0, "you": 1, "we": 1}.get(subject, 2)
        be = (("am", "are", "is"), ("was", "were", "was"))[tense == "past"][person]
        if tense == "future":
            helper, main = "will", self.verb[0] if self.verb else "be"
        elif not self.verb or tense == "ongoing":
            helper, main = be, self.verb[3] if self.verb else ""
        elif true and not asked:
            helper, main = "", self.verb[2 if tense == "past" else person // 2]
        else:
            helper, main = "did" if tense == "past" else ("do", "does")[person // 2], self.verb[0]
        start = [helper, subject] if asked else [subject, helper]
        return " ".join(filter(None, [*start, "not" * (not true), main, self.rest]))


def _clause(cast: Cast, shared: _Clause | None) -> _Clause:
    random, style = cast.random, cast.random.random()
    if shared and shared.subject != "it" and random.random() < 0.4:
        subject, pronoun = shared.subject, shared.pronoun
    elif style < 0.1 and not shared:
        base, *forms = cast.fresh("weather", 0)
        return _Clause("it", "it", (base, *forms[:3]), " ".join(forms[3:]))
    elif style < 0.35:
        subject, pronoun = cast.person()[:2]
    elif style < 0.45:
        subject = pronoun = random.choice(["I", "you", "we"])
    else:
        made_up = random.random() < 0.3
        subject = f"the {cast.noun('things', 0.5)[0]}" if made_up else cast.fresh("subjects", 0)[0]
        pronoun = "it"
    if (style := random.random()) < 0.35:
        return _Clause(subject, pronoun, (), cast.fresh("adjectives")[0])
    if style < 0.42:
        return _Clause(subject, pronoun, (), f"a {cast.noun('classes')[0]}")
    if style < 0.52:
        stem = cast.fresh("common_word", 0.5)[0]
        return _Clause(subject, pronoun, (stem, stem + "s", stem + "ed", stem + "ing"), "")
    forms = cast.fresh("actions", 0)
    return _Clause(subject, pronoun, tuple(forms[:4]), " ".join(forms[4:]))


def _contracted(text: str) -> str:
    return re.sub(r"\b(is|are|was|were|do|does|did) not", r"\1n't", text).replace(
        "will not", "won't"
    )


def conditional(cast: Cast, about: int) -> Problem:
    """The fact is `about` the condition (0: modus ponens) or the consequence (1: modus tollens)."""
    random, puzzle = cast.random, _Puzzle(cast)
    clauses = [first := _clause(cast, None), _clause(cast, first)]
    same = clauses[0].subject == clauses[1].subject
    wanted = random.choice(VERDICTS)
    while True:
        rule = [random.random() < 0.9, random.random() < (0.4 if wanted == NO else 0.8)]
        fact, claim = random.random() < 0.5, random.random() < 0.85
        if about == 1 and wanted == YES and random.random() < 0.4:
            rule[0] = False
        follows = (fact == rule[about]) == (about == 0)
        known = rule[1] if about == 0 else not rule[0]
        if wanted == (_verdict({claim == known}) if follows else UNKNOWN):
            break
    contract = _contracted if random.random() < 0.25 else str

    def text(index: int, true: bool, tense: str, asked: bool = False, brief: bool = False) -> str:
        return contract(clauses[index].text(true, tense, asked, same and brief))

    def literal(index: int, true: bool) -> str:
        return "not " * (not true) + "AB"[index]

    tense = random.choices(["present", "past", "ongoing"], [5, 3, 2])[0]
    later = "future" if random.random() < 0.25 else "present"
    notes = {}

    def state_rule() -> None:
        condition = text(0, rule[0], "ongoing" if random.random() < 0.08 else "present")
        consequence = text(1, rule[1], later, brief=random.random() < 0.7)
        notes.update(puzzle.say("conditional", p=condition, q=consequence))

    def state_fact() -> None:
        notes["fact"] = puzzle.say("fact", p=text(about, fact, tense))["p"]

    for state in (state_rule, state_fact)[:: 1 if random.random() < 0.88 else -1]:
        state()
    puzzle.steps += [
        f"If {notes['p']} ({literal(0, rule[0])}) then {notes['q']} ({literal(1, rule[1])})",
        f"Given: {notes['fact']} ({literal(about, fact)})",
    ]
    terms, other = [" ".join([c.subject, *c.verb[:1], c.rest]) for c in clauses], 1 - about
    found = literal(other, known) if follows else "nothing"
    result = f"The rule has {literal(about, rule[about])}, so {found} follows"
    if random.random() < 0.08 and (about == 0 or rule[0]):
        puzzle.say("ask_conclusion")
        conclusion = f" {notes['q']}" if about == 0 else f"It is false that {notes['p']}"
        return puzzle.finish(result, conclusion if follows else UNKNOWN, terms)
    tense = random.choice([tense, tense, "present", later if about == 0 else "past"])
    brief = random.random() < 0.4
    asked = puzzle.say(
        "ask_fact",
        p=text(other, claim, tense, brief=brief),
        p_asked=text(other, claim, tense, True, brief),
    )
    puzzle.steps += [result, f"Asked: {asked['p']} ({literal(other, claim)})"]
    return puzzle.conclude(found, literal(other, claim), wanted, terms)


_Claim = tuple[str, int, int]  # "all", "no" or "some"; the subject; the predicate


def _holds(claim: _Claim, world: tuple[int, ...]) -> bool:
    """A world lists the kinds of member that exist, each a bit mask of its classes."""
    quantifier, p, q = claim
    members = [bool(member >> q & 1) for member in world if member >> p & 1]
    return {"all": all(members), "no": not any(members), "some": any(members)}[quantifier]


@cache
def verdict_on(premises: tuple[_Claim, ...], claim: _Claim, individual: bool) -> str:
    """No class is empty. With `individual`, class 0 has exactly one member."""
    outcomes = set()
    for present in product([False, True], repeat=7):
        world = tuple(mask for mask, here in enumerate(present, 1) if here)
        sizes = [sum(member >> term & 1 for member in world) for term in range(3)]
        possible = all(sizes) and (sizes[0] == 1 or not individual)
        if possible and all(_holds(premise, world) for premise in premises):
            outcomes.add(_holds(claim, world))
    return _verdict(outcomes)


def syllogism(cast: Cast) -> Problem:
    """Term 1 links the premises; the question is about terms 0 and 2."""
    random, puzzle = cast.random, _Puzzle(cast)
    individual, wanted = random.random() < 0.5, random.choice(VERDICTS)

    def claim(quantifiers: list[str], p: int, q: int, turned: float) -> _Claim:
        turn = random.random() < turned and not (individual and p == 0)
        return (random.choice(quantifiers), q, p) if turn else (random.choice(quantifiers), p, q)

    while True:
        minor = claim(["all"] * 5 + ["no"] + ["some"] * 2 * (not individual), 0, 1, 0.1)
        major = claim(["all", "all", "all", "no", "no", "some"], 1, 2, 0.3)
        question = claim(["all"] if individual else ["all", "all", "some"], 0, 2, 0.12)
        if verdict_on((minor, major), question, individual) == wanted:
            break
    forms = [cast.noun("classes", 0.3) for _ in range(3)]
    if individual:
        name = cast.person()[0] if random.random() < 0.6 else cast.expand("individuals")
        forms[0] = (name, name)
    if 2 not in (major[1], question[1]) and random.random() < 0.35:
        adjective = "~" + cast.fresh("adjectives")[0]
        forms[2] = (adjective, adjective)

    def state(claim: _Claim, asked: bool) -> str:
        quantifier, p, q = claim
        if single := individual and p == 0:
            rule = "ask_is_a" if asked else "is_a" if quantifier == "all" else "is_not_a"
        else:
            rule = f"ask_{quantifier}" if asked else f"{quantifier.replace('no', 'none')}_are"
        said = puzzle.say(rule, p=forms[p][1], p_one=forms[p][0], q=forms[q][1], q_one=forms[q][0])
        subject, predicate = (f"{said[s]} ({puzzle.letter(t)})" for s, t in (("p", p), ("q", q)))
        if single:
            return f"{subject} is{' not' * (quantifier == 'no')} {predicate}"
        return f"{quantifier} {subject} are {predicate}"

    premises = (
        [major, minor] if random.random() < (0.75 if individual else 0.25) else [minor, major]
    )
    puzzle.steps += [f"Given: {state(premise, False)}" for premise in premises]
    puzzle.steps.append(f"Asked: {state(question, True)}")

    def brief(claim: _Claim) -> str:
        return f"{claim[0]} {puzzle.letter(claim[1])} are {puzzle.letter(claim[2])}"

    puzzle.steps.append(f"In short, {' and '.join(map(brief, premises))}")
    _, p, q = question
    verdicts = {k: verdict_on((minor, major), (k, p, q), individual) for k in ("all", "no", "some")}
    link = next((k for k, verdict in verdicts.items() if verdict == YES), "")
    link = link or ("not all" if verdicts["all"] == NO else "")
    found = brief((link, p, q)) if link else "nothing"
    return puzzle.conclude(found, question[0], wanted, [one for one, _ in forms])
