from random import Random

import pytest

import atomic
from atomic.bench import _recall
from atomic.train import _mqar
from support import training

IDS = list(range(len(_mqar.TOKENS)))


@pytest.mark.parametrize("gap", [0, _mqar.FAR])
def test_each_key_is_asked_once_past_the_gap(gap):
    ids, scored = _mqar.sequence(IDS, Random(0), 64, 512, gap)
    table = dict(zip(ids[:128:2], ids[1:128:2], strict=True))
    assert (len(ids), len(table), len(scored)) == (512 + gap, 64, 64)
    assert min(scored) > 128 + gap
    assert {ids[position - 1]: ids[position] for position in scored} == table
    assert sum(token >= 2 * _mqar.SYMBOLS for token in ids) == len(ids) - 256


def test_scoring_tells_recall_from_guessing():
    def look_up(sample):
        return [sample.ids[sample.ids.index(sample.ids[at - 1]) + 1] for at in sample.scored]

    assert _recall._recall(look_up, IDS, 2) == {"near": 1, "far": 1}
    assert _recall._recall(lambda sample: [sample.ids[1]] * 64, IDS, 2)["near"] < 0.1


def test_a_model_without_the_tasks_tokens_is_refused(tmp_path):
    with pytest.raises(atomic.InputError, match="--recipe mqar"):
        _recall.of_model(atomic.load(training.run(tmp_path, steps=1).model), 1)
