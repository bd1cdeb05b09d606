"""What holds for all the routes that generate."""

import pytest

from support.server import CHAT, TEXT, user


def bodies(text):
    chat, options = {"messages": user(text), "max_tokens": 1}, {"options": {"num_predict": 1}}
    return {
        CHAT: chat,
        TEXT: {"prompt": text, "max_tokens": 1},
        "/v1/messages": chat,
        "/v1/responses": {"input": text, "max_output_tokens": 1},
        "/api/chat": chat | options,
        "/api/generate": {"prompt": text} | options,
        "/completion": {"prompt": text, "n_predict": 1},
        "/infill": {"input_prefix": text, "input_suffix": "", "n_predict": 1},
    }


@pytest.mark.parametrize("route", bodies(""))
def test_a_salt_keeps_prompts_apart(cued, route):
    def cached(salt):
        before = cued.metric("cached_tokens_total")
        body = bodies("a" * 100)[route]
        assert cued.post(route, **body, cache_salt=route + salt).status_code == 200
        return cued.metric("cached_tokens_total") - before

    assert cached("one") == cached("other") == 0 and cached("one") >= 99  # the last is run again


def test_an_error_names_the_model_and_not_its_folder(cued, scripted_file):
    for route in ("/v1/embeddings", "/api/embed", "/v1/rerank"):
        response = cued.post(route, input="a")
        assert response.status_code == 400 and "coder generates text" in response.text
        assert str(scripted_file.parent) not in response.text
