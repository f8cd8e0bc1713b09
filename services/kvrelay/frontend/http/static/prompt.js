// The box to try prompts in. It uses the same routes as any client.

import { call, events } from "./api.js";
import { $, duration, plural } from "./dom.js";

let running = null;

export function enablePrompt() {
  $("#try").addEventListener("submit", (event) => {
    event.preventDefault();
    if (!running) run();
  });
  $("#prompt").addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("#try").requestSubmit();
  });
  $("#stop").addEventListener("click", () => running?.abort());
}

function setRunning(controller) {
  running = controller;
  $("#send").hidden = Boolean(controller);
  $("#stop").hidden = !controller;
}

async function run() {
  setRunning(new AbortController());
  $("#answer").textContent = $("#problem").textContent = $("#timing").textContent = "";
  try {
    await stream(running.signal);
  } catch (error) {
    if (running.signal.aborted) $("#timing").textContent = "Stopped.";
    else $("#problem").textContent = error.message;
  } finally {
    setRunning(null);
  }
}

async function stream(signal) {
  const chat = $("#mode").value === "chat";
  const text = $("#prompt").value;
  const body = {
    ...(chat ? { messages: [{ role: "user", content: text }] } : { prompt: text }),
    max_tokens: $("#max-tokens").valueAsNumber,
    temperature: $("#temperature").valueAsNumber,
    stream: true,
    stream_options: { include_usage: true },
  };
  const answer = $("#answer").appendChild(document.createTextNode(""));
  const started_ms = performance.now();
  const elapsed = () => duration((performance.now() - started_ms) / 1000);
  let firstText = null;
  const response = await call(chat ? "v1/chat/completions" : "v1/completions", { body, signal });
  for await (const { choices, usage } of events(response)) {
    const delta = choices[0]?.delta;
    const piece = choices[0]?.text || delta?.content || delta?.reasoning_content;
    if (piece) {
      firstText ??= elapsed();
      answer.appendData(piece);
    }
    if (usage) {
      $("#timing").textContent = [
        ...(firstText ? [`first text after ${firstText}`] : []),
        `${plural(usage.completion_tokens, "token")} in ${elapsed()}`,
      ].join(" · ");
    }
  }
}
