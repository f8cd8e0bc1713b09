"""Check that LangChain's ChatOpenAI streams, calls a tool and returns structured output."""

import argparse
import json
from functools import reduce
from operator import add
from typing import Literal
from urllib.request import urlopen

from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from pydantic import BaseModel


class City(BaseModel):
    """A city and where it lies."""

    name: str
    continent: Literal["Africa", "America", "Asia", "Europe", "Oceania"]


@tool
def get_weather(city: str) -> str:
    """The current weather in a city."""
    return f"It is 18 degrees and sunny in {city}."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    url = parser.parse_args().url
    with urlopen(f"{url}/v1/models") as reply:
        model = json.load(reply)["data"][0]["id"]
    chat = ChatOpenAI(model=model, base_url=f"{url}/v1", api_key="-", temperature=0, max_tokens=96)

    question = "What is the capital of France?"
    chunks = list(chat.stream(question, stream_usage=True))
    joined = reduce(add, chunks)
    assert joined.content == chat.invoke(question).content and joined.usage_metadata
    print(f"stream: {len(chunks)} chunks, {joined.content!r}")

    ask = HumanMessage("What is the weather in Paris?")
    for choice in ("any", "get_weather"):
        caller = chat.bind_tools([get_weather], tool_choice=choice)
        said, streamed = caller.invoke([ask]), reduce(add, caller.stream([ask]))
        (call,) = said.tool_calls
        assert [c["args"] for c in streamed.tool_calls] == [call["args"]]
        print(f"tool_choice={choice}: {call['name']}({call['args']})")
    final = chat.invoke([ask, said, get_weather.invoke(call)])
    assert final.content
    print(f"after the tool's result: {final.content!r}")

    question = "Give the name and continent of Paris, in JSON."
    for method in ("json_schema", "function_calling"):
        city = chat.with_structured_output(City, method=method).invoke(question)
        assert isinstance(city, City)
        print(f"{method}: {city!r}")


if __name__ == "__main__":
    main()
