"""Get an answer as a Pydantic object, and another as one of a few words."""

import os
from typing import Literal

from openai import OpenAI
from pydantic import BaseModel, Field


class City(BaseModel):
    name: str = Field(max_length=30)
    continent: Literal["Africa", "America", "Asia", "Europe", "Oceania"]


client = OpenAI(
    base_url=os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1"),
    api_key=os.environ.get("OPENAI_API_KEY", "none"),
)
model = client.models.list().data[0].id

reply = client.chat.completions.parse(
    model=model,
    messages=[{"role": "user", "content": "Give the name and continent of Paris, in JSON."}],
    response_format=City,
    temperature=0,
)
print(repr(reply.choices[0].message.parsed))

reply = client.chat.completions.create(
    model=model,
    messages=[{"role": "user", "content": "Is this review positive or negative? I loved it."}],
    extra_body={"structured_outputs": {"choice": ["positive", "negative"]}},
    temperature=0,
)
print(reply.choices[0].message.content)
