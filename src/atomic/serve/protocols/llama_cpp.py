"""llama.cpp's /tokenize and /detokenize."""

from contextlib import suppress

from atomic.serve.body import Body, encoded
from atomic.serve.protocol import Call, Content, Protocol, Response
from atomic.text import Tokenizer

_LONGEST_IN_PIECES = 250_000  # characters; each piece takes some 300 bytes of memory

protocol = Protocol()


def _piece(data: bytes) -> str | list[int]:
    with suppress(UnicodeDecodeError):
        return data.decode()
    return list(data)


def _tokenized(body: Body, tokenizer: Tokenizer) -> Content:
    text, with_pieces = body.require("content", str), body.get("with_pieces", bool)
    if with_pieces and len(text) > _LONGEST_IN_PIECES:
        raise body.invalid(
            "content", f"with pieces, send at most {_LONGEST_IN_PIECES:,} characters"
        )
    ids = tokenizer.encode(text, special=body.get("parse_special", bool, True))
    if body.get("add_special", bool):
        ids = tokenizer.vocabulary.with_bos(ids)
    pieces = ({"id": each, "piece": _piece(tokenizer.bytes_of(each))} for each in ids)
    return Content(encoded({"tokens": list(pieces) if with_pieces else ids}))


@protocol.route("POST", "/tokenize")
async def tokenize(call: Call) -> Response:
    return await call.run(_tokenized, call.body, call.served.model.tokenizer)


@protocol.route("POST", "/detokenize")
async def detokenize(call: Call) -> Response:
    tokens = call.body.require("tokens", list)
    return {"content": await call.run(call.served.model.tokenizer.decode, tokens)}
