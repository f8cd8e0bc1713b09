// The box to try prompts in. It uses the same routes as any client.

import { call, events } from "./api.js";
import { $, duration, plural } from "./dom.js";
import { markOwn } from "./timeline.js";

const DOUBLE_CLICK_MS = 500;
const LINE_PX = 20;

let running = null;
let following = false;

export function enablePrompt() {
  $("#try").addEventListener("submit", (event) => {
    event.preventDefault();
    if (!running) run();
  });
  $("#prompt").addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("#try").requestSubmit();
  });
  // Send and Stop take each other's place, so a second click or a held key would undo the first.
  $("#send").addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
  $("#stop").addEventListener("click", (event) => event.detail > 1 || running?.abort());
  for (const button of [$("#send"), $("#stop")]) {
    button.addEventListener("keydown", (event) => {
      if (event.repeat && event.key === "Enter") event.preventDefault();
    });
  }
}

function setRunning(controller) {
  running = controller;
  const [coming, going] = controller ? [$("#stop"), $("#send")] : [$("#send"), $("#stop")];
  const focused = document.activeElement === going;
  [coming.hidden, going.hidden] = [false, true];
  if (focused) coming.focus({ preventScroll: true });
}

async function run() {
  setRunning(new AbortController());
  for (const id of ["answer", "problem", "timing", "request"]) $(`#${id}`).textContent = "";
  try {
    await stream(running.signal);
  } catch (error) {
    if (running.signal.aborted) {
      $("#timing").textContent = "Stopped.";
    } else {
      $("#problem").textContent = error.message;
      $("#problem").scrollIntoView({ block: "nearest" });
    }
  } finally {
    setRunning(null);
  }
}

/** Keeps the answer's end in view, unless the reader has scrolled up. Call before adding text. */
function follow() {
  // Once a frame: measuring lays the whole text out, and tokens can come faster than that.
  if (following) return;
  following = true;
  const box = $("#answer");
  const atEnd = box.scrollHeight - box.scrollTop - box.clientHeight < LINE_PX;
  requestAnimationFrame(() => {
    following = false;
    if (atEnd) box.scrollTop = box.scrollHeight;
  });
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
  const box = $("#answer");
  const answer = box.appendChild(document.createTextNode(""));
  const started_ms = performance.now();
  const elapsed = () => duration((performance.now() - started_ms) / 1000);
  let firstText = null;
  const response = await call(chat ? "v1/chat/completions" : "v1/completions", { body, signal });
  const id = response.headers.get("x-request-id");
  $("#request").textContent = id;
  markOwn(id);
  for await (const { choices, usage } of events(response)) {
    const delta = choices[0]?.delta;
    const piece = choices[0]?.text || delta?.content || delta?.reasoning_content;
    if (piece) {
      // Not while the pointer may still be on its way to a second click.
      if (!firstText) setTimeout(() => box.scrollIntoView({ block: "nearest" }), DOUBLE_CLICK_MS);
      firstText ??= elapsed();
      follow();
      answer.appendData(piece);
    }
    if (usage) {
      follow(); // This line takes its height from the box.
      $("#timing").textContent = [
        ...(firstText ? [`first text after ${firstText}`] : []),
        `${plural(usage.completion_tokens, "token")} in ${elapsed()}`,
      ].join(" · ");
    }
  }
}
