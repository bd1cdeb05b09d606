import json
from random import Random

import pytest

import atomic
from atomic.train import vocabulary
from support import texts, training

TEXT = (
    "Çay 12.50 lira; 7+5=12, naïve café. 日本語のテキスト\n" * 20 + "def f(x):\n    return x\n" * 9
)


@pytest.fixture(scope="module")
def learnt(tmp_path_factory):
    folder = training.run(tmp_path_factory.mktemp("run"), TEXT, steps=1).model.parent
    content = json.loads((folder / "tokenizer.json").read_text())
    return vocabulary.Encoder(content), atomic.load(folder / "model.gguf").tokenizer


def random_texts():
    random = Random(0)
    alphabet = [
        *"0123456789.,  \n\r\t\0aĀāŅņÃ×",
        "<eos>",
        "<think>",
        "<unk>",
        "日本語",
        "😀",
        "٣",
        " lira",
    ]
    for _ in range(300):
        yield "".join(random.choices(alphabet, k=random.randint(0, 30)))
    for _ in range(50):
        yield "".join(
            chr(random.choice([random.randrange(0xD800), random.randrange(0xE000, 0x110000)]))
            for _ in range(20)
        )


def test_any_text_comes_back_and_training_sees_the_engines_ids(learnt):
    encode, tokenizer = learnt
    for text in [
        TEXT,
        "1234567890123.4567890",
        *texts.SAMPLES,
        *texts.shuffled(100),
        *random_texts(),
    ]:
        ids = tokenizer.encode(text)
        assert tokenizer.decode(ids) == text
        assert encode(text) == ids
        assert not {0, 1, 2, 3} & set(ids)


def test_frequent_words_become_one_token(learnt):
    assert [len(learnt[0](word)) for word in (" café", " lira", " return")] == [1, 1, 1]


def test_a_digit_is_one_token_that_knows_its_place(learnt):
    encode = learnt[0]
    assert len(set(encode("7777"))) == 4
    assert encode("12.50") == [*encode("1250")[:2], *encode("."), *encode("1250")[2:]]


def test_the_size_is_a_limit():
    assert len(vocabulary.learn([TEXT], 350)["vocab"]) == 350
    assert len(vocabulary.learn(["ab"], 5000)["vocab"]) == vocabulary.SMALLEST
