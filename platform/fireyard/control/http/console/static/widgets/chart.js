// @ts-check
// A line chart of one value over time.

import { h } from "../dom.js";
import { clock } from "../format.js";
import { muted } from "../parts.js";

const SIDE = 100;

/**
 * @param {object} chart
 * @param {string} chart.title
 * @param {{ at: string, value: number }[]} chart.points Oldest first, and at least one.
 * @param {(value: number) => string} chart.format
 * @param {{ name: string, value: number }} chart.limit Drawn as a dashed line.
 */
export function chart({ title, points, format, limit }) {
  const [first, last] = [points[0], points[points.length - 1]];
  const peak = Math.max(...points.map(({ value }) => value));
  const top = 1.05 * Math.max(peak, limit.value, 1);
  const span = Date.parse(last.at) - Date.parse(first.at);
  /** @param {number} value */
  const y = (value) => SIDE * (1 - value / top);
  const line = span
    ? points.map(({ at, value }) =>
      `${(SIDE * (Date.parse(at) - Date.parse(first.at))) / span},${y(value)}`).join(" ")
    : `0,${y(last.value)} ${SIDE},${y(last.value)}`;
  const summary = `latest ${format(last.value)}, peak ${format(peak)}`;
  const picture = shape("svg", {
    viewBox: `0 0 ${SIDE} ${SIDE}`, preserveAspectRatio: "none",
    role: "img", "aria-label": `${title}: ${summary}`,
  });
  picture.append(
    shape("polygon", { points: `0,${SIDE} ${line} ${SIDE},${SIDE}` }),
    shape("polyline", { points: line }),
    shape("polyline", { class: "limit", points: `0,${y(limit.value)} ${SIDE},${y(limit.value)}` }));
  return h("figure", { class: "chart", "data-key": title },
    h("figcaption", null, h("strong", null, title), muted(summary)),
    picture,
    h("p", { class: "muted" },
      clock(first.at),
      h("span", null, `- - ${limit.name}: ${format(limit.value)}`),
      h("span", null, clock(last.at), " UTC")));
}

/**
 * @param {string} tag
 * @param {Record<string, string>} attributes
 */
function shape(tag, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}
