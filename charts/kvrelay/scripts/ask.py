"""`helm test`: ask for an answer that takes both pools and a transfer between them."""

import os
import sys

import httpx

TOKENS = 8
key = os.environ.get("API_KEYS", "").split(",")[0].strip()
headers = {"Authorization": f"Bearer {key}"} if key else {}
client = httpx.Client(base_url=os.environ["URL"], headers=headers, timeout=240, trust_env=False)


def call(method, path, body=None):
    try:
        reply = client.request(method, path, json=body)
    except httpx.TransportError as error:
        sys.exit(f"no answer from {client.base_url}: {error}")
    if reply.status_code != 200:
        sys.exit(f"{method} {path} gave {reply.status_code}: {reply.text}")
    return reply.json()


model = call("GET", "/v1/models")["data"][0]["id"]
# Token ids, because a model with dummy weights may have no tokenizer.
# Two prompts, because one short prompt would skip the prefill pool.
prompts = [list(range(3, 43)), list(range(43, 83))]
request = {"model": model, "prompt": prompts, "max_tokens": TOKENS // 2, "ignore_eos": True}
answer = call("POST", "/v1/completions", request)
if answer["usage"]["completion_tokens"] != TOKENS:
    sys.exit(f"asked for {TOKENS} tokens, and got {answer}")
# Decode workers answer alone when the prefill pool is down, and only this tells.
call("GET", "/ready")
print(f"{model} answered with {TOKENS} tokens")
