// @ts-check
// Credentials, which the gateway adds to requests. The API never returns their values.

/** @import { CredentialInfo } from "#api" */
/** @import { Column, Visit } from "../widgets/types.js" */

import { call, path } from "../api.js";
import { h } from "../dom.js";
import { ago } from "../format.js";
import { empty, heading, panel } from "../parts.js";
import { action } from "../widgets/dialogs.js";
import { field, linesOf, textArea, textOf } from "../widgets/fields.js";
import { pagedList } from "../widgets/list.js";

const valueField = () =>
  field("Value", "value", { type: "password", required: true, autocomplete: "new-password" });

/** @param {Visit} visit */
export function credentialsPage({ leaving }) {
  /** @param {CredentialInfo} credential */
  const actions = ({ id, name }) =>
    h("span", { class: "actions" },
      action("Rotate", `credential ${name}`, () => ({
        consequence: "Running sandboxes use the new value from their next request.",
        fields: valueField(),
        act: (form) =>
          call("PATCH", path`/credentials/${id}`, { json: { value: textOf(form, "value") } })
            .then(list.refresh),
      })),
      action("Revoke", `credential ${name}`, () => ({
        consequence: "The gateway stops adding the credential. Its issuer still accepts it.",
        act: () => call("DELETE", path`/credentials/${id}`).then(list.refresh),
      }), "danger"));
  /** @type {Column<CredentialInfo>[]} */
  const columns = [
    ["Credential", (credential) => credential.name, "whole"],
    ["Scope", ({ scope, project, sandbox }) => `${scope} ${sandbox ?? project ?? ""}`, "whole"],
    ["Hosts", (credential) => credential.hosts.join(", "), "wide"],
    ["Requests", ({ methods, path_prefix }) => `${methods ?? "Any"} ${path_prefix}`, "whole"],
    ["Header", (credential) => credential.header, "whole"],
    ["Version", (credential) => credential.version, "number"],
    ["Created", (credential) => ago(credential.created_at), "number"],
    ["Actions", actions, "number"],
  ];
  const list = pagedList({
    leaving, columns,
    route: "/credentials",
    key: (credential) => credential.id,
    empty: () =>
      empty("There are no credentials.", "A sandbox can use a credential, but cannot read it."),
  });
  return [
    heading("Credentials", h("span", { class: "actions" }, createAction(list.refresh))),
    panel("In use", null, list.element),
  ];
}

/** @param {() => unknown} refresh */
function createAction(refresh) {
  return action("Create", "a credential", () => ({
    consequence: "The gateway adds the value to the requests that this project's sandboxes send " +
      "to these hosts. A sandbox's network policy must also allow the hosts.",
    fields: [
      field("Name", "name", { required: true }),
      valueField(),
      textArea("Hosts, one per line", "hosts", { required: true, placeholder: "api.example.com" }),
      h("div", { class: "pair" },
        field("Path prefix", "path_prefix", { placeholder: "/" }),
        field("Header", "header", { placeholder: "Authorization" }),
        field("User name, for Basic", "username"),
        field("Placeholder variable", "env", { placeholder: "API_KEY" })),
    ],
    act(form) {
      const texts = ["name", "value", "path_prefix", "header", "username", "env"]
        .map((name) => [name, textOf(form, name)]);
      const json = { ...Object.fromEntries(texts), hosts: linesOf(form, "hosts") };
      return call("POST", "/credentials", { json }).then(refresh);
    },
  }), "primary");
}
