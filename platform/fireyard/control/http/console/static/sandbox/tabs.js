// @ts-check
// The tabs of a sandbox's page. Changing the tab keeps the terminal open.

/** @import { SandboxInfo } from "#api" */
/** @import { Content, Visit } from "../widgets/types.js" */

import { h } from "../dom.js";
import { egress } from "../egress.js";
import { timeline } from "../timeline.js";
import { checkpointsTab } from "./checkpoints.js";
import { filesTab } from "./files.js";
import { historyTab } from "./history.js";
import { metricsTab } from "./metrics.js";
import { portsTab } from "./ports.js";

/**
 * @typedef {object} Tab
 * @property {string} id The sandbox's id.
 * @property {() => SandboxInfo | undefined} sandbox The latest state. Undefined once deleted.
 * @property {URLSearchParams} query
 * @property {AbortSignal} leaving
 * @property {(text: Content, query: Record<string, string>, attributes?: object) => Node} link
 *   A link to another place in the same tab.
 * @property {(query: Record<string, string>) => void} go
 */

/** @param {Tab} tab */
const eventsTab = ({ id, leaving }) =>
  h("div", { class: "columns" }, timeline(id, leaving).element, egress(id, leaving));

/** @type {Record<string, (tab: Tab) => Content>} */
const TABS = {
  events: eventsTab, files: filesTab, history: historyTab,
  checkpoints: checkpointsTab, ports: portsTab, metrics: metricsTab,
};

/**
 * @param {Visit} visit
 * @param {() => SandboxInfo | undefined} sandbox
 * @param {boolean} isForeign An operator sees only the events of another organisation's sandbox.
 */
export function sandboxTabs({ item: id, query: firstQuery, leaving }, sandbox, isForeign) {
  if (isForeign) return eventsTab(/** @type {Tab} */ ({ id, leaving }));
  const element = h("div", { class: "stack" });
  let shown = new AbortController();

  /** @param {Record<string, string>} query */
  const address = (query) => `#/sandboxes/${id}?${new URLSearchParams(query)}`;

  /** @param {Record<string, string>} query */
  function go(query) {
    const focused = /** @type {HTMLElement | null} */ (document.activeElement)?.dataset.key;
    history.pushState(null, "", address(query));
    show(new URLSearchParams(query));
    const again = element.querySelector(`[data-key="${CSS.escape(focused ?? "")}"]`);
    /** @type {HTMLElement} */ (again ?? element.lastChild).focus({ preventScroll: true });
  }

  /** @type {Tab["link"]} */
  function link(text, query, attributes) {
    /** @param {MouseEvent} event */
    function onclick(event) {
      if (event.ctrlKey || event.metaKey || event.shiftKey) return;
      event.preventDefault();
      go(query);
    }
    return h("a", { href: address(query), onclick, ...attributes }, text);
  }

  /** @param {URLSearchParams} query */
  function show(query) {
    shown.abort();
    shown = new AbortController();
    const tab = Object.keys(TABS).find((name) => name === query.get("tab")) ?? "events";
    const links = Object.keys(TABS).map((name) =>
      link(name[0].toUpperCase() + name.slice(1), { tab: name },
        { "aria-current": name === tab && "page", "data-key": name }));
    const content = TABS[tab]({
      id, sandbox, query,
      leaving: AbortSignal.any([leaving, shown.signal]),
      link: (text, place, attributes) => link(text, { tab, ...place }, attributes),
      go: (place) => go({ tab, ...place }),
    });
    element.replaceChildren(
      h("nav", { class: "tabs", "aria-label": "Parts of the sandbox" }, links),
      h("div", { class: "stack", tabindex: -1 }, content));
  }

  show(firstQuery);
  return element;
}
