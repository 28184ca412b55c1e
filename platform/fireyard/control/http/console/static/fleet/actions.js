// @ts-check
// What an operator can do to a host. Each confirmation is written from the fleet's current state.

/** @import { DrainPlan, Fenced, FleetStatus, HostInfo, RecoveredSandbox } from "#api" */
/** @import { Column } from "../widgets/types.js" */
/** @import { Question } from "../widgets/dialogs.js" */

import { call, get, path } from "../api.js";
import { h } from "../dom.js";
import { count, duration, words } from "../format.js";
import { notice, table } from "../parts.js";
import { action, report } from "../widgets/dialogs.js";
import { checkbox } from "../widgets/fields.js";
import { heldBy, sandboxCount } from "./drain.js";

/** @typedef {(step: string, json?: object) => Promise<any>} Post */

/** @type {Column<RecoveredSandbox>[]} */
const RECOVERY_COLUMNS = [
  ["Sandbox", (it) => h("span", { class: "id" }, it.sandbox), "whole"],
  ["Organisation", (it) => it.organisation],
  ["Outcome", (it) => [words(it.outcome), " ", it.detail, " ", it.volume_loss]],
  ["Work lost", (it) => (it.lost_seconds ? duration(it.lost_seconds) : "–"), "number"],
];

/**
 * @param {HostInfo} host
 * @param {FleetStatus} fleet
 * @param {() => unknown} refresh
 * @param {{ withRecover?: boolean }} [options] Offer Recover even for a host that has come back.
 */
export function hostActions(host, fleet, refresh, { withRecover = false } = {}) {
  const { name, status, is_ready: isReady } = host;
  const held = heldBy(host, fleet);
  const isEnding = status === "ending" || ["termination", "spot"].includes(host.cause ?? "");
  /** @type {Post} */
  const post = (step, json) =>
    call("POST", path`/hosts/${name}/${step}`, { json }).finally(refresh);
  return h("span", { class: "actions" },
    !isEnding && status !== "cordoned" && action("Cordon", name, () => ({
      consequence: `The host takes no new sandboxes, and keeps its ${sandboxCount(held)}. ` +
        stopOfDrain(host),
      fields: lastHostWarning(host, fleet),
      act: () => post("cordon"),
    })),
    !isEnding && status !== "in_service" && action("Uncordon", name, () => ({
      consequence: `The host takes new sandboxes again. ${stopOfDrain(host)}`,
      fields: status === "on_trial" &&
        notice("warn", "The host has not passed its canary checks.", "This skips the checks."),
      act: () => post("uncordon"),
    })),
    !isEnding && isReady && (status === "cordoned" ? held > 0 : status !== "draining") &&
      action("Drain", name, () => askToDrain(host, fleet, post)),
    !isReady && held > 0 && action("Fence", name, () => askToFence(held, post), "danger"),
    (isReady ? withRecover : !held) && action("Recover", name, () => askToRecover(name, post)));
}

/** @param {HostInfo} host */
const stopOfDrain = (host) =>
  (host.status === "draining" ? "The drain stops, but moves that have begun will finish." : "");

/**
 * @param {HostInfo} host
 * @param {FleetStatus} fleet
 */
function lastHostWarning(host, fleet) {
  const serving = fleet.hosts.filter((it) => it.is_ready && it.status === "in_service");
  return serving.every((it) => it.name === host.name) &&
    notice("bad", "No host will be left in service.",
      "Creates and resumes will fail until another host is in service.");
}

/**
 * @param {HostInfo} host
 * @param {FleetStatus} fleet
 * @param {Post} post
 * @returns {Promise<Question>}
 */
async function askToDrain(host, fleet, post) {
  /** @type {DrainPlan} */
  const plan = await get(path`/hosts/${host.name}/drain-plan`);
  const movable = plan.moves.filter((move) => move.destination).length;
  const stuck = plan.moves.length - movable;
  return {
    consequence: [
      "The host takes no new sandboxes until it is uncordoned.",
      movable > 0 && ` ${sandboxCount(movable)} will pause and move, with all processes.`,
      stuck > 0 && ` ${sandboxCount(stuck)} cannot move now, and will stay until there is room.`,
    ],
    fields: [
      lastHostWarning(host, fleet),
      plan.obstacles.length > 0 &&
        notice("warn", "The drain cannot finish yet.", plan.obstacles.join(" ")),
    ],
    act: () => post("drain"),
  };
}

/**
 * @param {number} held
 * @param {Post} post
 * @returns {Question}
 */
function askToFence(held, post) {
  const isOff = checkbox("I have checked that the host is off", "is_off");
  isOff.querySelector("input")?.setAttribute("required", "");
  return {
    consequence: `${sandboxCount(held)} will be marked as failed, and will lose all work since ` +
      "the last save. If the host is only unreachable, waiting loses nothing.",
    fields: isOff,
    async act() {
      /** @type {Fenced} */
      const { recoverable, never_saved: neverSaved, lost_volumes: volumes } = await post("fence");
      report("The host is fenced",
        `${sandboxCount(recoverable.length)} can be recovered: choose Recover. `,
        `${sandboxCount(neverSaved.length)} had no save. `,
        `${count(volumes.length, "volume")} lost data.`);
    },
  };
}

/**
 * @param {string} name
 * @param {Post} post
 * @returns {Promise<Question>}
 */
async function askToRecover(name, post) {
  /** @type {{ items: RecoveredSandbox[] }} */
  const { items } = await post("recover", { dry_run: true });
  if (!items.length) throw new Error("No sandbox has failed with this host.");
  return {
    consequence: "Each sandbox that failed with the host returns to its last save, as below.",
    fields: [
      table(RECOVERY_COLUMNS, items),
      items.some(({ outcome }) => outcome === "has_disk") &&
        checkbox("Boot the disks that still exist, which keeps files but not processes", "disks"),
    ],
    async act(form) {
      const done = await post("recover", { from_disk: form.has("disks") });
      report(`Recovery of ${name}`, table(RECOVERY_COLUMNS, done.items));
    },
  };
}
