"""One spelling of a question, however it was typed or pasted."""

import unicodedata

import regex

_LOOKALIKES = str.maketrans(
    {
        **dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2212", "-"),
        **dict.fromkeys("\u2018\u2019\u00b4`", "'"),
        **dict.fromkeys("\u201c\u201d", '"'),
        **dict.fromkeys("\u00d7\u00b7\u22c5\u2715\u2217", "*"),
        **dict.fromkeys("\u00f7\u2044\u2215", "/"),
        # Turkish has two letters i, which capitals and other keyboards confuse.
        **dict(zip("ıİçÇğĞöÖşŞüÜâÂîÎûÛ", "iiccggoossuuaaiiuu", strict=True)),
        "\u066b": ".",
        "\u066c": ",",
    }
)
# NFKC would run these into the digits before them, and make 52 of 5².
_POWER = regex.compile(r"[²³¹\u2070\u2074-\u2079\u207b]+")
_SUBSCRIPT = regex.compile(r"(?<=\d)(?=[\u2080-\u2089])")
_MIXED_FRACTION = regex.compile(r"(?<=\d)(?=[¼½¾\u2150-\u215e])")
_IN_GROUPS = r"(?<![\d.]|\d[{0}]-?)[1-9]\d{{0,2}}(?:[{0}]\d{{3}})+(?!(?:[{0}]-?)?\d)"
_LIST = r"(?:[\[{]|(?<=\p{L})\()-?[\d,]++[\]})]"  # as in [100,200] or max(100,200)
_BY_COMMAS = regex.compile(_LIST + "(*SKIP)(*FAIL)|" + _IN_GROUPS.format(",'"))
# In Turkish a comma is the decimal point.
_TURKISH = regex.compile(r"\b(?:kac\w*|nedir|eder|kadar|arti|eksi|kere|carpi|bolu|hesapla\w*)\b")
_BY_SPACES = regex.compile(_IN_GROUPS.format("\u00a0\u2009\u202f"))
_LOOSE_SPACE = regex.compile(r" (?=[,.?!;:](?: |$)|%(?!\d)|'s\b)|(?<=(?<!\d ?)[$€£]) (?=\d)")
_MISPLACED_SPACE = regex.compile(r" ([,.?!])(?=\p{L})")
_TIGHT_SENTENCE = regex.compile(r"(?<=\p{L}{2}[.,?!]|\d[.,?!](?=\p{L}))(?=[\p{L}\d])")
_BARE_POINT = regex.compile(r"(?<![\w.])(?=\.\d)")
# No script needs so many on one letter, and sorting them takes quadratic time.
_EXCESS_MARKS = regex.compile(r"[\p{M}\uff9e\uff9f]{30}\K[\p{M}\uff9e\uff9f]+")
_MOST_PASSES = 4


def _without_separators(number: regex.Match[str]) -> str:
    return regex.sub(r"\D", "", number[0])


def _respelt(question: str) -> str:
    text = _EXCESS_MARKS.sub("", regex.sub(r"\p{Cf}", "", question))
    text = unicodedata.normalize("NFC", text).replace("i\u0307", "i")  # as `lower` leaves İ
    if " " in text:  # otherwise the other spaces part words, and numbers too
        text = _BY_SPACES.sub(_without_separators, text)
    text = _SUBSCRIPT.sub("_", _POWER.sub(r"^\g<0>", text))
    text = _MIXED_FRACTION.sub(" ", text).translate(_LOOKALIKES)
    text = unicodedata.normalize("NFKC", text).casefold().translate(_LOOKALIKES)
    text = regex.sub(r"[\d--0-9]", lambda digit: str(int(digit[0])), text, flags=regex.V1)
    text = " ".join(text.split())
    if not _TURKISH.search(text):
        text = _BY_COMMAS.sub(_without_separators, text)
    text = _MISPLACED_SPACE.sub(r"\1 ", text)
    text = _TIGHT_SENTENCE.sub(" ", _BARE_POINT.sub("0", _LOOSE_SPACE.sub("", text)))
    return regex.sub(r"(?r)(?:[ .?]|(?<![\d)])!)+$", "", text) or text


def normalized(question: str) -> str:
    """Returns it on one line, in lower case, with plain digits and no closing punctuation."""
    for _ in range(_MOST_PASSES):  # one change can call for another, as the end of "a ;?" does
        question, before = _respelt(question), question
        if question == before:
            break
    return question
