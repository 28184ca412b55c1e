// @ts-check
// The dialog that creates a sandbox.

/** @import { CreateSandbox, SetNetwork } from "#api" */

import { call, path } from "../api.js";
import { h } from "../dom.js";
import { action } from "../widgets/dialogs.js";
import { checkbox, field, linesOf, numberOf, textArea, textOf } from "../widgets/fields.js";

/** @param {string} [template] */
export function createAction(template) {
  const subject = template ? `a sandbox from ${template}` : "a sandbox";
  return action(template ? "Start" : "Create", subject, () => ({
    consequence: "The sandbox starts at once, and counts against the organisation's quota.",
    fields: [
      field("Template", "template", { value: template ?? "", placeholder: "base" }),
      !template && field("Or an image", "image", { placeholder: "python:3.13-slim" }),
      h("div", { class: "pair" },
        field("vCPUs", "vcpus", { type: "number", min: 1 }),
        field("Memory in MiB", "memory_mib", { type: "number", min: 1 })),
      textArea("Allow, one entry per line", "allow", { placeholder: "pypi:read" }),
      textArea("Ask before sending", "ask", { placeholder: "POST api.example.com" }),
      checkbox("Save a step after each command", "history"),
    ],
    async act(form) {
      const { id } = await call("POST", "/sandboxes", { json: requestOf(form) });
      location.hash = path`#/sandboxes/${id}`;
    },
  }), template ? "" : "primary");
}

/**
 * @param {FormData} form
 * @returns {Partial<Omit<CreateSandbox, "network">> & { network?: Partial<SetNetwork> }}
 */
function requestOf(form) {
  const [allow, ask] = [linesOf(form, "allow"), linesOf(form, "ask")];
  return {
    template: textOf(form, "template"),
    image: textOf(form, "image"),
    vcpus: numberOf(form, "vcpus"),
    memory_mib: numberOf(form, "memory_mib"),
    network: allow.length || ask.length ? { allow, ask } : undefined,
    history: form.has("history"),
  };
}
