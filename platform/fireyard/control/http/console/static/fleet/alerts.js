// @ts-check
// The fleet's active alerts.

/** @import { FleetStatus } from "#api" */

import { h } from "../dom.js";
import { notice } from "../parts.js";

/** @param {FleetStatus} fleet */
export function alertNotices(fleet) {
  return fleet.active_alerts.map(({ name, detail, runbook }) => {
    // Without FIREYARD_RUNBOOKS_URL, the link leads to the copy that the console serves.
    const { href } = new URL(runbook, `${location.origin}/console/`);
    const link = h("a", { href, target: "_blank", rel: "noopener noreferrer" }, "Open the runbook");
    return notice("bad", name, detail, " ", link);
  });
}
