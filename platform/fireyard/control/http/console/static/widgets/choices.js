// @ts-check
// Choices that are kept in the page's address.

import { choice } from "../parts.js";

const HOUR_MS = 3_600_000;

/**
 * A menu that loads the page again with the chosen value. The first option is the default.
 * @param {{ page: string, name: string, label: string }} parameter
 * @param {Record<string, string>} options
 * @param {URLSearchParams} query
 */
export function addressChoice({ page, name, label }, options, query) {
  const values = Object.keys(options);
  const value = values.find((it) => it === query.get(name)) ?? values[0];
  const element = choice(label, options, value, (/** @type {string} */ chosen) => {
    const changed = new URLSearchParams({ ...Object.fromEntries(query), [name]: chosen });
    const refocus = () => /** @type {HTMLElement | null} */ (
      document.querySelector(`select[aria-label="${label}"]`))?.focus();
    addEventListener("hashchange", refocus, { once: true });
    location.hash = `#/${page}?${changed}`;
  });
  return { value, element };
}

/**
 * @param {string} page
 * @param {Record<number, string>} periods By their length in hours.
 * @param {URLSearchParams} query
 */
export function periodChoice(page, periods, query) {
  const { value, element } =
    addressChoice({ page, name: "hours", label: "Period" }, periods, query);
  return { element, since: () => new Date(Date.now() - Number(value) * HOUR_MS).toISOString() };
}
