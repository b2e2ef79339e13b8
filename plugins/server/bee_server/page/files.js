// Attachments. Each is {name, text} or, for an image, {name, url} with a data: URL.

import { element } from "./dom.js";

const MOST_TEXT_MIB = 8; // Far beyond any context.
const MOST_IMAGE_MIB = 32;

/** Rejects with an error whose message is for the user. */
export async function readAttachment(file, takesImages) {
  const { name, type, size } = file;
  const isImage = type.startsWith("image/") && type !== "image/svg+xml";
  const most = isImage ? MOST_IMAGE_MIB : MOST_TEXT_MIB;
  if (isImage && !takesImages) {
    throw new Error(`${name} is an image, and this model reads only text. Serve one with --mmproj.`);
  }
  if (size > most * 2 ** 20) throw new Error(`${name} is over ${most} MiB. Attach a smaller file.`);
  const read = isImage ? dataUrl(file) : file.arrayBuffer();
  const content = await read.catch(() => {
    throw new Error(`${name} cannot be read. If it is a folder, attach the files in it.`);
  });
  if (isImage) return { name, url: content };
  const text = decode(new Uint8Array(content));
  if (text.includes("\0") || text.startsWith("%PDF-")) {
    throw new Error(`${name} is not a text file. Save it as text, or paste what it says.`);
  }
  return { name, text };
}

function dataUrl(file) {
  return new Promise((resolve, onerror) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror });
    reader.readAsDataURL(file);
  });
}

/** Text as editors save it: UTF-8, UTF-16 with its mark, or else Windows-1252. */
export function decode(bytes) {
  const encoding = { "255,254": "utf-16le", "254,255": "utf-16be" }[bytes.slice(0, 2)] ?? "utf-8";
  let text;
  try {
    text = new TextDecoder(encoding, { fatal: true }).decode(bytes);
  } catch {
    text = new TextDecoder("windows-1252").decode(bytes);
  }
  return text.replace(/\r\n?/g, "\n");
}

/** A user's message as the model gets it: the images, each file in a fence, then the words. */
export function contentOf({ text, files }) {
  const images = files.filter(({ url }) => url).map(({ url }) => ({ type: "image_url", image_url: { url } }));
  const texts = [...files.filter(({ url }) => !url).map(fenced), text].filter(Boolean);
  return [...images, { type: "text", text: texts.join("\n\n") }];
}

function fenced({ name, text }) {
  let fence = "```";
  while (text.includes(fence)) fence += "`";
  return `${name}:\n${fence}\n${text.replace(/\n$/, "")}\n${fence}`;
}

export function preview({ name, url }) {
  return url ? element("img", { src: url, alt: name }) : element("span", { className: "file" }, name);
}
