// Polls the frontend, and asks for a key when it is refused.

import { call, key, Refusal } from "./api.js";
import { $, count, plural } from "./dom.js";
import { showPlots } from "./plots.js";
import { showBanner, showModels, showPools } from "./pools.js";
import { enablePrompt } from "./prompt.js";
import { showTimeline } from "./timeline.js";

const DATA = "page/data";
const POLL_MS = 1000;
const PATIENCE_MS = 5000;

let timer;
let latestPoll = 0;

/** Once the key has been refused, `path` is /health, which needs none. */
async function poll(path = DATA) {
  clearTimeout(timer);
  const thisPoll = ++latestPoll;
  const outcome = await call(path, { signal: AbortSignal.timeout(PATIENCE_MS) })
    .then((response) => response.json())
    .catch((error) => error);
  // A newer poll has another key, or has the timer.
  if (thisPoll !== latestPoll) return;
  $("#forget").hidden = !key.get();
  const refused = outcome instanceof Refusal && [401, 403].includes(outcome.status);
  const down = outcome instanceof Error && !refused;
  // A server that comes back may have other keys.
  const next = refused ? "health" : down ? DATA : path;
  if (!document.hidden) timer = setTimeout(poll, POLL_MS, next);
  document.body.classList.toggle("stale", down);
  if (down) showBanner("down", "The frontend does not answer.", "Trying again every second.");
  else if (path === DATA) refused ? lock(outcome.status) : show(outcome);
}

function show(data) {
  $("#unlock").hidden = true;
  $("#live").hidden = false;
  $("#model").textContent = data.model;
  const { done = 0, failed = 0, aborted = 0 } = data.requests;
  $("#totals").textContent = [
    data.frontend,
    `${count(done)} answered`,
    `${count(failed)} failed`,
    `${count(aborted)} aborted`,
    plural(data.retries, "retry", "retries"),
  ].join(" · ");
  showPools(data);
  showModels(data.workers);
  showPlots(data.trends);
  showTimeline(data.frontend, data.subrequests);
}

function lock(status) {
  $("#live").hidden = $("#verdict").hidden = $("#mixed").hidden = true;
  $("#model").textContent = $("#totals").textContent = "";
  $("#unlock").hidden = false;
  let why = "This server needs a key. An admin key shows the cluster; an API key runs prompts.";
  if (status === 403) {
    why = "This API key runs prompts. To see the cluster, give an admin key (--admin-key).";
  } else if (key.get()) {
    why = "The server does not know this key.";
  }
  $("#unlock-why").textContent = why;
}

$("#unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  key.set($("#key").value);
  $("#key").value = "";
  poll();
});
$("#forget").addEventListener("click", () => {
  key.set("");
  location.reload();
});
document.addEventListener("visibilitychange", () => {
  if (!document.hidden) poll();
});

enablePrompt();
poll();
