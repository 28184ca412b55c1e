// @ts-check
// Charts of a sandbox's use. The API gives only current figures, so the page collects them.

/** @import { SandboxMetrics } from "#api" */
/** @import { Tab } from "./tabs.js" */

import { get, path } from "../api.js";
import { h } from "../dom.js";
import { size } from "../format.js";
import { live } from "../live.js";
import { empty, muted, panel } from "../parts.js";
import { chart } from "../widgets/chart.js";

const KEPT_SAMPLES = 300;
const REFRESHING = { periodMs: 1000, followsEvents: false };

/** @param {Tab} tab */
export function metricsTab({ id, sandbox, leaving }) {
  /** @type {(SandboxMetrics & { at: string })[]} */
  let samples = [];
  /** @param {AbortSignal} signal */
  async function load(signal) {
    const sample = await get(path`/sandboxes/${id}/metrics`, { seconds: 1 }, signal);
    samples = [...samples, { ...sample, at: new Date().toISOString() }].slice(-KEPT_SAMPLES);
  }
  /** @param {"cpu_percent" | "memory_mib" | "disk_mib"} name */
  const points = (name) => samples.map((sample) => ({ at: sample.at, value: sample[name] }));
  function draw() {
    const limits = sandbox();
    if (!limits) return empty("The sandbox has been deleted.");
    return h("div", { class: "charts" },
      chart({
        title: "CPU", points: points("cpu_percent"), format: (value) => `${Math.round(value)}%`,
        limit: { name: "vCPUs", value: 100 * limits.vcpus },
      }),
      chart({
        title: "Memory written", points: points("memory_mib"), format: size,
        limit: { name: "size", value: limits.memory_mib },
      }),
      chart({
        title: "Disk added", points: points("disk_mib"), format: size,
        limit: { name: "size", value: limits.disk_mib },
      }));
  }
  const view = live(leaving, load, draw, REFRESHING);
  return panel("Metrics", muted("Since you opened this tab"), view.element);
}
