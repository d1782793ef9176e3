// What the list and the panel share. All text goes in as textContent, so none is read as markup.
const ABORT_MILLISECONDS = 30000;

export const byId = (id) => document.getElementById(id);

// The service answered, and said no. Any other failure of `ask` means that it did not answer.
export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export function address(path) {
  // A browser refuses to fetch an address that holds a password, as the page's own may.
  return new URL(`api/v1/${path}`, location.origin + location.pathname).href;
}

export async function ask(path, options) {
  const signal = AbortSignal.timeout(ABORT_MILLISECONDS);
  const response = await fetch(address(path), { ...options, signal });
  if (!response.ok) throw new Refusal((await response.json()).error, response.status);
  return response.headers.get("content-type").includes("json") ? response.json() : response.text();
}

// Writing the same text again would drop the reader's selection.
export function write(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

export const dateOf = (seconds) => new Date(1000 * seconds);
