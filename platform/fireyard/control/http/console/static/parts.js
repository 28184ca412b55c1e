// The pieces that pages are made of.

import { h } from "./dom.js";

const TONES = {
  running: "good", in_service: "good", allowed: "good", ready: "good", stored: "good", added: "good",
  moving: "busy", building: "busy", modified: "busy", removed: "bad",
  creating: "busy", on_trial: "busy", draining: "busy",
  paused: "warn", cordoned: "warn", tight: "warn", short: "warn",
  failed: "bad", refused: "bad", quarantined: "bad", lost: "bad", silent: "bad", critical: "bad",
};

export function badge(name, text = name.replaceAll("_", " ")) {
  return h("span", { class: `badge ${TONES[name] ?? ""}` }, text);
}

export const muted = (...content) => h("span", { class: "muted" }, content);
export const code = (text) => h("code", null, text);
export const button = (text, onclick, attributes) =>
  h("button", { type: "button", "data-key": text, onclick, ...attributes }, text);

export function empty(title, ...advice) {
  return h("div", { class: "empty" }, h("strong", null, title), h("p", null, advice));
}

export function notice(tone, title, ...content) {
  const role = tone === "bad" ? "alert" : "status";
  const attributes = { class: `notice ${tone}`, role, "data-key": title };
  return h("div", attributes, h("strong", null, title), " ", h("span", null, content));
}

export function panel(title, tools, ...content) {
  const heading = h("header", null, h("h2", null, title), tools);
  return h("section", { class: "panel", "aria-label": title, "data-key": title }, heading, content);
}

export function heading(title, ...rest) {
  return h("div", { class: "heading", "data-key": "heading" }, h("h1", null, title), rest);
}

export function facts(pairs) {
  const items = Object.entries(pairs).filter(([, value]) => value || value === 0);
  const item = ([name, value]) => h("div", null, h("dt", null, name), h("dd", null, value));
  return h("dl", { class: "facts" }, items.map(item));
}

/** `parts` maps a class to its share of `whole`. */
export function meter(label, whole, parts) {
  const segment = ([name, part]) =>
    h("span", { class: name, style: { width: `${whole ? (100 * part) / whole : 0}%` } });
  const attributes = { class: "meter", role: "img", "aria-label": label, title: label };
  return h("span", attributes, Object.entries(parts).map(segment));
}

/** Each column is `[heading, cell(item), class]`. A false one is left out. */
export function table(columns, items, keyOf = () => null) {
  const shown = columns.filter(Boolean);
  const head = shown.map(([name, , kind]) => h("th", { scope: "col", class: kind }, name));
  const row = (item) =>
    h("tr", { "data-key": keyOf(item) },
      shown.map(([, cell, kind]) => h("td", { class: kind }, cell(item))));
  return h("div", { class: "table" },
    h("table", null, h("thead", null, h("tr", null, head)), h("tbody", null, items.map(row))));
}

/** `options` maps a value to its text. */
export function choice(label, options, chosen, choose) {
  const option = ([value, text]) => h("option", { value, selected: value === chosen }, text);
  const onchange = (event) => choose(event.target.value);
  return h("select", { "aria-label": label, onchange }, Object.entries(options).map(option));
}

/** A place in a list whose cursors lead only forward. */
export class Paging {
  #cursors = [];

  get cursor() {
    return this.#cursors.at(-1) ?? null;
  }

  reset() {
    this.#cursors = [];
  }

  controls(next, refresh) {
    if (next === null && !this.#cursors.length) return null;
    // Not `disabled`, which would drop the keyboard's focus on reaching the last page.
    const step = (text, cursors, isPossible) => {
      const go = () => {
        this.#cursors = cursors;
        refresh();
      };
      return button(text, isPossible && go, { "aria-disabled": String(!isPossible) });
    };
    return h("footer", null,
      muted(`Page ${this.#cursors.length + 1}`),
      step("Previous", this.#cursors.slice(0, -1), this.#cursors.length > 0),
      step("Next", [...this.#cursors, next], next !== null));
  }
}
