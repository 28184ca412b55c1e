// @ts-check
// The files that changed between two steps.

/** @import { FileChange } from "#api" */
/** @import { Content, Page } from "../widgets/types.js" */

import { call, path } from "../api.js";
import { h } from "../dom.js";
import { ON_REQUEST, live } from "../live.js";
import { Paging, badge, button, code, empty, muted, panel } from "../parts.js";
import { block, visible } from "../widgets/text.js";

const PAGE_ITEMS = 25;
/** @type {Record<string, string>} */
const LINE_STYLES = { "+": "good", "-": "bad", "@": "muted" };

/**
 * Each request starts a VM and can take minutes, so the diff is loaded once, with no time limit.
 * @param {string} id
 * @param {number} from
 * @param {number} to
 * @param {AbortSignal} leaving
 */
export function fileChanges(id, from, to, leaving) {
  const paging = new Paging();
  const route = path`/sandboxes/${id}/diff?from=${from}&to=${to}&patch=true&limit=${PAGE_ITEMS}`;
  /** @param {AbortSignal} signal */
  const load = (signal) =>
    call("GET", route + (paging.cursor ? path`&cursor=${paging.cursor}` : ""), { signal });
  /** @type {(page: Page<FileChange>) => Content} */
  const draw = ({ items, next_cursor }) => [
    items.length ? items.map(change) : empty("No file changed."),
    paging.controls(next_cursor, view.refresh),
  ];
  const view = live(leaving, load, draw, ON_REQUEST);
  return panel(`Files changed since step ${from}`, button("Refresh", view.refresh), view.element);
}

/** @param {FileChange} file */
function change(file) {
  /** @param {string} text */
  const line = (text) => h("span", { class: LINE_STYLES[text[0]] }, `${text}\n`);
  return h("div", { class: "entry", "data-key": file.path },
    h("p", null, badge(file.change), " ", code(visible(file.path)), " ", muted(file.note)),
    file.patch &&
      block(`Patch of ${file.path}`, visible(file.patch).trimEnd().split("\n").map(line)));
}
