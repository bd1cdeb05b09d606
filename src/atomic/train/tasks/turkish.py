"""Turkish numbers and scratchpads."""

import re
from decimal import Decimal
from random import Random

from atomic.train.tasks.arithmetic import places
from atomic.train.tasks.numbers import Writer

SIGNS = {"+": ("artı",), "-": ("eksi",), "×": ("kere", "çarpı"), "÷": ("bölü",)}

_ONES = ("", "bir", "iki", "üç", "dört", "beş", "altı", "yedi", "sekiz", "dokuz")
_TENS = ("", "on", "yirmi", "otuz", "kırk", "elli", "altmış", "yetmiş", "seksen", "doksan")
_PHRASES = {
    "Work out": "Hesapla:",
    ", so": ", yani",
    "(borrow)": "(ödünç)",
    "below zero": "sıfırın altında",
    "With the point": "Virgülle",
    "move the point": "virgülü kaydır",
    "point": "virgül",
    " is ": " = ",
    "remainder": "kalan",
    "Rounded up": "Yukarı yuvarla",
    "Rounded down": "Aşağı yuvarla",
    "What is left over": "Artan",
    "Reverse": "Ters çevir:",
    "Backwards": "Tersten",
    "Find the smallest": "En küçüğü bul",
    "Find the largest": "En büyüğü bul",
    "Count the even ones": "Çiftleri say",
    "Count the odd ones": "Tekleri say",
    "(keep": "(tut",
    "(yes": "(evet",
    "(no": "(hayır",
    "The terms are": "Terimler:",
    "Each step is": "Her adım",
    "I see no constant step or ratio": "Sabit bir adım ya da oran yok",
    "These numbers do not fit together": "Bu sayılar birbirine uymuyor",
    "I only work with numbers of up to four digits": "En çok dört basamaklı sayılarla çalışırım",
    "I only multiply by numbers of one or two digits": "En çok iki basamaklı sayılarla çarparım",
    "I only divide by 1 to 12 and by tens": "Yalnızca 1 ile 12 arasına ve onluklara bölerim",
    "I cannot go on from a division that is not exact": "Kalanlı bölmeden devam edemem",
    "This is not a kind of question that I learnt": "Bu tür soruları öğrenmedim",
    "This asks who I am": "Kim olduğum soruluyor",
}
_ENGLISH = re.compile("|".join(map(re.escape, sorted(_PHRASES, key=len, reverse=True))))


def translated(text: str) -> str:
    return _ENGLISH.sub(lambda phrase: _PHRASES[phrase[0]], text)


def with_decimal_comma(text: str) -> str:
    return re.sub(r"(?<=\d)\.(?=\d)", ",", text)


def in_words(number: int) -> str:
    """Below a thousand."""
    hundreds, tens, ones = number // 100, number // 10 % 10, number % 10
    words = [_ONES[hundreds] * (hundreds > 1), "yüz" * (hundreds > 0), _TENS[tens], _ONES[ones]]
    return " ".join(filter(None, words)) or "sıfır"


def number_writer(random: Random) -> Writer:
    wordy, comma, grouped = random.random() < 0.14, random.random() < 0.8, random.random() < 0.3

    def write(x: Decimal, found: re.Match[str]) -> str:
        bare = found.string[: found.start()][-1:] in " " and found.string[found.end() :][:1] != "'"
        if places(x):
            return with_decimal_comma(str(x)) if comma else str(x)
        if wordy and bare and x < 200:
            return in_words(int(x))
        return f"{x:,}".replace(",", ".") if grouped else str(x)

    return write
