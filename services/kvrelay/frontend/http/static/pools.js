// The verdict, and each pool's workers.

import { $, count, html, percent, plural } from "./dom.js";

export function showBanner(mood, headline, detail) {
  const banner = $("#verdict");
  banner.hidden = false;
  banner.className = `banner ${mood}`;
  // A screen reader announces every change.
  if (banner.textContent !== `${headline} ${detail}`) {
    banner.replaceChildren(html("strong", {}, headline), " ", detail);
  }
}

export function showPools(data) {
  showBanner(...verdict(data));
  for (const [role, pool] of Object.entries(data.pools)) {
    const workers = data.workers.filter((worker) => worker.role === role);
    workers.sort((a, b) => a.id.localeCompare(b.id));
    $(`#${role}`).classList.toggle("bottleneck", data.bottlenecks.includes(role));
    const summary = $(`#${role} .summary`);
    summary.title = `Means over the last ${data.window_s} s`;
    summary.textContent = [
      plural(workers.length, "worker"),
      `${percent(pool.busy)} busy`,
      `mean queue ${pool.queue.toFixed(1)}`,
    ].join(" · ");
    const none = html("tr", {}, html("td", { colSpan: 6, className: "bad" }, "No worker answers."));
    $(`#${role} tbody`).replaceChildren(...(workers.length ? workers.map(workerRow) : [none]));
  }
}

function verdict({ not_ready, bottlenecks, pools }) {
  if (not_ready) return ["down", "Not ready:", `${not_ready}.`];
  if (bottlenecks.length > 1) {
    return ["strained", "Both pools are full.", "Each is busy and has a queue. Add workers to both."];
  }
  const [headline, detail] = {
    prefill: ["Prefill", "Prompts queue for it while it is busy. Add prefill workers."],
    decode: ["Decode", "Prompts wait for its KV blocks or for a place in its batch. Add decode workers."],
    transfer: ["The KV transfer", "Prompts wait although both pools have room. Check the links between the pools."],
  }[bottlenecks[0]] ?? [];
  if (headline) return ["strained", `${headline} is the bottleneck.`, detail];
  if (pools.prefill.backlogged || pools.decode.backlogged) {
    return ["", "Some prompts have had to wait.", "Neither pool has stayed full."];
  }
  return ["", "Both pools keep up.", "No queue has built up for either."];
}

function workerRow(worker) {
  const { total, held, cached, quarantined } = worker.blocks;
  const blocks = [`${percent(held / total)} held`, `${percent(cached / total)} cached`];
  if (quarantined) blocks.push(`${count(quarantined)} quarantined`);
  const number = (value) => html("td", { className: "number" }, count(value));
  return html(
    "tr",
    {},
    html("td", { title: `pid ${worker.pid}` }, html("code", {}, worker.id), about(worker)),
    meter({ busy: worker.pace.busy }, percent(worker.pace.busy), "The share of its time in steps"),
    meter(
      { held: held / total, quarantined: quarantined / total, cached: cached / total },
      blocks.join(" · "),
      `${count(held)} held and ${count(cached)} cached, of ${count(total)}`,
    ),
    number(worker.running),
    number(worker.waiting),
    number(worker.pace.tokens_per_s),
  );
}

function about({ state, node, links }) {
  const mood = { ready: "", full: "warn", draining: "warn" }[state] ?? "bad";
  const transports = [...new Set(links.map((link) => link.transport))].join(", ");
  const speeds = links.map((link) => link.bytes_per_s).filter(Boolean);
  const slowest = speeds.length ? ` ${Number((Math.min(...speeds) / 1e9).toPrecision(2))} GB/s` : "";
  const facts = [node, transports + slowest].filter(Boolean).map((fact) => ` · ${fact}`);
  return html("span", { className: "quiet" }, html("span", { className: mood }, state), ...facts);
}

function meter(shares, caption, title) {
  const parts = Object.entries(shares).map(([className, share]) =>
    html("i", { className, style: { width: `${100 * share}%` } }),
  );
  const bar = html("div", { className: "meter" }, ...parts);
  return html("td", { title }, bar, html("span", { className: "quiet" }, caption));
}
