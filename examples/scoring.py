"""Rank sentences by their log-likelihood, in one request that generates nothing."""

import os

from openai import OpenAI

client = OpenAI(
    base_url=os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1"),
    api_key=os.environ.get("OPENAI_API_KEY", "none"),
)
model = client.models.list().data[0].id

sentences = ["The sky is green.", "The sky is blue.", "Blue the is sky."]
reply = client.completions.create(
    model=model, prompt=sentences, echo=True, logprobs=0, max_tokens=0
)
# Nothing precedes a prompt's first token, so it has no logprob.
scores = {choice.text: sum(choice.logprobs.token_logprobs[1:]) for choice in reply.choices}
for text in sorted(scores, key=scores.get, reverse=True):
    print(f"{text}  {scores[text]:.1f}")
