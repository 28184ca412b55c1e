// @ts-check
// The buttons that change a sandbox's state.

/** @import { SandboxInfo } from "#api" */
/** @import { Content } from "../widgets/types.js" */

import { call, path } from "../api.js";
import { h } from "../dom.js";
import { ago } from "../format.js";
import { action } from "../widgets/dialogs.js";
import { field, textOf } from "../widgets/fields.js";

/**
 * @param {SandboxInfo} sandbox
 * @param {() => unknown} refresh
 */
export function lifecycleActions(sandbox, refresh) {
  const { id, state, saved_at: savedAt } = sandbox;
  const route = path`/sandboxes/${id}`;
  /** @type {(step: string, json?: object) => Promise<unknown>} */
  const post = (step, json) => call("POST", `${route}/${step}`, { json }).finally(refresh);
  const isAlive = ["running", "paused", "suspended"].includes(state);
  return h("span", { class: "actions" },
    ["paused", "suspended"].includes(state) && action("Resume", id, () => ({
      consequence: "The sandbox's processes continue, and it counts against the quota.",
      act: () => post("resume"),
    }), "primary"),
    state === "failed" && savedAt && action("Recover", id, () => ({
      consequence: ["The sandbox returns to its save of ", ago(savedAt), ". Later work is lost."],
      act: () => post("resume", { recover: true }),
    }), "primary"),
    ["running", "paused"].includes(state) && action("Suspend", id, () => ({
      consequence: "The sandbox's memory and disk are stored, and its VM is removed. Its " +
        "processes continue when it is resumed, but their network connections end.",
      act: () => post("suspend"),
    })),
    isAlive && forkAction(id),
    isAlive && action("Checkpoint", id, () => ({
      consequence: "The sandbox's memory and disk are stored, so that you can roll back to them.",
      fields: field("Name, if you want one", "name"),
      act: (form) => post("checkpoints", { name: textOf(form, "name") }),
    })),
    action("Delete", id, () => ({
      consequence: "The sandbox's processes and files are lost. Its volumes, the checkpoints " +
        "that you made and its history are kept.",
      act: () => call("DELETE", route).finally(refresh),
    }), "danger"));
}

/**
 * @param {string} id
 * @param {number} [step]
 */
export function forkAction(id, step) {
  const subject = step === undefined ? id : `from step ${step}`;
  return action("Fork", subject, () => ({
    consequence: "A new sandbox starts with the same files and processes. " +
      "This sandbox does not change.",
    async act() {
      const { items } = await call("POST", path`/sandboxes/${id}/fork`, { json: { step } });
      location.hash = path`#/sandboxes/${items[0].id}`;
    },
  }));
}

/**
 * @param {string} id
 * @param {string} name What the user knows the target as.
 * @param {{ checkpoint: string } | { step: number }} target
 * @param {Content} time
 */
export function rollbackAction(id, name, target, time) {
  return action("Roll back", `to ${name}`, () => ({
    consequence: ["The sandbox returns to its state of ", time, ". Its later changes to files, " +
      "processes and volumes are undone, and an open shell ends."],
    act: () => call("POST", path`/sandboxes/${id}/rollback`, { json: target }),
  }), "danger");
}
