"""A tool loop in pydantic-ai, whole and then streamed. responses_check.py runs it."""

import asyncio

from pydantic_ai import Agent


def get_weather(city: str) -> str:
    """The current weather in a city."""
    return f"result-{city}"


async def main() -> None:
    agent = Agent("openai-responses:tiny", instructions="Be brief.", tools=[get_weather])
    print((await agent.run("Weather?")).output)
    async with agent.run_stream("Weather?") as streamed:
        print(await streamed.get_output())


if __name__ == "__main__":
    asyncio.run(main())
