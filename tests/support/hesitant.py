"""A model in the bundled one's format that answers "tom", with a confidence set by the question."""

import math

import numpy as np

from support import constraints, tiny

SURE, UNSURE, RAMBLING = "ARE you\u00a0sure？", "１,000 Maybe.", "Ramble"
CONFIDENCE = 0.6  # after UNSURE
THRESHOLD = 0.75
# The model sees only the last token, so white space tells it the question, once that is normalized.
_TEMPLATE = (
    "{% set question = messages[-1].content %}{{ question }}<think>"
    "{{ {'are you sure': ' ', '1000 maybe': '\\t', 'ramble': '\\r'}.get(question, '\\n') }}"
)


def write(path, **keys):
    """A key that is None is left out."""
    model = constraints.blueprint(_TEMPLATE, ["</think>", "<answer>", "</answer>"])
    keys = {"atomic.normalizes_questions": True, "general.sampling.decline_below": THRESHOLD} | keys
    model.keys |= {key: value for key, value in keys.items() if value is not None}
    model.keys["general.sampling.temp"] = 0.0
    token = model.keys["tokenizer.ggml.tokens"].index
    closing, end = token("</think>"), token("<|im_end|>")
    script = [*b" a", closing, token("<answer>"), *b"tom", token("</answer>"), end]
    tiny.scripted(model, script)
    table, output = model.tensors["token_embd.weight"], model.tensors["output.weight"]
    odds = math.log(CONFIDENCE / (1 - CONFIDENCE)) / math.sqrt(table.shape[1])
    more = {"\t": {ord("a"): 5 + odds, ord("b"): 5}, "b": {closing: 10}}
    more |= {"\r": {ord("c"): 10}, "c": {end: 10}}
    for channel, (letter, logits) in enumerate(more.items(), len(script)):
        table[ord(letter), channel] = 1
        output[list(logits), channel] = np.array(list(logits.values()))
    return model.write(path)
