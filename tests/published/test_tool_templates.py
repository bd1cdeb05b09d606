"""Tool calls with every published chat template that llama.cpp collects."""

import json
import re
from random import Random

import jinja2
import pytest

from atomic.chat import ChatFormat
from atomic.errors import AtomicError
from support import constraints, schemas, templates
from support.constraints import allows, parsed, tool_use

pytestmark = pytest.mark.published

# Those whose own way to write a call is known.
NATIVE = """
    Bielik-11B-v3.0-Instruct LFM2.5-8B-A1B LFM2.5-VL LFM3 MiMo-VL
    Mistral-Small-3.2-24B-Instruct-2506 NVIDIA-Nemotron-3-Nano-30B-A3B-BF16
    NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use NousResearch-Hermes-3-Llama-3.1-8B-tool_use
    Qwen-QwQ-32B Qwen-Qwen2.5-7B-Instruct Qwen-Qwen3-0.6B Qwen3-Coder Qwen3.5-4B Reka-Edge
    StepFun3.5-Flash ibm-granite-granite-4.0 ibm-granite-granite-4.1
    meta-llama-Llama-3.1-8B-Instruct meta-llama-Llama-3.2-3B-Instruct
    meta-llama-Llama-3.3-70B-Instruct mistralai-Ministral-3-14B-Reasoning-2512
    mistralai-Mistral-Nemo-Instruct-2407 unsloth-mistral-Devstral-Small-2507
    NVIDIA-Nemotron-Nano-v2 google-gemma-4-31B-it
""".split()  # noqa: SIM905
MARKERS = [
    "<tool_call>",
    "[TOOL_CALLS]",
    "<|tool_call_start|>",
    "<TOOLCALL>",
    "<|tool_call>",
    '{"name"',
]
TOKENS = [*MARKERS[:2], "</tool_call>", "[ARGS]", "[CALL_ID]", "</think>"]
QUESTION = {"role": "user", "content": "Question?"}


@pytest.fixture(scope="module")
def sources():
    return templates.sources()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return constraints.load(constraints.blueprint(tokens=TOKENS), tmp_path_factory.mktemp("m"))


def chat_of(model, source):
    return ChatFormat(model.chat_format.file, model.tokenizer, source)


def turn(calls):
    entries = [
        {"id": f"call0000{n}", "type": "function", "function": {"name": name, "arguments": given}}
        for n, (name, given) in enumerate(calls)
    ]
    return {"role": "assistant", "content": "", "tool_calls": entries}


def writer(source):
    """Returns a function that writes calls as the template does in Jinja2, and no more."""
    jinja = jinja2.Environment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    jinja.filters["tojson"] = lambda value, ensure_ascii=False, **more: json.dumps(
        value, ensure_ascii=ensure_ascii, **more
    )
    template = jinja.from_string(re.sub(r"{%-? *(end)?generation *-?%}", "", source))

    def after_question(reply):
        names = {"bos_token": "", "eos_token": "</s>", "strftime_now": str}
        return template.render(messages=[QUESTION, reply], **names).partition("Question?")[2]

    ending = after_question({"role": "assistant", "content": "Answer."}).partition("Answer.")[2]

    def write(calls):
        text = after_question(turn(calls)).replace("<|tool_response>", ending)  # Gemma 4's end
        start = re.search("|".join(map(re.escape, MARKERS)), text).start()
        return text[start : text.rindex(ending.strip())]

    return write


@pytest.mark.parametrize("seeds", [range(3), pytest.param(range(3, 20), marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", NATIVE)
def test_calls_that_a_template_writes_are_allowed_and_read_back(model, sources, name, seeds):
    chat, write = chat_of(model, sources[name]), writer(sources[name])
    # LFM2.5 escapes nothing in a string, so a backslash could mean two things.
    words = [word for word in schemas.WORDS if "\\" not in word or "LFM2" not in name]
    for seed in seeds:
        random = Random(f"{name} {seed}")
        made = {key: schemas.record(random, words) for key in ("find", "find_all")}
        tools = [
            {"type": "function", "function": {"name": key, "parameters": schema}}
            for key, (schema, _) in made.items()
        ]
        names = random.choices(list(made), k=1 if "llama-" in name else 2)
        calls = [(key, made[key][1]) for key in names]
        results = [
            {"role": "tool", "tool_call_id": f"call0000{n}", "content": "done"}
            for n in range(len(calls))
        ]
        use, text = tool_use(chat, [QUESTION, turn(calls), *results], tools), write(calls)
        assert "You can call these functions" not in model.tokenizer.decode(use.prompt.ids)
        assert allows(model, use.constraint(), text), (tools, text)
        assert parsed(use, text) == parsed(use, [text]) == ("", calls), (tools, text)


@pytest.mark.parametrize("name", [name for name in NATIVE if "Hermes" in name])
def test_a_template_for_tools_also_chats_without_them(model, sources, name):
    chat = chat_of(model, sources[name])
    for prompt in (chat.prompt([QUESTION]), tool_use(chat, [QUESTION], None).prompt):
        assert "Question?" in model.tokenizer.decode(prompt.ids)


def test_every_other_template_gets_instructions(model, sources):
    schema = {"type": "object", "properties": {"city": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": schema}}]
    calls = [("weather", {"city": "Paris"})]
    result = {"role": "tool", "tool_call_id": "call00000", "content": "Sunny"}
    reply = '<tool_call>\n{"name": "weather", "arguments": {"city": "Paris"}}\n</tool_call>'
    tried = 0
    for name in sorted(sources.keys() - NATIVE):
        chat, said = chat_of(model, sources[name]), {"role": "assistant", "content": "Answer."}
        try:
            if "Answer." not in chat.render([QUESTION, said, QUESTION], {}):
                continue
        except AtomicError:  # it is not for plain chat, such as one for speech
            continue
        use = tool_use(chat, [QUESTION, turn(calls), result], tools)
        prompt = model.tokenizer.decode(use.prompt.ids)
        assert all(part in prompt for part in ('"NAME"', reply, "Sunny")), name
        assert allows(model, use.constraint(), reply), name
        assert parsed(use, reply) == ("", calls), name
        tried += 1
    assert tried >= 40
