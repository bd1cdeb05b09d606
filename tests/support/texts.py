"""Text that tokenizers get wrong."""

import random

SAMPLES = [
    "Hello, world! It's what they'd've wanted; I'LL say it's DON'T.",
    "def f(x):\n\tif x >= 10:\n        return {'a': [x**2, 0xFF]}  # done\r\n\r\n",
    "1234567890 3.14159 1,000,000 2026-12-25 v2b x² ½ ٣٤٥",
    "a  b   c        d \t \n \n\n\n   trailing   ",
    "   leading\u00a0and\u2003odd spaces",
    "👍 👨‍👩‍👧‍👦 🇹🇷 ❤️ ok👍🏽ok",
    "今天天气很好，我们去公园散步吧。人工智能123。",
    "İstanbul'da ılık bir gün; ÇĞİÖŞÜ çğıöşü, Diyarbakır’a gidiyoruz.",
    "e\u0301 \u00e9 \x00 \x7f \ufeff",
    " ",
    "",
]


def shuffled(count, seed=0):
    """Seeded strings cut from the samples at random."""
    rng, text = random.Random(seed), "".join(SAMPLES)
    for _ in range(count):
        starts = rng.choices(range(len(text)), k=rng.randint(1, 8))
        yield "".join(text[start : start + rng.randint(1, 9)] for start in starts)
