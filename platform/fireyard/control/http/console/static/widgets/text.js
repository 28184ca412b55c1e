// @ts-check
// Text that comes from users and guests.

import { path } from "../api.js";
import { h } from "../dom.js";
import { size } from "../format.js";

// eslint-disable-next-line no-control-regex
const TERMINAL_SEQUENCE = /\x1b\[[0-?]*[ -/]*[@-~]|\r(?=\n)/g;
const INVISIBLE = /[^\P{Cc}\n\t]|\p{Bidi_Control}/gu;

/**
 * Spells out the characters that could hide or reorder their neighbours.
 * @param {string} text
 */
export const visible = (text) =>
  text.replace(INVISIBLE, (it) => `\\u${it.charCodeAt(0).toString(16).padStart(4, "0")}`);

/**
 * A program's output, without its colours.
 * @param {string} text
 */
export const plainOutput = (text) =>
  visible(text.replace(TERMINAL_SEQUENCE, "").replaceAll("\r", "\n"));

/**
 * A block that the keyboard can scroll.
 * @param {string} label
 * @param {import("./types.js").Content} content
 */
export const block = (label, content) =>
  h("pre", { tabindex: 0, role: "group", "aria-label": label }, content);

/** @param {number} count */
export function bytes(count) {
  if (count < 1024) return `${count} B`;
  return count < 2 ** 20 ? `${(count / 1024).toFixed(1)} KiB` : size(count / 2 ** 20);
}

/** @param {string} id */
export const sandboxLink = (id) => h("a", { class: "id", href: path`#/sandboxes/${id}` }, id);
