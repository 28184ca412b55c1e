// Numbers and times, as people read them.

import { h } from "./dom.js";

const AGES = [[86_400, "d"], [3600, "h"], [60, "min"], [1, "s"]];

export const number = (value) => value.toLocaleString("en");
export const count = (value, one, many = `${one}s`) =>
  `${number(value)} ${value === 1 ? one : many}`;
export const percent = (part, whole) => (whole ? `${Math.round((100 * part) / whole)}%` : "–");
export const words = (name) => name.replaceAll("_", " ");

export function size(mib) {
  const [scale, unit] = mib >= 2 ** 20 ? [2 ** 20, "TiB"] : mib >= 1024 ? [1024, "GiB"] : [1, "MiB"];
  return `${Number((mib / scale).toFixed(1))} ${unit}`;
}

export function duration(seconds) {
  const [length, unit] = AGES.find(([least]) => seconds >= least) ?? AGES.at(-1);
  return `${Math.floor(seconds / length)} ${unit}`;
}

export function ago(at) {
  if (!at) return "never";
  const seconds = (Date.now() - new Date(at)) / 1000;
  const text = seconds < 0 ? `in ${duration(-seconds)}` : `${duration(seconds)} ago`;
  return time(at, Math.abs(seconds) < 5 ? "just now" : text);
}

/** In UTC, like the logs that it will be compared with. The day is shown unless it is today. */
export function clock(at) {
  const [full, now] = [new Date(at).toISOString(), new Date().toISOString()];
  const day = full.slice(0, 10) === now.slice(0, 10) ? "" : `${full.slice(5, 10)} `;
  return time(at, day + full.slice(11, 19));
}

const time = (at, text) => h("time", { datetime: at, title: new Date(at).toISOString() }, text);
