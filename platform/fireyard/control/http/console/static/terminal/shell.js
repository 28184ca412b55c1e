// A login shell in a sandbox, over the API's commands.

import { Problem, call, events, path } from "../api.js";

const LOGIN_SHELL = 'exec "${SHELL:-/bin/sh}" -l';
const RETRY_MS = 1000;
const WRITE_BYTES = 64 * 1024;
const UNSENT_CHARACTERS = 1024 * 1024;

export class Shell {
  #route;
  #ending = new AbortController();
  #unsent = "";
  #size = null;
  #isSending = false;
  #tell;

  /** `tell(text)` reports trouble that does not end the shell, and `tell("")` that it is over. */
  constructor(tell) {
    this.#tell = tell;
  }

  /** Passes the output to `show` until the shell exits, and returns the exit. */
  async run(sandboxId, size, show) {
    const commands = path`/sandboxes/${sandboxId}/commands`;
    const json = { command: LOGIN_SHELL, pty: size, stdin: true, background: true };
    try {
      const { id } = await call("POST", commands, { json });
      this.#route = commands + path`/${id}`;
      this.#send();
      const exit = await this.#follow(show);
      this.#route = null;
      return exit;
    } finally {
      this.hangUp();
    }
  }

  write(text) {
    if (this.#unsent.length + text.length > UNSENT_CHARACTERS) {
      return this.#tell("Input was dropped: at most 1 MiB may be waiting.");
    }
    this.#unsent += text;
    this.#send();
  }

  resize(size) {
    this.#size = size;
    this.#send();
  }

  hangUp() {
    this.#ending.abort();
    if (!this.#route) return;
    const options = { json: { signal: "SIGHUP", wake: false }, keepalive: true };
    call("POST", `${this.#route}/signal`, options).catch(() => {}); // Nobody is left to tell.
    this.#route = null;
  }

  #follow(show) {
    const decoder = new TextDecoder();
    let offset = "0";
    return this.#patiently(async (signal) => {
      for await (const { name, id, data } of events(`${this.#route}/events`, offset, signal)) {
        offset = id ?? offset;
        if (name === "start") this.#tell("");
        else if (name === "exit") return data;
        else if (name === "error") throw new Problem(data);
        else if (name === "gap") show(`\r\n[${data.dropped_bytes} bytes were dropped]\r\n`);
        else show(decoder.decode(bytesOf(data), { stream: true }));
      }
      throw new Problem({ status: 0, detail: "The stream was cut." });
    });
  }

  /** One request at a time, so that keys arrive in order. */
  async #send() {
    if (this.#isSending) return;
    this.#isSending = true;
    try {
      while (this.#route && (this.#size || this.#unsent)) {
        const [size, bytes] = [this.#size, new TextEncoder().encode(this.#unsent)];
        [this.#size, this.#unsent] = [null, ""];
        if (size) await this.#post("resize", { json: size });
        for (let start = 0; start < bytes.length; start += WRITE_BYTES) {
          await this.#post("stdin", { body: bytes.subarray(start, start + WRITE_BYTES) });
        }
      }
    } catch (error) {
      if (!this.#ending.signal.aborted) this.#tell(`Input was lost. ${error.message}`);
    }
    this.#isSending = false;
  }

  async #post(action, options) {
    const headers = { "Idempotency-Key": crypto.getRandomValues(new Uint32Array(4)).join("-") };
    await this.#patiently((signal) =>
      call("POST", `${this.#route}/${action}`, { ...options, headers, signal }));
    if (!this.#ending.signal.aborted) this.#tell("");
  }

  async #patiently(attempt) {
    const { signal } = this.#ending;
    for (;;) {
      signal.throwIfAborted();
      try {
        return await attempt(signal);
      } catch (error) {
        signal.throwIfAborted();
        // A 502 with a code is the guest's own failure. One without is a load balancer's.
        if (!error.mayPass || (error.status === 502 && error.code)) throw error;
        this.#tell(`Reconnecting. ${error.message}`);
        await new Promise((resume) => setTimeout(resume, RETRY_MS));
      }
    }
  }
}

function bytesOf({ text, base64 }) {
  if (!base64) return new TextEncoder().encode(text);
  return Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
}
