// Views describe the page with `h`, and `update` changes only what differs. That keeps the
// reader's place: scroll position, selected text, focus, and whatever they have unfolded.

/** An element. Strings among the children become text, never markup. Falsy ones are left out. */
export function h(tag, attributes, ...children) {
  const [name, ...classes] = tag.split(".");
  const element = document.createElement(name);
  if (classes.length) element.className = classes.join(" ");
  for (const [key, value] of Object.entries(attributes ?? {})) {
    if (value != null && value !== false) element.setAttribute(key, value);
  }
  element.append(...present(children));
  return element;
}

/** Make these the children of `parent`. Give `data-key` to those that can move, come or go. */
export function update(parent, ...children) {
  const focused = document.activeElement;
  updateChildren(parent, [...h("div", null, children).childNodes]);
  if (focused !== document.activeElement && focused.isConnected) {
    focused.focus({ preventScroll: true });
  }
}

function present(children) {
  return children.flat(Infinity).filter((child) => child || child === 0);
}

function updateChildren(parent, wanted) {
  const identity = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;
  const unused = Map.groupBy(parent.childNodes, identity);
  const nodes = wanted.map((node) => {
    const old = unused.get(identity(node))?.shift();
    if (old) updateNode(old, node);
    return old ?? node;
  });
  for (const node of [...unused.values()].flat()) node.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function updateNode(old, wanted) {
  if (old.nodeType === Node.TEXT_NODE) {
    updateText(old, wanted.data);
    return;
  }
  if (old.localName.includes("-")) return; // A custom element looks after itself.
  for (const name of new Set([...old.getAttributeNames(), ...wanted.getAttributeNames()])) {
    const value = wanted.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  updateChildren(old, [...wanted.childNodes]);
}

/** Replacing all of a text would clear a selection in it, so only the words that differ are. */
function updateText(node, text) {
  if (node.data === text) return;
  const [before, after] = [node.data, text].map((whole) => whole.split(/(?<=\s)/));
  // Where the words don't pair up, the text is a new one from its first difference on.
  if (before.length !== after.length) {
    const same = before.findIndex((word, at) => word !== after[at]);
    for (const words of [before, after]) words.push(words.splice(same < 0 ? before.length : same).join(""));
  }
  let offset = 0;
  for (const [at, word] of after.entries()) {
    if (word !== before[at]) node.replaceData(offset, before[at].length, word);
    offset += word.length;
  }
}
