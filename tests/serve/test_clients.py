"""Other projects' clients, installed for the occasion."""

import json
import os
import subprocess
import sys

import pytest

from support.server import streamed

pytestmark = pytest.mark.client

NODE = """
import OpenAI from "openai";
const client = new OpenAI({ baseURL: process.argv[2], apiKey: "none" });
const { completions } = client.chat;
const asked = { model: "any", messages: [{ role: "user", content: "Hi" }], seed: 0 };
const short = { ...asked, max_tokens: 16 };
const parameters = {
  type: "object", properties: { on: { type: "boolean" } }, required: ["on"],
  additionalProperties: false,
};
const calling = completions.stream({
  ...asked, reasoning_effort: "none", tool_choice: "required", parallel_tool_calls: false,
  tools: [{ type: "function", function: { name: "Switch", parameters } }],
});
console.log(JSON.stringify({
  arguments: JSON.parse((await calling.finalMessage()).tool_calls[0].function.arguments),
  whole: (await completions.create(short)).choices[0].message.content,
  streamed: await completions.stream(short).finalContent(),
  status: await completions.create({ ...asked, n: 0 }).catch((error) => error.status),
}));
"""

LANGCHAIN = """
import json, sys
from langchain_openai import ChatOpenAI
from pydantic import BaseModel

class Switch(BaseModel):
    on: bool

given = {"base_url": sys.argv[1], "api_key": "none", "model": "any", "seed": 0}
short, plain = ChatOpenAI(**given, max_tokens=16), ChatOpenAI(**given, reasoning_effort="none")
assert isinstance(plain.with_structured_output(Switch).invoke("Hi"), Switch)
calling = plain.bind_tools([Switch], tool_choice="Switch", strict=True)
try:
    short.invoke("x" * 3000)
except Exception as error:
    status = error.status_code
print(json.dumps({
    "arguments": calling.invoke("Hi").tool_calls[0]["args"],
    "whole": short.invoke("Hi").content,
    "streamed": "".join(chunk.content for chunk in short.stream("Hi")),
    "status": status,
}))
"""


def output(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def check(server, printed):
    found = json.loads(printed)
    expected = streamed(server.chat("Hi", seed=0, max_tokens=16, stream=True))
    assert found["whole"] == found["streamed"] == expected != ""
    assert found["arguments"] in ({"on": True}, {"on": False}) and found["status"] == 400


def test_the_npm_client(server, tmp_path):
    output("npm", "install", "--prefix", tmp_path, "--no-audit", "--no-fund", "openai")
    (tmp_path / "main.mjs").write_text(NODE)
    check(server, output("node", tmp_path / "main.mjs", f"{server.url}/v1"))


def test_langchain(server, tmp_path):
    install = ["pip", "install", "--no-compile", "--target", tmp_path, "langchain-openai"]
    output(sys.executable, "-m", *install)
    env = os.environ | {"PYTHONPATH": str(tmp_path), "LANGSMITH_TRACING": "false"}
    check(server, output(sys.executable, "-S", "-c", LANGCHAIN, f"{server.url}/v1", env=env))
