// @ts-check
// A sandbox's exposed ports.

/** @import { PortInfo } from "#api" */
/** @import { Column, Content, Page } from "../widgets/types.js" */
/** @import { Tab } from "./tabs.js" */

import { call, get, path } from "../api.js";
import { h } from "../dom.js";
import { live } from "../live.js";
import { code, empty, muted, panel, table } from "../parts.js";
import { action } from "../widgets/dialogs.js";
import { checkbox, field, textOf } from "../widgets/fields.js";

/** @param {Tab} tab */
export function portsTab({ id, leaving }) {
  const route = path`/sandboxes/${id}/ports`;
  /** @param {PortInfo} exposed */
  const close = ({ port }) => action("Unexpose", `port ${port}`, () => ({
    consequence: "The port's link and token stop working. The server in the sandbox keeps running.",
    act: () => call("DELETE", `${route}/${port}`).then(view.refresh),
  }));
  /** @type {Column<PortInfo>[]} */
  const columns = [
    ["Port", (exposed) => exposed.port, "whole"],
    ["Access", (exposed) => (exposed.public ? "Public" : "With the token in the link"), "whole"],
    ["Link", (exposed) => linkTo(id, exposed), "wide"],
    ["Actions", close, "number"],
  ];
  /** @type {(page: Page<PortInfo>) => Content} */
  const draw = ({ items }) => (items.length
    ? table(columns, items, /** @type {any} */ ((/** @type {PortInfo} */ it) => it.port))
    : empty("No port is exposed.", "Expose a port to open a server that runs in the sandbox."));
  const view = live(leaving, (/** @type {AbortSignal} */ signal) => get(route, {}, signal), draw);
  const expose = action("Expose", "a port", () => ({
    consequence: "Anyone who has the port's link can reach the server, and so wake the sandbox.",
    fields: [
      field("Port", "port", { type: "number", min: 1, max: 65535, required: true }),
      checkbox("Public: needs no token", "public"),
    ],
    act: (form) =>
      call("PUT", `${route}/${textOf(form, "port")}`, { json: { public: form.has("public") } })
        .then(view.refresh),
  }));
  return panel("Ports", expose, view.element);
}

/**
 * @param {string} id
 * @param {PortInfo} exposed
 */
function linkTo(id, { port, url, token }) {
  if (!url) {
    const forward = code(`fireyard sandbox forward ${id} -L ${port}`);
    return muted("The platform has no domain for ports. Run ", forward);
  }
  const href = url + (token ? path`?fireyard_token=${token}` : "");
  return h("a", { href, target: "_blank", rel: "noopener noreferrer" }, url);
}
