// Builds elements and formats numbers. Strings only ever become text nodes.

export const $ = (selector) => document.querySelector(selector);

/** Properties are assigned, not parsed: the page's CSP allows no `style` attribute. */
export function html(tag, { style, ...properties } = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  Object.assign(element.style, style);
  element.append(...children);
  return element;
}

export function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

export const STATES = {
  queued: "queue",
  prefilling: "prefill",
  transferring: "transfer",
  decoding: "decode",
};

export const count = (number) => Math.round(number).toLocaleString("en");
export const percent = (share) => `${Math.round(100 * share)}%`;
export const plural = (number, one, many = `${one}s`) =>
  `${count(number)} ${Math.round(number) === 1 ? one : many}`;

export function duration(seconds) {
  if (seconds === null || seconds === undefined) return "–";
  if (seconds === 0) return "0";
  if (seconds >= 0.9995) return `${Number(seconds.toPrecision(3))} s`;
  const ms = 1000 * seconds;
  return `${ms < 10 ? Number(ms.toFixed(1)) : Math.round(ms)} ms`;
}

/** The end of an axis: a round number, with a round half, that is at least `value`. */
export function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * ([1, 1.2, 1.6, 2, 2.4, 3, 4, 6, 8].find((step) => step * power >= value) ?? 10);
}
