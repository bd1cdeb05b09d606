"""Whole chats through each family's published template, with a model that is told what to say."""

from pathlib import Path
from typing import NamedTuple

import pytest
from huggingface_hub import hf_hub_download

import atomic
from atomic import Reply, ToolCall
from support import constraints, templates
from support.chats import user

pytestmark = pytest.mark.published

HERMES = '<tool_call>\n{"name": "weather", "arguments": {"city": "Paris"}}\n</tool_call>'
XML = (
    "<tool_call>\n<function=weather>\n<parameter=city>\nParis\n</parameter>\n</function>\n"
    "</tool_call>"
)
CHATML = "</think> <tool_call> </tool_call>"


class Family(NamedTuple):
    """Each text is as the model writes it."""

    tokens: str
    opening: str  # of the scratchpad, unless the prompt has it
    closing: str
    call: str
    end: str = "<|im_end|>"
    end_of_calls: str = ""
    answer: str = ""  # before it
    text: str = "{}"  # before a call
    keeps_thought: bool = False  # beside a call, in the next prompt


FAMILIES = {
    "google-gemma-4-31B-it": Family(
        '<|turn> <turn|> <|channel> <channel|> <|tool_call> <tool_call|> <|"|> <|tool_response>'
        " <tool_response|>",
        *("<|channel>thought\n", "<channel|>"),
        '<|tool_call>call:weather{city:<|"|>Paris<|"|>}<tool_call|>',
        *("<turn|>", "<|tool_response>"),
        keeps_thought=True,
    ),
    "openai-gpt-oss-120b": Family(
        "<|start|> <|channel|> <|constrain|> <|message|> <|end|> <|call|> <|return|>",
        *("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
        '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city":"Paris"}',
        *("<|return|>", "<|call|>", "<|channel|>final<|message|>"),
        "<|channel|>commentary<|message|>{}<|end|><|start|>assistant",
        keeps_thought=True,
    ),
    "LFM3": Family(CHATML, "", "</think>", XML, keeps_thought=True),
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": Family(
        CHATML, "", "\n</think>\n", XML + "\n", keeps_thought=True
    ),
    "NVIDIA-Nemotron-Nano-v2": Family(
        "<SPECIAL_10> <SPECIAL_11> </think>",
        *("", "\n</think>\n\n"),
        '<TOOLCALL>[{"name": "weather", "arguments": {"city": "Paris"}}]</TOOLCALL>\n',
    ),
    "HuggingFaceTB/SmolLM3-3B": Family(CHATML, "<think>\n", "\n</think>\n", HERMES),
    "HuggingFaceTB-SmolLM3-3B": Family(CHATML, "<think>\n", "\n</think>\n", HERMES),
    "mistralai-Ministral-3-14B-Reasoning-2512": Family(
        "[THINK] [/THINK] [TOOL_CALLS] [ARGS]",
        *("[THINK]", "[/THINK]", '[TOOL_CALLS]weather[ARGS]{"city": "Paris"}'),
    ),
}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
UNIT = {"enum": [1, 2], "type": "integer", "default": 1}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Tells.", "parameters": schema}}
    for name, schema in (("weather", CITY), ("other", {"properties": {"unit": UNIT}}))
]
QUESTION = [{"role": "system", "content": "Be brief."}, user("Weather?")]


@pytest.fixture(scope="module", params=FAMILIES)
def loaded(request, tmp_path_factory):
    family = FAMILIES[name := request.param]
    if "/" in name:
        source = Path(hf_hub_download(name, "chat_template.jinja")).read_text("utf-8")
    else:
        source = templates.sources()[name]
    blueprint = constraints.blueprint(source, family.tokens.split())
    return constraints.load(blueprint, tmp_path_factory.mktemp("m")), family


@pytest.fixture
def chat(loaded, monkeypatch):
    """Gives the reply in which the model says all of `text`, streamed or not, and its prompt."""
    model, _ = loaded

    def run(text, messages=QUESTION, **options):
        left = constraints.script(monkeypatch, model, text)
        reply = model.chat(messages, **options)
        assert not left and reply.finish_reason == ("tool_calls" if reply.tool_calls else "stop")
        constraints.script(monkeypatch, model, text)
        pieces = list(model.chat(messages, stream=True, **options))
        texts = ("".join(getattr(each, part) for each in pieces) for part in ("text", "reasoning"))
        assert Reply(*texts, pieces[-1].tool_calls) == reply
        assert pieces[-1].message.keys() == reply.message.keys()
        return reply

    return run


def prompt_of(model, messages, **more):
    request = atomic.generation.Request(messages=messages, **more)
    return model.tokenizer.decode(model.preparer.prompt(request).ids)


def test_thinking_with_and_without_a_budget(loaded, chat):
    _, f = loaded
    answer = f"{f.answer}Sunny.{f.end}"
    assert chat(f"{f.opening}Hm.{f.closing}{answer}", think=True) == Reply("Sunny.", "Hm.")
    assert chat(answer, think=False) == Reply("Sunny.")
    label = f.opening.partition(">")[2] if "<|message|>" not in f.opening else ""
    after = f.closing.partition("<|end|>")[2]
    cut = chat(f"{f.opening}xyz{after}{answer}", think=True, think_budget=3 + len(label))
    assert cut == Reply("Sunny.", "xyz")


def test_a_schema_holds_after_the_scratchpad(loaded, chat):
    _, f = loaded
    start = f"{f.opening}Hm.{f.closing}{f.answer}"
    for tools in (None, TOOLS):
        options = {"think": True, "json_schema": CITY, "tools": tools}
        assert chat(f'{start}{{"city": "Rome"}}{f.end}', **options).parsed == {"city": "Rome"}
        with pytest.raises(atomic.AtomicError, match="not allowed: Rome"):
            chat(f"{start}Rome{f.end}", **options)


@pytest.mark.parametrize("text", ["", "Checking."])
def test_a_call_its_result_and_a_second_turn(loaded, chat, text):
    (model, f), options = loaded, {"tools": TOOLS, "think": True}
    thought, end = f"{f.opening}Hm.{f.closing}", f.end_of_calls or f.end
    reply = chat(thought + (text and f.text.format(text)) + f.call + end, **options)
    assert reply == Reply(text, "Hm.", [ToolCall("weather", {"city": "Paris"})])
    with pytest.raises(atomic.AtomicError, match="not allowed: town"):
        chat(thought + f.call.replace("city", "town") + end, **options)
    forced = chat(f.call + end, tools=TOOLS, tool_choice="required", think=False)
    assert forced.tool_calls == reply.tool_calls

    result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "Zwanzig"}
    history = [*QUESTION, reply.message, result]
    answer = chat(f"{thought}{f.answer}Warm.{f.end}", history, **options)
    assert answer == Reply("Warm.", "Hm.")
    prompt = prompt_of(model, history, tools=TOOLS)
    places = [prompt.index(part) for part in ("Tells.", "Weather?", text or "Paris", "Zwanzig")]
    assert ("Hm." in prompt) == f.keeps_thought
    assert places == sorted(places) and "Paris" in prompt
    assert f.end not in prompt[places[-1] :] or "assistant" in prompt[places[-1] :].lower()
    described = model.chat_format.source.startswith("{#- Copyright")  # that one lists no tools
    assert ("You can call these functions" in prompt) == described

    history += [answer.message, user("Thanks.")]
    assert chat(f"{f.answer}Welcome.{f.end}", history, tools=TOOLS, think=False) == Reply(
        "Welcome."
    )
    prompt = prompt_of(model, history, tools=TOOLS)
    assert prompt.index("Zwanzig") < prompt.index("Warm.") < prompt.index("Thanks.")
