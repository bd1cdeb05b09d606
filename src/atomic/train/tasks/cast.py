"""The people and things of a question: from the lexicon, or made up, so that any word will do."""

import re
from random import Random

from atomic.train.tasks.grammar import Grammar

SLOT = re.compile(r"\{(\$?)(\w+)\}")

_ONSETS = (  # noqa: SIM905
    "b bl br c ch cr d dr f fl g gl gr h j k l m n p pl qu r s sh sn st t th tr v w y z"
).split()
_VOWELS = [*"aaeeiioouu", "ai", "ea", "ee", "oo", "ou", "ia", "y"]
_CODAS = [""] * 12 + "b ck d ff g k l ll m mp n nd ng nt p r rk rt t x zz".split()  # noqa: SIM905
_PRONOUNS = {"women": ("she", "her", "her"), "men": ("he", "him", "his")}
_UNITS = (
    *("kg", "g", "kilograms", "grams", "pounds", "tons"),
    *("litres", "liters", "ml", "gallons", "cups"),
    *("m", "cm", "mm", "km", "meters", "metres", "miles", "feet", "inches", "yards"),
    *("hours", "minutes", "days"),
)


def plural(noun: str) -> str:
    if re.search("(s|x|z|ch|sh)$", noun):
        return noun + "es"
    return noun[:-1] + "ies" if re.search("[^aeiou]y$", noun) else noun + "s"


class Cast:
    def __init__(self, grammar: Grammar, random: Random) -> None:
        self.grammar, self.random = grammar, random
        self.slots: dict[str, str] = {}
        self._taken: set[str] = set()

    def expand(self, rule: str) -> str:
        return self.grammar.expand(rule, self.random)

    def made_up(self) -> str:
        choice = self.random.choice
        syllables = [choice(_ONSETS) + choice(_VOWELS) for _ in range(choice([1, 1, 2, 2, 2, 3]))]
        return "".join(syllables) + choice(_CODAS)

    def fresh(self, rule: str, strange: float = 0.2) -> list[str]:
        """The forms of an entry that this question does not have yet."""
        while True:
            if self.random.random() >= strange:
                forms = self.expand(rule).split(", ")
            elif self.random.random() < 0.5:
                forms = [self.made_up()]
            else:
                forms = [self.expand("common_word")]
            if forms[0].lower() not in self._taken:
                self._taken.add(forms[0].lower())
                return forms

    def noun(self, rule: str, strange: float = 0.2) -> tuple[str, str]:
        forms = self.fresh(rule, strange)
        return forms[0], forms[1] if len(forms) > 1 else plural(forms[0])

    def person(self) -> tuple[str, str, str, str]:
        """A name and its pronouns."""
        rule = self.random.choice(list(_PRONOUNS))
        name = self.fresh(rule)[0]
        return (name[0].upper() + name[1:], *_PRONOUNS[rule])

    def _invent(self, slot: str) -> dict[str, str]:
        random = self.random
        match slot:
            case "name" | "he" | "him" | "his":
                return dict(zip(("name", "he", "him", "his"), self.person(), strict=True))
            case "name2" | "name3":
                return {slot: self.person()[0]}
            case "item" | "items":
                return dict(zip(("item", "items"), self.noun("things"), strict=True))
            case "item2" | "items2":
                return dict(zip(("item2", "items2"), self.noun("things"), strict=True))
            case "box" | "boxes":
                return dict(zip(("box", "boxes"), self.noun("containers", 0.1), strict=True))
            case "unit":
                return {slot: random.choice(_UNITS)}
            case "x" | "y":
                return {slot: str(random.randint(2, random.choice([12, 99])))}
            case "year":
                return {slot: str(random.randint(1850, 2030))}
            case "big":
                return {slot: str(random.randint(10, random.choice([999, 9999])))}
        raise KeyError(slot)

    def __getitem__(self, slot: str) -> str:
        if slot not in self.slots:
            self.slots |= self._invent(slot)
        return self.slots[slot]

    def fill(self, wording: str, **slots: str) -> str:
        text = SLOT.sub(lambda found: slots.get(found[2]) or self[found[2]], wording)
        for one, many in (("item", "items"), ("item2", "items2"), ("box", "boxes")):
            if many in self.slots:
                only_one = rf"(?<![\w.,-])(?<!ty )(1|one) {re.escape(self.slots[many])}\b"
                text = re.sub(only_one, rf"\1 {self.slots[one]}", text)
        return text
