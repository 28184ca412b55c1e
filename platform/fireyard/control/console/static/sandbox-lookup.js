// Finding what the API will say of a sandbox.

import { get, path } from "./api.js";

/**
 * Returns `{sandbox, isForeign, isDeleted}`. Another organisation's is described only in its host's
 * list, so without `host`, or once it has left that host, there is no `sandbox`.
 */
export async function lookUp(id, { identity, host, signal }) {
  try {
    return { sandbox: await get(path`/sandboxes/${id}`, {}, signal) };
  } catch (error) {
    if (error.code === "sandbox_deleted") return { isDeleted: true };
    if (error.code !== "sandbox_not_found" || !identity.is_operator) throw error;
  }
  const sandbox = host && (await findOnHost(id, host, signal));
  if (!sandbox) await get(path`/sandboxes/${id}/events`, { limit: 1 }, signal); // It may not exist.
  return { sandbox, isForeign: true };
}

async function findOnHost(id, host, signal) {
  let cursor = null;
  try {
    do {
      const page = await get(path`/hosts/${host}/sandboxes`, { cursor }, signal);
      const found = page.items.find((sandbox) => sandbox.id === id);
      if (found) return found;
      cursor = page.next_cursor;
    } while (cursor);
  } catch (error) {
    if (error.code !== "not_found") throw error;
  }
  return null;
}
