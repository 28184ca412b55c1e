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
    if (error.code !== "sandbox_not_found") throw error;
  }
  const sandbox = identity.is_operator && host && (await findOnHost(id, host, signal));
  if (sandbox) return { sandbox, isForeign: true };
  // A timeline outlives its sandbox. If there is none either, this throws.
  const { items } = await get(path`/sandboxes/${id}/events`, { limit: 10 }, signal);
  return items.some(({ kind }) => kind === "deleted") ? { isDeleted: true } : { isForeign: true };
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
