// A tool loop in Vercel's AI SDK, whole and then streamed. responses_check.py runs it.

import { openai } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const options = {
  model: openai("tiny"),
  system: "Be brief.",
  prompt: "Weather?",
  stopWhen: stepCountIs(5),
  tools: {
    get_weather: tool({
      description: "The current weather in a city.",
      inputSchema: z.object({ city: z.string() }),
      execute: async ({ city }) => `result-${city}`,
    }),
  },
};
console.log((await generateText(options)).text);
console.log(await streamText(options).text);
