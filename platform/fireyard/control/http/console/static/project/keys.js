// @ts-check
// The organisation's API keys.

/** @import { ApiKey } from "#api" */
/** @import { Column, Visit } from "../widgets/types.js" */

import { call, path } from "../api.js";
import { h } from "../dom.js";
import { ago } from "../format.js";
import { code, empty, heading, muted, panel } from "../parts.js";
import { action, report } from "../widgets/dialogs.js";
import { checkbox, field, textOf } from "../widgets/fields.js";
import { pagedList } from "../widgets/list.js";
import { block } from "../widgets/text.js";

/** @param {Visit} visit */
export function keysPage({ identity, leaving }) {
  /** @param {ApiKey} key */
  const revoke = ({ id, name }) => action("Revoke", `key ${name}`, () => ({
    consequence: [
      "The key stops working at once, and its builds end. Its sandboxes keep running.",
      id === identity.id && h("strong", null, " You are signed in with this key."),
    ],
    act: () => call("DELETE", path`/keys/${id}`).then(list.refresh),
  }), "danger");
  /** @type {Column<ApiKey>[]} */
  const columns = [
    ["Name", (key) => [key.name, key.id === identity.id && muted(" (signed in)")], "wide"],
    ["Key", (key) => code(`…${key.hint}`), "whole"],
    ["Project", (key) => key.project, "whole"],
    ["Role", (key) => [key.role, key.can_approve && ", can approve"], "whole"],
    ["Created", (key) => ago(key.created_at), "number"],
    ["Actions", (key) => (key.revoked_at ? muted("Revoked") : revoke(key)), "number"],
  ];
  const list = pagedList({
    leaving, columns,
    route: "/keys",
    key: (key) => key.id,
    empty: () => empty("There are no keys."),
  });
  const add = action("Create", "a key", () => ({
    consequence: "The key can create and use the sandboxes of its project.",
    fields: [
      field("Name", "name", { required: true }),
      field("Project", "project", { value: identity.project }),
      checkbox("Can answer approvals", "can_approve"),
      checkbox("Admin: can manage the whole organisation", "admin"),
    ],
    async act(form) {
      const json = {
        name: textOf(form, "name"),
        project: textOf(form, "project"),
        role: form.has("admin") ? "admin" : "user",
        can_approve: form.has("can_approve"),
      };
      const { key } = await call("POST", "/keys", { json });
      list.refresh();
      report("Copy the key now", "The key is not shown again.", block("New key", key));
    },
  }), "primary");
  return [
    heading("Keys", h("span", { class: "actions" }, add)),
    panel(`Organisation ${identity.organisation}`, null, list.element),
  ];
}
