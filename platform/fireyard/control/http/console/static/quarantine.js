import { call, path } from "./api.js";
import { confirm } from "./confirm.js";
import { h } from "./dom.js";
import { ago } from "./format.js";
import { button, code, muted, notice } from "./parts.js";

const REASON_CHARACTERS = 1000;

export function quarantineNotice({ at, reason, by_operator, checkpoint }) {
  return notice("bad", "Quarantined.", h("bdi", null, reason), " ",
    muted("(", ago(at), by_operator && ", by an operator", "; ",
      checkpoint ? ["evidence in checkpoint ", code(checkpoint)] : "no evidence stored yet", ")"));
}

/** With no `sandbox` it is not known which applies, so both are offered. */
export function quarantineActions(id, sandbox, identity, refresh) {
  if (identity.role !== "admin") return null;
  const route = path`/sandboxes/${id}/quarantine`;
  const impose = () => confirm({
    title: `Quarantine ${id}?`,
    verb: "Quarantine",
    consequence: "Its network is cut, it is paused, and a checkpoint is kept as evidence. " +
      "Nothing can wake or delete it until it is released.",
    fields: h("label", null, "Reason, which its owner can read",
      h("input", { name: "reason", required: true, maxlength: REASON_CHARACTERS, autocomplete: "off" })),
    act: (form) => call("POST", route, { json: { reason: form.get("reason") } }).finally(refresh),
  });
  const release = () => confirm({
    title: `Release ${id}?`,
    verb: "Release",
    consequence: "It has its network back, and runs again when it is next used. " +
      "The checkpoint stays.",
    act: () => call("DELETE", route).finally(refresh),
  });
  const held = sandbox?.quarantine;
  const mayRelease = !sandbox || (held && (identity.is_operator || !held.by_operator));
  return h("span", { class: "actions" },
    !held && button("Quarantine", impose, { class: "danger" }),
    mayRelease && button("Release", release));
}
