// @ts-check
// The progress of a drain. Both hosts reserve room for a moving sandbox, which is counted once.

/** @import { FleetEvent, FleetStatus, HostInfo } from "#api" */

import { count } from "../format.js";

/** @param {number} amount */
export const sandboxCount = (amount) => count(amount, "sandbox", "sandboxes");

/**
 * @param {HostInfo} host
 * @param {FleetStatus} fleet
 */
export const heldBy = (host, fleet) =>
  Math.max(0, host.used_sandboxes - fleet.moves.filter((it) => it.to_host === host.name).length);

/**
 * Returns a sentence about a drain that is under way or finished, or else null.
 * @param {HostInfo} host
 * @param {FleetStatus} fleet
 */
export function drainProgress(host, fleet) {
  const left = heldBy(host, fleet);
  if (host.status === "cordoned" && !left) return "Drained: no sandbox is left.";
  if (host.status !== "draining") return null;
  const moving = fleet.moves.filter((move) => move.from_host === host.name).length;
  return `Draining: ${sandboxCount(left)} left, ${moving} moving now.`;
}

/**
 * @param {HostInfo} host
 * @param {FleetStatus} fleet
 * @returns {FleetEvent[]}
 */
export const eventsOf = (host, fleet) =>
  fleet.events.filter(({ detail }) => detail.split(/[.,:;]?(?:\s|$)/).includes(host.name));
