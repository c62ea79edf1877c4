"""Word's equations and symbols, rewritten as ordinary text before the library reads them.

It would keep only an equation's characters, so that a half became 12. And it takes a symbol for the letter that has the
same number, so that micrograms became milligrams.
"""

import html
import re
from contextlib import suppress
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

EQUATION = re.compile(r"(<m:oMath(?: [^>]*)?(?<!/)>).*?</m:oMath>", re.DOTALL)
SYMBOL = re.compile(
    r'<w:sym (?=[^>]*w:font="(Symbol|Wingdings[ 23]*|Webdings)")[^>]*w:char="([0-9A-Fa-f]{1,4})"[^>]*/>'
)
TEXT_IN_SYMBOLS = re.compile(
    r'(<w:rFonts [^>]*w:ascii="(Symbol|Wingdings)"[^>]*/>(?:\s*<[^>]*/>)*\s*</w:rPr>\s*<w:t(?: [^>]*)?>)([^<]*)'
)
SIGNS = re.compile(rb'<m:oMath|<w:sym |w:ascii="(Symbol|Wingdings)"')

# Each font's characters by their numbers. Of Wingdings, these are the boxes, ticks, bullets and arrows.
SYMBOL_LOW = " !∀#∃%&∋()*+,-./0123456789:;<=>?≅ΑΒΧΔΕΦΓΗΙϑΚΛΜΝΟΠΘΡΣΤΥςΩΞΨΖ[∴]⊥_‾αβχδεφγηιϕκλμνοπθρστυϖωξψζ{|}~"
SYMBOL_HIGH = "€ϒ′≤/∞ƒ♣♦♥♠↔←↑→↓°±″≥×∝∂•÷≠≡≈…⏐⎯↵ℵℑℜ℘⊗⊕∅∩∪⊃⊇⊄⊂⊆∈∉∠∇®©™∏√⋅¬∧∨⇔⇐⇑⇒⇓◊⟨®©™∑"  # noqa: RUF001
FONTS = {
    "Symbol": dict(enumerate(SYMBOL_LOW, 0x20)) | dict(enumerate(SYMBOL_HIGH, 0xA0)),
    "Wingdings": dict(zip(b" JLlnoqx\xa7\xa8\xdf\xe0\xe7\xe8\xfb\xfc\xfd\xfe", " ☺☹●■☐☐☒▪☐←→←→✗✓☒☑", strict=True)),
}


def has_any(xml: bytes) -> bool:
    return bool(SIGNS.search(xml))


def in_plain_text(xml: bytes) -> bytes:
    def equation(found: re.Match[str]) -> str:
        return f"{found[1]}<m:r><m:t>{html.escape(_linear(_parsed(found[0])), quote=False)}</m:t></m:r></m:oMath>"

    with suppress(UnicodeDecodeError):  # Word itself writes only UTF-8.
        text = SYMBOL.sub(lambda found: f"<w:t>{_symbols(found[1], chr(int(found[2], 16)))}</w:t>", _runs(xml.decode()))
        return EQUATION.sub(equation, text).encode()
    return xml


def _runs(xml: str) -> str:
    return TEXT_IN_SYMBOLS.sub(lambda found: found[1] + _symbols(found[2], html.unescape(found[3])), xml)


def _symbols(font: str, text: str) -> str:
    """Word writes a symbol's number either as it is, or with 0xF000 added."""
    known = FONTS.get(font, {})
    shown = (known.get(ord(each) & 0xFF, "[symbol]") if ord(each) >> 8 in (0, 0xF0) else each for each in text)
    return html.escape("".join(shown), quote=False)


def _parsed(xml: str) -> Element:
    """With each prefix as a part of its name, since this is only a piece of the document that declares them."""
    builder, parser = TreeBuilder(), expat.ParserCreate()
    parser.StartElementHandler, parser.EndElementHandler = builder.start, builder.end
    parser.CharacterDataHandler = builder.data
    parser.Parse(xml, True)
    return builder.close()


def _linear(node: Element) -> str:
    """An equation as it would be typed on one line."""
    kind = node.tag.removeprefix("m:")

    def each(name: str) -> list[str]:
        return [_linear(child) for child in node if child.tag == f"m:{name}"]

    def part(name: str, mark: str = "") -> str:
        text = "".join(each(name))
        return text and mark + (text if text.isdecimal() or len(text) == 1 else f"({text})")

    def setting(name: str, default: str) -> str:
        given = (found for child in node if child.tag == f"m:{kind}Pr" for found in child if found.tag == f"m:{name}")
        return next((found.get("m:val", "") for found in given), default)

    scripts = part("sub", "_") + part("sup", "^") if kind.startswith("sS") or kind in ("sPre", "nary") else ""
    match kind:
        case "t" | "w:t":
            return node.text or ""
        case "w:del":
            return ""
        case "f":
            return f"({part('num')}{' choose ' if setting('type', '') == 'noBar' else '/'}{part('den')})"
        case "sSub" | "sSup" | "sSubSup":
            return f"{''.join(each('e'))}{scripts} "
        case "sPre":
            return f" {scripts} {part('e')}"
        case "nary":
            return f"{setting('chr', '∫')}{scripts} {part('e')}"
        case "rad":
            return f"{f'root_{degree}' if (degree := part('deg')) else '√'}({''.join(each('e'))})"
        case "d":
            return setting("begChr", "(") + setting("sepChr", "|").join(each("e")) + setting("endChr", ")")
        case "func":
            return f"{''.join(each('fName'))}({''.join(each('e'))})"
        case "limLow" | "limUpp":
            return "".join(each("e")) + part("lim", "_" if kind == "limLow" else "^")
        case "acc":
            return part("e") + setting("chr", "\u0302")
        case "bar":
            return f"bar({''.join(each('e'))})"
        case "m":
            return f"[{'; '.join(each('mr'))}]"
        case "mr" | "eqArr":
            return (", " if kind == "mr" else "; ").join(each("e"))
    return "".join(map(_linear, node))
