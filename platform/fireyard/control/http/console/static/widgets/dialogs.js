// @ts-check
// Buttons that ask before they act, and a dialog for results.

/** @import { Content } from "./types.js" */

import { confirm } from "../confirm.js";
import { h } from "../dom.js";
import { button } from "../parts.js";

/**
 * @typedef {object} Question
 * @property {Content} consequence What will happen.
 * @property {Content} [fields]
 * @property {(form: FormData) => Promise<unknown>} act
 */

/**
 * A button that opens a confirmation. `ask` runs at the click, so its text is current.
 * @param {string} verb
 * @param {string} subject
 * @param {() => Question | Promise<Question>} ask
 * @param {"" | "primary" | "danger"} [style]
 */
export function action(verb, subject, ask, style = "") {
  const label = `${verb} ${subject}`;
  async function open() {
    const page = document.querySelector("main");
    try {
      const question = await ask();
      // During `ask`, the user may have left the page, or clicked again.
      if (!page?.isConnected || document.querySelector("dialog[open]")) return;
      confirm({ title: `${label}?`, verb, fields: null, ...question });
    } catch (error) {
      report(`Cannot ${verb.toLowerCase()} ${subject}`, messageOf(error));
    }
  }
  return button(verb, open, { "aria-label": label, class: style });
}

/**
 * @param {string} title
 * @param {Content[]} content
 */
export function report(title, ...content) {
  const dialog = h("dialog", { "aria-label": title, class: "report" },
    h("form", null, h("h2", null, title), h("div", null, content),
      h("footer", null, button("Close", () => dialog.close(), { class: "primary" }))));
  dialog.addEventListener("close", () => dialog.remove());
  document.body.append(dialog);
  dialog.showModal();
}

/** @param {unknown} error */
export const messageOf = (error) => (error instanceof Error ? error.message : String(error));
