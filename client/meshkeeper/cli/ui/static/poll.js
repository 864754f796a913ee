// Keeps one document from the server fresh. The next request starts only after the last has
// ended, and a hidden tab makes none, so requests can't pile up behind a slow coordinator.

const PAUSE_MS = 1500;
const TIMEOUT_MS = 30000;
const SETTLE_MS = 40; // A key that is held down would otherwise ask for every rank on its way.

export class Poll {
  data = null;
  /** `{kind, message}` if the last request failed. `data` is then what came before. */
  problem = null;
  updatedAt = null;
  #path = null;
  #timer = null;
  #request = null;

  constructor(onChange) {
    this.onChange = onChange;
    document.addEventListener("visibilitychange", () => this.#request || this.#schedule(0));
  }

  /** With null, it stops. */
  follow(path) {
    if (path === this.#path) return;
    this.#path = path;
    this.data = this.problem = this.updatedAt = null;
    this.#request?.abort();
    this.#request = null;
    this.#schedule(SETTLE_MS);
  }

  #schedule(delay) {
    clearTimeout(this.#timer);
    if (this.#path && !document.hidden) this.#timer = setTimeout(() => this.#ask(), delay);
  }

  async #ask() {
    const request = (this.#request = new AbortController());
    const { data, problem } = await fetchJson(this.#path, request.signal);
    if (request.signal.aborted) return;
    this.#request = null;
    this.problem = problem;
    if (data) [this.data, this.updatedAt] = [data, Date.now() / 1000];
    this.#schedule(PAUSE_MS);
    this.onChange();
  }
}

let offeredKey = null;

/** All tabs share the stored key. A link may have an old one, so the server must accept it first. */
export function offerKey(key) {
  offeredKey = key ?? offeredKey;
}

async function fetchJson(path, signal) {
  const key = offeredKey;
  if (key) {
    const answer = await fetchWithKey(path, signal, key);
    if (answer.problem?.kind === "NoServer") return answer;
    offeredKey = null;
    if (answer.problem?.kind !== "KeyNeeded") {
      localStorage.setItem("key", key);
      return answer;
    }
  }
  return fetchWithKey(path, signal, localStorage.getItem("key"));
}

async function fetchWithKey(path, signal, key) {
  try {
    const response = await fetch(path, {
      headers: key ? { Authorization: `Bearer ${encodeURIComponent(key)}` } : {},
      signal: AbortSignal.any([signal, AbortSignal.timeout(TIMEOUT_MS)]),
    });
    if (!response.headers.get("Content-Type")?.startsWith("application/json")) {
      return { problem: { kind: "Unexpected", message: await response.text() } };
    }
    return { [response.ok ? "data" : "problem"]: await response.json() };
  } catch {
    return { problem: { kind: "NoServer", message: "Check that `meshkeeper ui` still runs." } };
  }
}
