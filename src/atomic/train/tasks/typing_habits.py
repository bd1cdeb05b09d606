"""Turns a tidy question into what someone might type."""

import re
from random import Random

from atomic.train.tasks.cast import Cast
from atomic.train.tasks.problem import QUOTE_END, QUOTE_START, Language

_SENTENCE_START = re.compile(rf"(^|(?<!\.\.)[.?!] )({QUOTE_START}?)([a-z])")
_ARTICLE = re.compile(rf"\b([Aa]) (?={QUOTE_START}?(?!eu|uni|use|one|and |or |is |than )[aeiou])")
_BETWEEN_SENTENCES = re.compile(r"(?<=[^.]\.) (?=\D)")
_QUOTED = re.compile(f"({QUOTE_START}.*?{QUOTE_END})")
_NUMBER_WORD = re.compile(
    "zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|teen|ty|hundred|illion"
)
# Without these a question would have another answer, or none.
_VITAL = re.compile(
    r"(no|not|none|all|some|every|any|if|even|odd|plus|minus|times|over|divided|multiplied|x|cents"
    r"|dozen|pair|week|month|year|day|hour|minute|third|quarter|triple|than"
    r"|more|less|fewer|half|twice|double|average|mean|sum|area|perimeter|least|m..imum|\w+e(r|st))"
)


def _tidy(text: str) -> str:
    text = re.sub(r" (?=[,.?!](\s|$))", "", " ".join(text.split()))
    text = _ARTICLE.sub(r"\1n ", text)
    return _SENTENCE_START.sub(lambda start: start[1] + start[2] + start[3].upper(), text)


def _misspelt(word: str, random: Random) -> str:
    at = random.randrange(1, len(word) - 1)
    swapped = word[:at] + word[at + 1] + word[at] + word[at + 2 :]
    return random.choice([swapped, word[:at] + word[at + 1 :], word[:at] + word[at - 1 :]])


def _damaged(text: str, cast: Cast, rate: float) -> str:
    """Loses, replaces and adds words, so that the model leans on no single one."""
    random = cast.random

    def damage(found: re.Match[str]) -> str:
        word = found[0]
        if random.random() >= rate or _NUMBER_WORD.search(word) or _VITAL.fullmatch(word.lower()):
            return word
        if (how := random.random()) < 0.2:
            return ""
        if how < 0.4:
            return _misspelt(word, random) if len(word) > 3 else word
        if how < 0.55:
            return f"{cast.expand('filler')} {word}"
        other = cast.made_up() if random.random() < 0.3 else cast.expand("common_word")
        return f"{other} {word}" if how < 0.7 else other

    parts = _QUOTED.split(text)
    parts[::2] = [re.sub(r"(?<!\d )(?<!\S)[A-Za-z]+(?![\w/'-])", damage, p) for p in parts[::2]]
    return " ".join("".join(parts).split()) or text


def typed(text: str, cast: Cast, damage: bool, language: Language) -> str:
    random, english = cast.random, language == "en"
    if english and random.random() < 0.05 and "." in text.rstrip("."):
        sentences = _BETWEEN_SENTENCES.split(text)
        sentences.insert(random.randrange(len(sentences)), cast.fill(cast.expand("aside")))
        text = " ".join(sentences)
    if english and random.random() < 0.05:
        text = f"{cast.fill(cast.expand('opening'))} {text}"
    if english and random.random() < 0.04:
        text = f"{text} {cast.fill(cast.expand('closing'))}"
    text = _tidy(text)
    if english and damage and random.random() < 0.15:
        text = _damaged(text, cast, random.choice([0.05, 0.1, 0.15]))
    if random.random() < 0.08:
        text = re.sub(r"\b(Wh|wh|It|it|That|that)(at|o|) is\b(?=\s\S)", r"\1\2's", text)
    casual = random.random() < 0.3
    if casual and random.random() < 0.4:
        joint = random.choice([",", ",", "", " and" * english])
        text = re.sub(r"(?<=[^.])\.(?= \D)", joint, text)
    if casual and random.random() < 0.3:
        text = text.replace("'", "")
    if random.random() < (0.75 if casual else 0.06):
        text = text.rstrip("?.") or text
    return text.lower() if casual else text
