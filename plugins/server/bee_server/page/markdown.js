// Markdown to DOM nodes, for text that is still being written.
//
// Libraries return HTML and forget where each word came from. Here every piece of text is a span
// of the source, {text, at}, and goes through `paint`, which can therefore colour it by position.
// Raw HTML stays text, and images are not fetched.

import { element } from "./dom.js";

const FENCE = /^(\s*)(`{3,}|~{3,})[^`]*$/;
const HEADING = /^(#{1,6})\s+/;
const RULE = /^\s*([-*_])(?:\s*\1){2,}\s*$/;
const QUOTE = /^\s*> ?/;
const ITEM = /^(\s*)(?:[-*+]|(\d{1,9})[.)])\s+/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[\s|:-]+$/;
const DEEPEST = 12;

const INLINE = new RegExp(
  [
    /\\(?<escaped>[\\`*_[\]|~#])/,
    /(?<ticks>`{1,3})(?<code>[^`].*?)\k<ticks>/,
    /\*\*(?<strong>\S.*?)\*\*(?!\*)/,
    /~~(?<del>\S.*?)~~/,
    /(?<!\w)(?<mark>[*_])(?<em>[^\s*_].*?)(?<!\s)\k<mark>(?!\w)/,
    /\[(?<a>[^[\]]+)\]\((?<href>https?:\/\/[^\s)]+)\)/,
  ].map((part) => part.source).join("|"),
  "dg",
);

const slice = ({ text, at }, start, end) => ({ text: text.slice(start, end), at: at + start });
const indent = (line) => line.text.search(/\S|$/);
const isBlank = (line) => !line.text.trim();

function split(span, separator) {
  let at = span.at;
  return span.text.split(separator).map((text) => {
    const part = { text, at };
    at += text.length + 1;
    return part;
  });
}

/** `paint(span)` returns the nodes that show a span. */
export function renderMarkdown(text, paint) {
  return new Renderer(paint).blocks(split({ text, at: 0 }, "\n"), 0);
}

/** Each block's method takes its lines off the front of `lines`. */
class Renderer {
  constructor(paint) {
    this.paint = paint;
  }

  blocks(lines, depth) {
    const nodes = [];
    while (lines.length) {
      if (isBlank(lines[0])) lines.shift();
      else nodes.push((this.blockAt(lines, depth) ?? this.paragraph).call(this, lines, depth));
    }
    return nodes;
  }

  blockAt([{ text }, next], depth) {
    if (FENCE.test(text)) return this.code;
    if (HEADING.test(text)) return this.heading;
    if (RULE.test(text)) return this.rule;
    if (QUOTE.test(text) && depth < DEEPEST) return this.quote;
    if (ITEM.test(text) && depth < DEEPEST) return this.list;
    if (text.includes("|") && next && TABLE_RULE.test(next.text)) return this.table;
    return null;
  }

  paragraph(lines, depth) {
    const node = element("p", {}, ...this.inline(lines.shift()));
    while (lines.length && !isBlank(lines[0]) && !this.blockAt(lines, depth)) {
      node.append("\n", ...this.inline(lines.shift()));
    }
    return node;
  }

  code(lines) {
    const [, margin, fence] = lines.shift().text.match(FENCE);
    const node = element("code");
    for (const line of takeWhile(lines, ({ text }) => !text.trim().startsWith(fence))) {
      node.append(...this.paint(slice(line, Math.min(margin.length, indent(line)))), "\n");
    }
    lines.shift();
    return element("pre", {}, node);
  }

  heading(lines) {
    const line = lines.shift();
    const [marks, level] = line.text.match(HEADING);
    return element(`h${level.length}`, {}, ...this.inline(slice(line, marks.length)));
  }

  rule(lines) {
    lines.shift();
    return element("hr");
  }

  quote(lines, depth) {
    const inner = takeWhile(lines, ({ text }) => QUOTE.test(text))
      .map((line) => slice(line, line.text.match(QUOTE)[0].length));
    return element("blockquote", {}, ...this.blocks(inner, depth + 1));
  }

  list(lines, depth) {
    const [, margin, start] = lines[0].text.match(ITEM);
    const node = start ? element("ol", { start: Number(start) }) : element("ul");
    let item;
    while ((item = lines[0]?.text.match(ITEM)) && !item[2] === !start) {
      const first = slice(lines.shift(), item[0].length);
      const rest = takeWhile(lines, (line) => isBlank(line) || indent(line) > margin.length)
        .map((line) => slice(line, Math.min(item[0].length, indent(line))));
      node.append(element("li", {}, ...this.blocks([first, ...rest], depth + 1)));
    }
    return node;
  }

  table(lines) {
    const row = (line, tag) => {
      const cells = split(line, /(?<!\\)\|/)
        .filter((cell, index, all) => !isBlank(cell) || (index > 0 && index < all.length - 1));
      return element("tr", {}, ...cells.map((cell) => element(tag, {}, ...this.inline(cell))));
    };
    const [head] = lines.splice(0, 2);
    const body = takeWhile(lines, ({ text }) => text.includes("|"));
    return element("table", {}, row(head, "th"), ...body.map((line) => row(line, "td")));
  }

  inline(span) {
    const nodes = [];
    let done = 0;
    for (const match of span.text.matchAll(INLINE)) {
      const tag = ["escaped", "code", "strong", "del", "em", "a"].find((name) => match.groups[name]);
      const inner = slice(span, ...match.indices.groups[tag]);
      const link = tag === "a" ? { href: match.groups.href, target: "_blank", rel: "noreferrer" } : {};
      nodes.push(...this.paint(slice(span, done, match.index)));
      if (tag === "escaped") nodes.push(...this.paint(inner));
      else nodes.push(element(tag, link, ...(tag === "code" ? this.paint(inner) : this.inline(inner))));
      done = match.index + match[0].length;
    }
    return [...nodes, ...this.paint(slice(span, done))];
  }
}

function takeWhile(lines, test) {
  const stop = lines.findIndex((line) => !test(line));
  return lines.splice(0, stop < 0 ? lines.length : stop);
}
