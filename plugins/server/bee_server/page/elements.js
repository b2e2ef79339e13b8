// Builds the trees that page/render returns. A node is text, or [tag, attributes, children].

import { copyButton, element } from "./dom.js";

const MATHML = "http://www.w3.org/1998/Math/MathML";
const COLOURS = 4; // See messages.css.

const strategies = []; // In the order that they were first seen, which gives each its colour.
const built = new WeakMap(); // For each DOM node: the tree that it shows, and its children's parent.

export function drafted(strategy, ...children) {
  if (!strategies.includes(strategy)) strategies.push(strategy);
  const className = `drafted-${strategies.indexOf(strategy) % COLOURS}`;
  return element("mark", { className, title: `Drafted by ${strategy}` }, ...children);
}

/** Make `parent` show `trees`. Whatever can stay does, so that a selection in it survives. */
export function patch(parent, trees) {
  let node = parent.firstChild;
  for (const tree of trees) {
    const next = node?.nextSibling;
    if (!node) parent.append(create(tree, parent.namespaceURI));
    else if (isAlike(built.get(node).tree, tree)) update(node, tree);
    else node.replaceWith(create(tree, parent.namespaceURI));
    node = next;
  }
  while (parent.childNodes.length > trees.length) parent.lastChild.remove();
}

function isAlike(old, tree) {
  if (old === tree) return true;
  if (typeof old === "string" || typeof tree === "string") return typeof old === typeof tree;
  return old[0] === tree[0] && JSON.stringify(old[1]) === JSON.stringify(tree[1]);
}

function update(node, tree) {
  const state = built.get(node);
  if (state.tree === tree) return;
  state.tree = tree;
  if (typeof tree !== "string") patch(state.inner, tree[2]);
  else if (tree.startsWith(node.data)) node.appendData(tree.slice(node.length));
  else node.data = tree;
}

function create(tree, namespace) {
  const [outer, inner = outer] =
    typeof tree === "string" ? [new Text()] : createElement(tree[0], tree[1], namespace);
  built.set(outer, { inner });
  update(outer, tree);
  return outer;
}

/** The element, and the one inside it that takes the children if that is another. */
function createElement(tag, attributes, namespace) {
  if (tag === "math" || namespace === MATHML) {
    const node = document.createElementNS(MATHML, tag);
    for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
    return [node];
  }
  const { kind, strategy, language, ...properties } = attributes;
  if (kind) properties.className = kind;
  if (tag === "mark") return [drafted(strategy)];
  if (tag === "pre") return codeBlock(language);
  if (tag === "a") return [element(tag, { ...properties, target: "_blank", rel: "noreferrer" })];
  if (tag !== "table") return [element(tag, properties)];
  const table = element(tag);
  return [element("div", { className: "table", tabIndex: 0 }, table), table];
}

function codeBlock(language) {
  const code = element("code");
  const copy = copyButton("Copy code", () => code.textContent.replace(/\n$/, ""));
  const bar = element("div", { className: "bar" }, element("span", {}, language), copy);
  return [element("div", { className: "code" }, bar, element("pre", { tabIndex: 0 }, code)), code];
}
