"""The options of generation. Each is declared here once, with its flags and its HTTP fields."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, TypedDict, get_type_hints

from atomic.errors import INT32_MAX, InputError, real_number, whole_number

if TYPE_CHECKING:
    from atomic.store.gguf import GGUF


class Option(NamedTuple):
    kind: type  # of its value in a flag or a field
    default: Any
    check: Callable[[str, Any], Any]  # of the name and the value; returns the value as it is used
    help: str = ""
    flags: tuple[str, ...] = ()
    fields: tuple[str, ...] = ()  # its names over HTTP, the strongest first; by default, its own
    gguf: str = ""  # the key for a file's default, after `general.sampling.`
    minus_one: Any = -1  # what other engines mean by -1 in a flag or a field


def _whole(default: int | None, low: int, help: str, *flags: str, **more: Any) -> Option:
    check = partial(whole_number, low=low, high=more.pop("high", INT32_MAX))
    return Option(int, default, check, help, flags, **more)


def _real(default: float, low: float, high: float, help: str, *flags: str, **more: Any) -> Option:
    return Option(float, default, partial(real_number, low=low, high=high), help, flags, **more)


def _stops(name: str, value: Any) -> tuple[str, ...]:
    stops = [value] if isinstance(value, str) else value
    if not isinstance(stops, Sequence) or not all(stop and type(stop) is str for stop in stops):
        raise InputError(f"{name} must be a string that is not empty, or a list of such strings")
    return tuple(stops)


def _biases(name: str, value: Any) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise InputError(f"{name} must map token ids to numbers")
    return {
        whole_number(f"a token id in {name}", token, 0): real_number(f"a bias in {name}", bias)
        for token, bias in value.items()
    }


def _truth(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{name} must be True or False, not {value!r}")
    return value


def _schema(name: str, value: Any) -> Mapping[str, Any]:
    if isinstance(value, type) and hasattr(value, "model_json_schema"):
        value = value.model_json_schema()
    if not isinstance(value, Mapping):
        raise InputError(
            f"{name} must be a JSON Schema object or a Pydantic class; {{}} allows any JSON"
        )
    return value


def _gbnf(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise InputError(f"{name} must be text in GBNF, such as 'root ::= [0-9]+'")
    return value


# fmt: off
class Options(TypedDict, total=False):
    """The keywords of `generate` and `chat`. None means the default, which is llama.cpp's."""

    max_tokens: Annotated[int | None, _whole(
        None, -1, "most tokens in the reply; -1 is no limit", "-n", "--n-predict",
        fields=("max_completion_tokens", "max_tokens", "n_predict"))]
    stop: Annotated[str | Sequence[str] | None, Option(
        list, (), _stops, "end the answer at this text", ("-r", "--reverse-prompt", "--stop"))]
    seed: Annotated[int | None, _whole(
        None, -1, "-1 is a random one", "-s", "--seed", high=2**64 - 1)]
    temperature: Annotated[float | None, _real(
        0.8, 0, 1e30, "0 is greedy", "--temp", "--temperature", gguf="temp")]
    top_k: Annotated[int | None, _whole(
        40, 0, "0 is off", "--top-k", gguf="top_k", minus_one=0)]
    top_p: Annotated[float | None, _real(
        0.95, 0, 1, "1 is off; if given, the defaults of top-k and min-p are off", "--top-p",
        gguf="top_p")]
    min_p: Annotated[float | None, _real(
        0.05, 0, 1, "0 is off", "--min-p", gguf="min_p")]
    repeat_penalty: Annotated[float | None, _real(
        1.0, 0.001, 1000, "on the latest tokens, of the prompt too; 1 is off", "--repeat-penalty",
        fields=("repeat_penalty", "repetition_penalty"), gguf="penalty_repeat")]
    repeat_last_n: Annotated[int | None, _whole(
        64, -1, "tokens under the repeat penalty; -1 is all", "--repeat-last-n",
        gguf="penalty_last_n")]
    presence_penalty: Annotated[float | None, _real(
        0.0, -1000, 1000, "on each token that the reply holds", "--presence-penalty")]
    frequency_penalty: Annotated[float | None, _real(
        0.0, -1000, 1000, "for each time that the reply holds a token", "--frequency-penalty")]
    logit_bias: Annotated[Mapping[int, float] | None, Option(dict, {}, _biases)]
    think: Annotated[bool | None, Option(bool, None, _truth)]  # None leaves it to the model
    think_budget: Annotated[int | None, _whole(
        None, -1, "most tokens in the scratchpad; -1 is no limit", "--think-budget",
        fields=("thinking_budget_tokens", "thinking_token_budget", "reasoning_budget_tokens"))]
    decline_below: Annotated[float | None, _real(
        0.0, 0, 1, "decline an answer with less confidence than this; 0 is off", "--decline-below",
        gguf="decline_below")]
    json_schema: Annotated[Mapping[str, Any] | type | None, Option(dict, None, _schema)]
    grammar: Annotated[str | None, Option(str, None, _gbnf)]
# fmt: on


OPTIONS: dict[str, Option] = {
    name: hint.__metadata__[0]
    for name, hint in get_type_hints(Options, include_extras=True).items()
}


def checked(options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the options that are not None, as they are used."""
    for name in options:
        if name not in OPTIONS:
            raise InputError(f"there is no option {name!r}; choose from {', '.join(OPTIONS)}")
    return {k: OPTIONS[k].check(k, value) for k, value in options.items() if value is not None}


class SamplingParams(SimpleNamespace):
    """Every option as an attribute: the given value, else the model's, else the default."""

    def __init__(self, of_model: Mapping[str, Any] | None = None, /, **options: Any) -> None:
        given = checked(options)
        # As at OpenAI, top-p alone is not narrowed by filters that nobody asked for.
        unasked = {"top_k": 0, "min_p": 0.0} if "top_p" in given else {}
        defaults = {name: option.default for name, option in OPTIONS.items()}
        values = {**defaults, **(of_model or {}), **unasked, **given}
        lifted = {name: None for name in values if values[name] == -1 and defaults[name] is None}
        super().__init__(**values | lifted)


def defaults_in(file: "GGUF") -> dict[str, Any]:
    """Returns the options that a file asks for, less any value that is out of range."""
    found: dict[str, Any] = {}
    for name, option in OPTIONS.items():
        with suppress(InputError):
            found |= checked({name: file.keys.get(f"general.sampling.{option.gguf}")})
    return found
