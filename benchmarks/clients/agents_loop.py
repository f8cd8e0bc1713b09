"""A tool loop in OpenAI's Agents SDK, whole and then streamed. responses_check.py runs it."""

import asyncio

from agents import Agent, Runner, function_tool, set_tracing_disabled


@function_tool
def get_weather(city: str) -> str:
    """The current weather in a city."""
    return f"result-{city}"


async def main() -> None:
    set_tracing_disabled(True)
    agent = Agent(name="Forecaster", instructions="Be brief.", model="tiny", tools=[get_weather])
    print((await Runner.run(agent, "Weather?")).final_output)
    streamed = Runner.run_streamed(agent, "Weather?", auto_previous_response_id=True)
    async for _ in streamed.stream_events():
        pass
    print(streamed.final_output)


if __name__ == "__main__":
    asyncio.run(main())
