// All that the reader has chosen is in the address, so that a link shows others the same thing:
// #job=JOB&mesh=NAME&rank=N&group=TAG, or #filter=TEXT&health=NAME for the list of jobs,
// or #view=hosts&filter=TEXT for the list of hosts.

export function route() {
  return Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
}

export function link(choices) {
  const made = Object.entries(choices).filter(([, value]) => value != null && value !== "");
  return `#${new URLSearchParams(made)}`;
}

/** A link to what is shown now, with some choices changed. */
export function linkWith(changes) {
  return link({ ...route(), ...changes });
}

/** Follow such a link without a new entry in the history, as for each key that is pressed. */
export function choose(changes) {
  history.replaceState(null, "", linkWith(changes));
  dispatchEvent(new HashChangeEvent("hashchange"));
}

/** Take the server's key out of the address, so that no shared link gives it away. */
export function takeKey() {
  const { key } = route();
  if (key) history.replaceState(null, "", linkWith({ key: null }));
  return key;
}
