"use strict";

const $ = (id) => document.getElementById(id);

/** Appends a new element. Text always goes in as text, never as markup. */
function add(parent, tag, className = "", text = "") {
  const element = document.createElement(tag);
  element.className = className;
  element.textContent = text;
  parent.append(element);
  return element;
}

/** A request that failed. `status` is 0 if the server did not answer, and `field` is the one that it blames, if any. */
class Failure extends Error {
  constructor(message, status = 0, field = null) {
    super(message);
    this.status = status;
    this.field = field;
  }
}

/** Sends a request with the key that has been typed, and gives the reply whatever its status. */
async function send(path, options = {}) {
  const headers = { "content-type": "application/json" };
  const key = $("key").value.trim();
  if (key) {
    // A header carries bytes, and the server compares them with the key's UTF-8.
    headers.authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  }
  try {
    return await fetch(path, { headers, ...options });
  } catch {
    throw new Failure("The server cannot be reached.");
  }
}

/** As `send`, but a refusal is thrown. */
async function call(path, options = {}) {
  const reply = await send(path, options);
  if (reply.ok) return reply;
  if (reply.status === 401) {
    const hasKey = Boolean($("key").value.trim());
    throw new Failure(hasKey ? "The server does not accept this API key." : "Enter the server's API key.", 401);
  }
  const { error } = await reply.json().catch(() => ({}));
  const message = error?.message ?? error ?? reply.statusText;
  throw new Failure(`${message} (status ${reply.status})`, reply.status, error?.param);
}

async function getJson(path, signal) {
  return (await call(path, { signal })).json();
}

/** Yields a reply's text as it arrives. */
async function* textOf(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  while (true) {
    const part = await reader.read().catch(() => {
      throw new Failure("The connection was lost.");
    });
    if (part.done) return;
    yield part.value;
  }
}
