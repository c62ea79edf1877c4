// A model's text as Markdown, with its citations.
//
// Three things keep that text from acting as a page. The parser takes HTML for text, and makes a link of a picture. The
// sanitiser then lets through only the elements listed here. And the page's content policy would refuse the rest.

import { announce, button, h } from "./dom.js";
import { prose } from "./values.js";
import DOMPurify from "./vendor/dompurify/purify.es.js";
import { Marked } from "./vendor/marked/marked.esm.js";

// A longer text is shown as it was written, since parsing it could hold up the page.
const LONGEST = 100_000;
// The parser's time grows with the square of a paragraph's marks of emphasis. Past so many, they are only text.
const MOST_DELIMITERS = 400;
const MOST_MARKS_TRIED = 30;
const SAFE_ADDRESS = /^(?:https?:\/\/|mailto:)/i;

const ALLOWED = {
  ALLOWED_TAGS: "p br hr h3 h4 h5 h6 blockquote ul ol li pre code em strong del a table thead tbody tr th td".split(
    " ",
  ),
  ALLOWED_ATTR: ["href", "start", "align"],
  ADD_URI_SAFE_ATTR: ["start", "align"],
  ALLOWED_URI_REGEXP: SAFE_ADDRESS,
  ALLOW_ARIA_ATTR: false,
  ALLOW_DATA_ATTR: false,
  RETURN_DOM_FRAGMENT: true,
};

let counted = { paragraph: "", isCrowded: false };

/** The parser asks this at each delimiter, so the last paragraph's answer is kept. */
function isCrowded(paragraph) {
  if (paragraph !== counted.paragraph)
    counted = { paragraph, isCrowded: paragraph.match(/[*_~]/g)?.length > MOST_DELIMITERS };
  return counted.isCrowded;
}

const parser = new Marked({
  breaks: true,
  // The page has its own headings, and a reply's come below them.
  walkTokens(token) {
    if (token.type === "heading") token.depth = Math.min(token.depth + 2, 6);
  },
  tokenizer: {
    // Undefined says that there is none here, and false leaves it to the parser's own rule.
    html: () => undefined,
    emStrong: (_, paragraph) => (isCrowded(paragraph) ? undefined : false),
    del: (_, paragraph) => (isCrowded(paragraph) ? undefined : false),
    // Models write this one tag, since a table's cell has no other way to break a line.
    tag(source) {
      const [raw] = source.match(/^<br ?\/?>/i) ?? [];
      return raw && { type: "br", raw };
    },
  },
  renderer: {
    checkbox: ({ checked }) => (checked ? "☑ " : "☐ "),
    image({ href, text }) {
      const label = text ? `Picture: ${text}` : "Picture";
      return this.link({ href, text: label, tokens: [{ type: "text", raw: label, text: label }] });
    },
  },
});

// Where a citation's number goes. The brackets are punctuation, which leaves emphasis beside them as it was, and the
// random digits keep a text from holding a mark of its own.
const MARK_START = `⸢${crypto.getRandomValues(new Uint32Array(1))[0]}:`;
const MARKS = new RegExp(`${MARK_START}(\\d+)⸣`, "g");

/**
 * Returns an element with the text, and below it the sources that it cites.
 * @param {{url, title, quote, start, end}[]} citations As the API gives them, with places in code points.
 */
export function markdown(text, citations = []) {
  const cited = sourcesOf(citations);
  return h("div.markdown", formatted(text, cited), sourceList(cited));
}

/** The list of sources alone, for an answer that isn't text. */
export function sources(citations = []) {
  return sourceList(sourcesOf(citations));
}

function formatted(text, cited) {
  if (text.length > LONGEST) return prose(text);
  let html;
  try {
    html = withMarks(text, cited);
  } catch {
    return prose(text); // It is nested too deeply for the parser.
  }
  const fragment = DOMPurify.sanitize(html, ALLOWED);
  for (const link of fragment.querySelectorAll("a")) makeSafe(link);
  if (cited.length) numberMarks(fragment, cited);
  for (const block of fragment.children) block.dir = "auto";
  for (const table of fragment.querySelectorAll("table")) wrap(table, h("div.wide", { tabindex: 0 }));
  for (const block of fragment.querySelectorAll("pre")) {
    block.tabIndex = 0;
    wrap(block, h("div.listing", navigator.clipboard && copyButton(block)));
  }
  return fragment;
}

function wrap(element, wrapper) {
  element.replaceWith(wrapper);
  wrapper.append(element);
}

function copyButton(block) {
  const say = (text) => announce((copy.textContent = text));
  const copy = button("Copy", () =>
    navigator.clipboard.writeText(block.textContent.replace(/\n$/, "")).then(
      () => say("Copied"),
      () => say("Not copied"),
    ),
  );
  copy.addEventListener("blur", () => (copy.textContent = "Copy"));
  return copy;
}

const parsed = (address) => (SAFE_ADDRESS.test(address) && URL.canParse(address) ? new URL(address) : null);
const siteOf = (url) => url.hostname.replace(/^www\./, "");
const outward = (url) => ({ href: url.href, title: url.href, target: "_blank", rel: "noopener noreferrer" });

/** A link opens in another tab. If its words name one site and it leads to another, it says where it leads. */
function makeSafe(link) {
  const url = parsed(link.getAttribute("href") ?? "");
  if (!url) return link.replaceWith(...link.childNodes);
  const [, named] =
    link.textContent.match(/^\s*(?:https?:\/\/)?(?:www\.)?((?:[^\s./@]+\.)+\p{L}{2,})(?:[/:?#]|\s*$)/iu) ?? [];
  const misleads = named && url.hostname && named.toLowerCase() !== siteOf(url);
  link.replaceWith(h("a", outward(url), [...link.childNodes]), misleads ? ` (${siteOf(url)})` : "");
}

/** Each source once, numbered in the order in which it is first cited, with all the places where it is. */
function sourcesOf(citations) {
  const found = new Map();
  for (const { url, title, quote, end } of citations) {
    const key = url || title;
    if (!found.has(key))
      found.set(key, { number: found.size + 1, url: parsed(url), title, quotes: new Set(), ends: [] });
    if (quote) found.get(key).quotes.add(quote);
    if (Number.isInteger(end)) found.get(key).ends.push(end);
  }
  return [...found.values()];
}

/** The text as HTML, with a mark after each claim. A mark that would change how the text is read is left out. */
function withMarks(text, cited) {
  const plain = parser.parse(text);
  if (!cited.length) return plain;
  const points = [...text];
  const marks = cited.flatMap(({ number, ends }) =>
    [...new Set(ends)].map((end) => ({ number, at: lastOfClaim(points, end) })),
  );
  const render = (some) => {
    const marked = [...points];
    for (const { number, at } of some) if (at >= 0) marked[at] += `${MARK_START}${number}⸣`;
    const html = parser.parse(marked.join(""));
    return html.replace(MARKS, "") === plain ? html : null;
  };
  return render(marks) ?? render(marks.slice(0, MOST_MARKS_TRIED).filter((mark) => render([mark]))) ?? plain;
}

/** A claim may end with its line, or with a table's row, and the mark belongs before that. */
function lastOfClaim(points, end) {
  let at = Math.min(end, points.length) - 1;
  while (at >= 0 && /[\s|]/.test(points[at])) at -= 1;
  return at;
}

function numberMarks(fragment, cited) {
  const walker = document.createTreeWalker(fragment, NodeFilter.SHOW_TEXT);
  const nodes = [];
  while (walker.nextNode()) if (walker.currentNode.data.includes(MARK_START)) nodes.push(walker.currentNode);
  for (const node of nodes) {
    const parts = node.data.split(MARKS).map((part, index) => (index % 2 ? numberOf(cited[part - 1]) : part));
    // A number is no part of a link's words, or of code that may be copied.
    const whole = node.parentElement?.closest("pre") ?? node.parentElement?.closest("a, code");
    whole?.after(...parts.filter((part) => part instanceof Node));
    node.replaceWith(...parts.filter((part) => !(whole && part instanceof Node)));
  }
}

function numberOf({ number, url, title }) {
  const label = `Source ${number}: ${title || url?.hostname || "a file"}`;
  return h("sup.cited", h(url ? "a" : "span", { ...(url && outward(url)), title: label, "aria-label": label }, number));
}

function sourceList(cited) {
  const row = ({ url, title, quotes }) =>
    h(
      "li",
      url ? h("a", outward(url), h("bdi", title || siteOf(url))) : h("bdi", title || "A file"),
      url && title !== "" && h("small", ` ${siteOf(url)}`),
      [...quotes].map((quote) => h("q", { title: quote, dir: "auto" }, quote)),
    );
  return cited.length > 0 && h("ol.sources", { "aria-label": "Sources" }, cited.map(row));
}
