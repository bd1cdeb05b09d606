"""Rows in OpenAI's batch format, answered as the server would answer them."""

from typing import Any

from atomic.batch.rows import Row
from atomic.generation.sampling import Options
from atomic.model import Model
from atomic.serve.completions import Completion

# Of a field's spellings the one that yields to the others, so that the row's own wins.
_FIELDS = {
    "max_tokens": "n_predict",
    "repeat_penalty": "repetition_penalty",
    "think_budget": "thinking_token_budget",
}


def _with_defaults(body: dict[str, Any], defaults: Options) -> dict[str, Any]:
    body = {key: value for key, value in body.items() if value is not None}
    flags: dict[str, Any] = {_FIELDS.get(k, k): v for k, v in defaults.items() if v is not None}
    if "json_schema" in flags:
        flags["response_format"] = {"type": "json_schema", "schema": flags.pop("json_schema")}
    if "reasoning_effort" in body:
        flags.pop(_FIELDS["think_budget"], None)
    elif "think" in flags and isinstance(own := body.get("chat_template_kwargs", {}), dict):
        body["chat_template_kwargs"] = {"enable_thinking": flags.pop("think")} | own
    return flags | body


class Request(Completion):
    def __init__(self, model: Model, row: Row, defaults: Options) -> None:
        super().__init__(model, row.fields["url"], _with_defaults(row.fields["body"], defaults))
        self._number = row.number

    def response(self) -> dict[str, Any]:
        """With nothing that depends on chance, the clock or the other rows."""
        response = super().response()
        response |= {"id": f"{response['id'].partition('-')[0]}-{self._number}", "created": 0}
        del response["usage"]["prompt_tokens_details"]
        for choice in response["choices"]:
            for index, call in enumerate(choice.get("message", {}).get("tool_calls") or ()):
                call["id"] = f"call_{self._number}_{choice['index']}_{index}"
        return response
