"""The sampling fields of OpenAI, llama.cpp, vLLM and Ollama: honoured, or refused by name."""

import hashlib
from collections.abc import Container, Mapping
from typing import Any

from atomic.errors import InputError
from atomic.generation import OPTIONS, Request
from atomic.model import Model
from atomic.serve.body import Body, Json
from atomic.serve.failures import Refusal, invalid, not_offered

_MOST_STOPS, _LONGEST_STOP = 32, 256
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_EFFORT_BUDGETS = {"minimal": 128, "low": 512, "medium": 2048}  # tokens of scratchpad

FIELDS = {
    *(field for name, option in OPTIONS.items() for field in option.fields or [name]),
    *("response_format", "reasoning_effort", "samplers"),
}

# Fields that would change the reply, with the values at which they do not. Those that only tune
# one of these (`mirostat_tau`) or concern speed and bookkeeping (`cache_prompt`) are not listed.
# fmt: off
_LACKING: dict[str, list[Any]] = {
    # llama.cpp
    "lora": [[]], "ignore_eos": [False], "mirostat": [0], "typical_p": [1],
    "tfs_z": [1], "dynatemp_range": [0], "dry_multiplier": [0], "xtc_probability": [0],
    "top_n_sigma": [-1, 0], "adaptive_target": [-1], "min_keep": [0, 1], "n_indent": [0],
    "n_cmpl": [1], "n_probs": [0], "post_sampling_probs": [False], "return_tokens": [False],
    "response_fields": [[]], "t_max_predict_ms": [-1, 0], "preserved_tokens": [[]],
    "reasoning_format": ["auto", "deepseek"],
    "reasoning_budget_message": [""],
    # vLLM
    "structured_outputs": [{}], "guided_json": [], "guided_regex": [], "guided_choice": [],
    "guided_grammar": [], "structural_tag": [], "use_beam_search": [False], "min_tokens": [0],
    "stop_token_ids": [[]], "include_stop_str_in_output": [False], "allowed_token_ids": [],
    "bad_words": [[]], "logits_processors": [[]], "repetition_detection": [],
    "watermarking": [False], "vllm_xargs": [{}], "skip_special_tokens": [True],
    "spaces_between_special_tokens": [True], "truncate_prompt_tokens": [], "prompt_embeds": [],
    "prompt_logprobs": [], "logprob_token_ids": [], "return_token_ids": [False],
    "return_tokens_as_token_ids": [False], "return_prompt_text": [False],
    "include_reasoning": [True], "chat_template": [], "add_generation_prompt": [True],
    "continue_final_message": [False],
}
# fmt: on

# llama.cpp's samplers in the order of ours, each with the options that turn it off.
_SAMPLERS: dict[str, Json] = {
    "penalties": {"repeat_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0},
    "top_k": {"top_k": 0},
    "top_p": {"top_p": 1},
    "min_p": {"min_p": 0},
    "infill": {},
    "temperature": {"temperature": 1},
}
_IDLE_SAMPLERS = ("dry", "top_n_sigma", "typ_p", "xtc")  # unless a field in `_LACKING` says more
_INFILL_MIN_P = 0.25  # stands for llama.cpp's `infill`, which drops what has a chance under 0.2
_NEVER = -1e30  # as a bias


def refuse_lacking(body: Body, harmless: Mapping[str, list[Any]]) -> None:
    """Refuses each of these fields, unless it has one of its harmless values."""
    for name, values in harmless.items():
        if body.fields.get(name) not in (None, *values):
            raise not_offered(f"`{name}`", "leave it out", name)


def _spelt_as_option(name: str, value: Any) -> Any:
    if name == "seed" and type(value) is int and value != -1:
        return value % 2**64  # OpenAI's are signed
    if name == "stop" and isinstance(value, str | list):
        stops = [stop for stop in ([value] if isinstance(value, str) else value) if stop != ""]
        if len(stops) > _MOST_STOPS or any(len(str(stop)) > _LONGEST_STOP for stop in stops):
            raise invalid(name, f"give at most {_MOST_STOPS} of {_LONGEST_STOP} characters")
        return stops
    if name == "logit_bias" and isinstance(value, list):  # llama.cpp's pairs
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in value):
            raise invalid(name, "give an object, or a list of pairs")
        value = {repr(token): _NEVER if bias is False else bias for token, bias in value}
    if name == "logit_bias" and isinstance(value, dict):
        if not all(key.isdecimal() and len(key) < 11 for key in value):
            raise invalid(name, "its keys must be token ids, as /tokenize gives them")
        return {int(token): value[token] for token in value}
    return value


def _checked(name: str, field: str, value: Any) -> Any:
    try:
        return OPTIONS[name].check(field, _spelt_as_option(name, value))
    except InputError as error:
        raise Refusal(400, str(error), param=field) from None


def salt_in(body: Body) -> str:
    """Returns a hash of `cache_salt`, which may fill the body; the prefix cache keeps it."""
    salt = body.get("cache_salt", str, "")
    return salt and hashlib.sha256(salt.encode(errors="surrogatepass")).hexdigest()


def stops_in(body: Body, field: str) -> Any:
    return None if (value := body.fields.get(field)) is None else _checked("stop", field, value)


def _samplers_off(names: list[Any], options: Json) -> Json:
    """Returns the options that leave only these samplers on."""
    listed = [name for name in names if name not in _IDLE_SAMPLERS]
    if listed != [name for name in _SAMPLERS if name in listed]:
        cure = f"list some of {', '.join(_SAMPLERS)}, in this order"
        raise not_offered("these `samplers`", cure, "samplers")
    off = {k: v for name in _SAMPLERS if name not in listed for k, v in _SAMPLERS[name].items()}
    if "infill" in listed:
        off["min_p"] = max(_INFILL_MIN_P, (options | off).get("min_p", 0))
    return off


def effort_options(effort: str | None) -> Json:
    think = False if effort == "none" else None
    return {"think": think, "think_budget": _EFFORT_BUDGETS.get(effort)} if effort else {}


def _effort(body: Body) -> str | None:
    effort = body.choice("reasoning_effort", *_EFFORTS)
    return effort or body.part("reasoning").choice("effort", *_EFFORTS)


def variables_in(body: Body) -> Json:
    """Returns the chat template's variables. Some templates tell the model its effort."""
    effort = _effort(body)
    return ({"reasoning_effort": effort} if effort else {}) | body.part(
        "chat_template_kwargs"
    ).fields


def with_default_filters(options: Json, model: Model) -> Json:
    """In llama.cpp and Ollama, giving top-p does not turn off top-k and min-p."""
    defaults = model.preparer.params(Request())
    return {"top_k": defaults.top_k, "min_p": defaults.min_p} | options


def schema_in(form: Body) -> Json | None:
    form.require("type", str)
    if (kind := form.choice("type", "text", "json_object", "json_schema")) == "text":
        return None
    schema = form.part("json_schema").get("schema", dict)
    schema = form.get("schema", dict) if schema is None else schema  # llama.cpp's place for it
    if schema is None and kind == "json_schema":
        raise form.invalid("schema", "put a JSON Schema here, or in json_schema.schema")
    return {"type": "object"} if schema is None else schema


def options_in(body: Body, used: Container[str] = ()) -> Json:
    """Returns a `Request`'s options. One is None where the body turns it off.

    `used` are fields that are otherwise refused, and that the caller honours itself.
    """
    refuse_lacking(body, {name: values for name, values in _LACKING.items() if name not in used})
    options = effort_options(effort := _effort(body))
    if (think := body.part("chat_template_kwargs").get("enable_thinking", bool)) is not None:
        options["think"] = think and effort != "none"
    for name, option in OPTIONS.items():
        for field in reversed(option.fields or [name]):
            if (value := body.fields.get(field)) is not None:
                value = option.minus_one if value == -1 else value
                if (name, value) == ("grammar", ""):  # as llama.cpp's clients leave it out
                    continue
                options[name] = _checked(name, field, value)
    if (samplers := body.get("samplers", list)) is not None:
        options |= _samplers_off(samplers, options)
    if body.get("response_format", dict) is not None:
        schema = schema_in(body.part("response_format"))
        if options.setdefault("json_schema", schema) != schema and schema is not None:
            raise invalid("json_schema", "`response_format` gives another schema; leave one out")
    return options
