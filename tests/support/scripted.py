"""A random model whose server says set things on cue, and the conversation that tests send it."""

import json

from support import constraints

FIM = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"]
# It shows all that a message holds, so that a part which an adapter lost would change the reply.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}"
)


def _call(name, city):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {{"city": "{city}"}}}}\n</tool_call>'


SCRIPTS = {
    "!think": "<think>Hmm.</think>Hello, wörld",
    "!plain": "Hello, wörld",
    "!call": f"Wait.\n{_call('weather', 'Köln')}\n{_call('weather', 'Oslo')}",
    "!space": _call("sky.weather", "Köln"),
    "!code": "a\n    b\n\n    c\n  d\ne",
    "!fail": "a" * 20,
}
PRELUDE = f"""
from atomic.errors import ModelError
from atomic.generation.sampling import Sampler

def choose(self, logits, history, prompt, choose=Sampler.choose):
    asked = bytes(token for token in history[:prompt] if token < 256)
    place, cue = max((asked.rfind(cue.encode()), cue) for cue in {list(SCRIPTS)!r})
    if place < 0:
        return choose(self, logits, history, prompt)
    script = [*{SCRIPTS!r}[cue].replace("<think>", "\\0").encode(), 257]
    if cue == "!fail" and len(history) - prompt == 10:
        raise ModelError("a cued failure")
    return script[len(history) - prompt] or 258

Sampler.choose = choose
"""

# In the order that Ollama's client gives these keys.
CITY = {"type": "object", "required": ["city"], "properties": {"city": {"type": "string"}}}
WEATHER = {"name": "weather", "description": "Tells it.", "parameters": CITY}
TOOLS = [{"type": "function", "function": WEATHER}]
CITIES = [{"city": "Köln"}, {"city": "Oslo"}]
FLAG = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
FLAGS = [{"on": True}, {"on": False}]
# In the library's form. Each protocol's tests write it in their own, and expect the same reply.
HISTORY = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello", "reasoning_content": "Greet."},
    {"role": "user", "content": "Weather?"},
    {
        "role": "assistant",
        "content": "Wait.",
        "tool_calls": [
            {"id": city["city"], "function": {"name": "weather", "arguments": city}}
            for city in CITIES
        ],
    },
    {"role": "tool", "tool_call_id": "Köln", "content": "Rain"},
    {"role": "tool", "tool_call_id": "Oslo", "content": "Snow"},
]


def write(path):
    blueprint = constraints.blueprint(TEMPLATE, FIM)
    blueprint.keys["llama.context_length"] = 2048
    return blueprint.write(path)


def events_of(response):
    """Returns the items of Server-Sent Events."""
    assert response.headers["content-type"].startswith("text/event-stream"), response.text
    return [json.loads(line[6:]) for line in response.text.split("\n") if line.startswith("data:")]
