"""Tells a story with other people and things, and its sentences joined in other ways."""

import re
from functools import cache
from random import Random
from typing import NamedTuple

from atomic.train.tasks.cast import Cast
from atomic.train.tasks.grammar import lines_of
from atomic.train.tasks.problem import Language
from atomic.train.tasks.stories import stories

MEASURES = (
    "(?:kilo|centi|milli)?(?:meter|metre|gram|liter|litre)s|km|kg|cm|mm|ml|miles|yards|feet|inches"
    "|pounds|ounces|tons|gallons|quarts|pints|cups|acres|degrees|dollars|euros|cents"
    "|seconds|minutes|hours|days|weeks|months|years"
)
# Nouns that mean more than a thing to count.
_FIXED = re.compile(
    f"{MEASURES}|times|pairs|dozens|groups|rows|pieces|parts|sides|friends|students|kids|boys|girls"
    "|others|ones|pennies|nickels|dimes|quarters|coins|bills|bucks|hers|ours|yours|this|.*[sui]s"
)
_COUNTED = re.compile(r"\d (?:(?!of |and |to |in )[a-z]+ )??([a-z]{3,}s)\b")
_ASKED = re.compile(r"[Hh]ow many (?:[a-z]+ )??([a-z]{3,}s)\b[^.]*$")
_CAPITALIZED = re.compile(r"\b[A-ZÇİÖŞÜ][a-zçğıöşü]{2,}\b")
_NOT_A_NAME = re.compile(
    r"\w+day|Mrs?|Miss|January|February|March|April|May|June|July|August|\w+ber|How|What|Then"
)
_COUNTS = re.compile(
    r"(?i)\d|\b(some|twice|half|dozen|double|triple|third|quarter|two|three|than|equal|each|every)"
)
_SENTENCE_END = re.compile(r"(?<!Mr\.)(?<!Ms\.)(?<!Dr\.)(?<!Mrs\.)(?<=[.!?]) +(?=[A-Z\d])")


class _Stock(NamedTuple):
    """What the English training stories are made of."""

    common: frozenset[str]  # words that occur in lower case
    names: list[str]
    nouns: list[str]
    scenes: list[str]  # first sentences without a quantity
    facts: list[str]  # and with one


@cache
def _stock() -> _Stock:
    wordings = [story.wording for story in stories("en", "train", answered=True)]
    whole = " ".join(wordings)
    common = frozenset(re.findall(r"\b[a-zçğıöşü]+\b", whole))
    names = {name for name in _CAPITALIZED.findall(whole) if _is_name(name, common)}
    nouns = {noun for noun in _COUNTED.findall(whole) if not _FIXED.fullmatch(noun)}
    firsts = sorted({_SENTENCE_END.split(wording)[0] for wording in wordings})
    plain = [first for first in firsts if re.fullmatch(r"[\w ,'$]+\.", first)]
    scenes = [first for first in plain if not _COUNTS.search(first)]
    facts = [first for first in plain if len(re.findall(r"\d+", first)) == 1]
    return _Stock(common, sorted(names), sorted(nouns), scenes, facts)


def _is_name(word: str, common: frozenset[str]) -> bool:
    return word.lower() not in common and not _NOT_A_NAME.fullmatch(word)


@cache
def _listed(rule: str) -> frozenset[str]:
    return frozenset(line.split(", ")[0] for line in lines_of(rule))


def _replaced(text: str, words: dict[str, str]) -> str:
    return re.sub(r"\w+", lambda word: words.get(word[0], word[0]), text)


def with_other_names(text: str, cast: Cast, language: Language) -> str:
    random, stock, others = cast.random, _stock(), dict[str, str]()
    for name in dict.fromkeys(_CAPITALIZED.findall(text)):
        rules = ["tr_names"] if language == "tr" else ["women", "men"]
        if rule := next((rule for rule in rules if name in _listed(rule)), None):
            other = cast.fresh(rule, 0.3)[0].title()
        elif language == "en" and _is_name(name, stock.common):
            other = random.choice(stock.names) if random.random() < 0.8 else cast.made_up().title()
        else:
            continue
        if other not in text and other not in others.values():
            others[name] = other
    return _replaced(text, others)


def _singular(noun: str) -> str:
    return re.sub(r"(?<=[sxz])es$|(?<=[cs]h)es$|s$", "", re.sub("(?<=..[^k])ies$", "y", noun))


def _with_other_things(text: str, cast: Cast) -> str:
    """Not where the question names a class, or a part, of the things that are counted."""
    random, others = cast.random, dict[str, str]()
    counted = dict.fromkeys(_COUNTED.findall(text))
    if not (asked := _ASKED.search(text)) or asked[1] in counted:
        for noun in counted:
            if _FIXED.fullmatch(noun) or random.random() < 0.25:
                continue
            if _singular(noun) in _listed("containers") and random.random() < 0.7:
                one, many = cast.noun("containers", 0)
            elif random.random() < 0.5:
                one, many = cast.noun("things", 0.4)
            else:
                one = _singular(many := random.choice(_stock().nouns))
            if one not in text and many not in text and many not in others.values():
                others |= {_singular(noun): one, noun: many}
    return _replaced(text, others)


def _with_other_turkish_things(text: str, cast: Cast) -> str:
    """Suffixes stay as they were, in or out of harmony with the new stem."""
    for noun in dict.fromkeys(re.findall(r"\d (?:tane )?(\w{4,})", text)):
        softens = noun[-1] in "pçtk" and re.search(rf"\b{noun[:-1]}[bcdğg]", text)
        if softens or noun not in _listed("tr_things"):
            continue
        if (other := cast.fresh("tr_things", 0.15)[0]) not in text:
            text = re.sub(rf"(?i)\b{noun}", other, text)
    return text


def _rejoined(text: str, random: Random) -> str:
    *facts, question = _SENTENCE_END.split(text)
    how = random.random()
    if split := re.fullmatch(r"If ([^,]+), ((?:how|what) [^,]+)\?", question):
        if how < 0.25:
            question = f"{split[1]}. {split[2]}?"
        elif how < 0.33:
            question = f"{split[2]} if {split[1]}?"
    elif (
        how < 0.18
        and re.fullmatch(r"(?!.* if )(How|What) [^,]+\?", question)
        and re.match(r"(?!If|Then).*\d", "".join(facts[-1:]))
    ):
        fact = facts.pop().rstrip(".!")
        question = f"If {fact}, {question}" if how < 0.13 else f"{question[:-1]} if {fact}?"
    return " ".join([*facts, question])


def retold(text: str, cast: Cast, language: Language) -> str:
    """Keeps the quantities, and may add one that plays no part."""
    random = cast.random
    text = " ".join(text.split())
    if language == "tr":
        text = _with_other_turkish_things(text, cast) if random.random() < 0.6 else text
        return with_other_names(text, cast, language)
    if random.random() < 0.55:
        text = _with_other_things(text, cast)
    text, stock = _rejoined(text, random), _stock()
    if (how := random.random()) < 0.1:
        text = f"{random.choice(stock.scenes)} {text}"
    elif how < 0.14:
        fact = random.choice(stock.facts)
        words = re.findall(r"\d+|[a-z]{3,}(?=s\b)|[A-Z]\w+|\$", fact)
        if not any(word in text for word in words):
            text = f"{fact} {text}"
    return with_other_names(text, cast, language) if random.random() < 0.85 else text


def with_other_money(text: str, answer: str, random: Random) -> tuple[str, str]:
    if (how := random.random()) < 0.15:
        return re.sub(r"\$(\d+(?:\.\d+)?)(?! bill)", r"\1 dollars", text), answer
    if how < 0.25 and "$" in text and not re.search("dollar|cent|dime|quarter|nickel", text):
        symbol = random.choice("€£")
        return text.replace("$", symbol), answer.replace("$", symbol)
    return text, answer
