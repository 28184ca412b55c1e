// @ts-check
// The fields of a dialog, and their values. The API validates every value.

import { h } from "../dom.js";

/** @typedef {Record<string, string | number | boolean>} Attributes */

const PLAIN = { autocomplete: "off", spellcheck: "false" };

/** @type {(label: string, name: string, attributes?: Attributes) => HTMLElement} */
export const field = (label, name, attributes) =>
  h("label", null, label, h("input", { name, ...PLAIN, ...attributes }));

/** @type {(label: string, name: string, attributes?: Attributes) => HTMLElement} */
export const textArea = (label, name, attributes) =>
  h("label", null, label, h("textarea", { name, rows: 2, ...PLAIN, ...attributes }));

/** @type {(label: string, name: string) => HTMLElement} */
export const checkbox = (label, name) =>
  h("label", { class: "checkbox" }, h("input", { name, type: "checkbox" }), label);

/**
 * A blank field is undefined, which JSON leaves out, so the API's default applies.
 * @param {FormData} form
 * @param {string} name
 */
export const textOf = (form, name) => String(form.get(name) ?? "").trim() || undefined;

/** @type {(form: FormData, name: string) => number | undefined} */
export const numberOf = (form, name) => (textOf(form, name) ? Number(form.get(name)) : undefined);

/** @type {(form: FormData, name: string) => string[]} */
export const linesOf = (form, name) =>
  (textOf(form, name) ?? "").split("\n").map((line) => line.trim()).filter(Boolean);
