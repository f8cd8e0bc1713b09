// A bar for each recent sub-request. All start at the left and share one scale, which fits the
// rows in view: one long answer further down would otherwise flatten them all.

import { $, count, duration, html, plural, roundUp, STATES } from "./dom.js";

let shown = [];
let latest = [];
let expanded = null;
let pressing = false;

const nameOf = (row) => `${row.request}-p${row.prompt_index}`;
const length = (seconds) => `calc(${seconds} * var(--second))`;

export function showTimeline(rows) {
  latest = rows;
  // Rows hold still while one is being clicked or read.
  if ($("#pause").checked || expanded || pressing) return;
  shown = rows;
  draw();
}

function draw() {
  const troubled = $("#troubled").checked;
  const rows = shown.filter((row) => !troubled || row.retries.length || row.state === "failed");
  const focused = document.activeElement.id;
  const lines = rows.flatMap((row) => [
    line(row),
    ...(nameOf(row) === expanded ? [details(row)] : []),
  ]);
  const nothing = troubled ? "None was retried or failed." : "This frontend has had no request yet.";
  const empty = html("tr", {}, html("td", { colSpan: 5, className: "quiet" }, nothing));
  $("#timeline tbody").replaceChildren(...(lines.length ? lines : [empty]));
  document.getElementById(focused)?.focus({ preventScroll: true });
  rescale();
}

function rescale() {
  const view = $("#timeline .scroll").getBoundingClientRect();
  const inView = shown.filter((row) => {
    const box = document.getElementById(nameOf(row))?.getBoundingClientRect();
    return box && box.bottom > view.top && box.top < view.bottom;
  });
  const scale_s = roundUp(Math.max(0.01, ...inView.map((row) => row.duration_s)));
  const ticks = [0, scale_s / 2, scale_s].map((tick) => html("span", {}, duration(tick)));
  $("#timeline .axis").replaceChildren(html("div", {}, ...ticks));
  $("#timeline").style.setProperty("--second", `${100 / scale_s}%`);
}

/** [state, start, length] for each stay in a state. */
function stays({ states, duration_s }) {
  return states.map(([state, start_s], index) => {
    return [state, start_s, (states[index + 1]?.[1] ?? duration_s) - start_s];
  });
}

function line(row) {
  const marks = [
    ...stays(row).map(([state, start_s, length_s]) =>
      html("i", {
        className: `state ${state}`,
        title: `${STATES[state]}: ${duration(length_s)}`,
        style: { left: length(start_s), width: length(length_s) },
      }),
    ),
    ...row.retries.map(([reason, at_s]) =>
      html("i", { className: "retry", title: reason, style: { left: length(at_s) } }),
    ),
  ];
  const toggle = () => {
    expanded = expanded === nameOf(row) ? null : nameOf(row);
    draw();
  };
  const retries = plural(row.retries.length, "retry", "retries");
  return html(
    "tr",
    {
      id: nameOf(row),
      tabIndex: 0,
      ariaExpanded: nameOf(row) === expanded,
      onclick: toggle,
      onkeydown: (event) => {
        if (event.key === "Enter") toggle();
      },
    },
    html("td", {}, html("code", {}, `…${row.request.slice(-8)}-p${row.prompt_index}`)),
    html(
      "td",
      { className: { failed: "bad", aborted: "warn" }[row.state] ?? "" },
      row.state,
      row.retries.length ? html("span", { className: "bad" }, ` · ${retries}`) : "",
    ),
    html("td", { className: "number" }, `${count(row.prompt_tokens)} → ${count(row.generated_tokens)}`),
    html("td", {}, html("div", { className: "bar" }, ...marks)),
    html("td", { className: "number" }, duration(row.duration_s)),
  );
}

function details(row) {
  const times = stays(row).map(([state, , length_s]) => `${STATES[state]} ${duration(length_s)}`);
  const sentences = [
    `${row.request}, room ${row.room}, began ${duration(row.age_s)} ago`,
    [row.prefill, row.decode].filter(Boolean).join(" → "),
    times.join(", "),
    ...row.retries.map(([reason, at_s]) => `Retried after ${duration(at_s)}: ${reason}`),
    row.reason,
  ];
  const paragraphs = sentences.filter(Boolean).map((sentence) => html("p", {}, sentence));
  return html("tr", { className: "details" }, html("td", { colSpan: 5 }, ...paragraphs));
}

$("#troubled").addEventListener("change", () => {
  expanded = null;
  draw();
});
$("#timeline .scroll").addEventListener("scroll", rescale);
$("#pause").addEventListener("change", () => showTimeline(latest));
$("#timeline tbody").addEventListener("pointerdown", () => (pressing = true));
for (const name of ["pointerup", "pointercancel", "contextmenu"]) {
  document.addEventListener(name, () => (pressing = false));
}
