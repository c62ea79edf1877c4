"""The encodings that mail programs name, which are often not quite those that they use."""

import codecs
import re
from contextlib import suppress
from email.headerregistry import HeaderRegistry
from typing import Any

# A program that names one of these writes its wider successor, as browsers have long assumed.
WIDER = {
    "iso8859-1": "cp1252",
    "iso8859-9": "cp1254",
    "tis-620": "cp874",
    "gb2312": "gb18030",
    "gbk": "gb18030",
    "big5": "cp950",
    "shift_jis": "cp932",
    "iso2022_jp": "iso2022_jp_ext",
    "euc_kr": "cp949",
}
# Names that Python doesn't know.
ALIASES = {"windows-874": "cp874", "windows-949": "cp949", "windows-31j": "cp932", "iso-8859-8-i": "iso8859-8"}
# In a header, an encoding is named at the start of an encoded word or of a parameter's value.
NAMED = re.compile(r"(?<==\?)[\w.:-]{1,40}(?=\?[bq]\?)|(?<=\*=)[\w.:-]{1,40}(?=')", re.IGNORECASE)


def meant_by(name: str) -> str:
    known = name.lower().removeprefix("x-")
    with suppress(LookupError, ValueError):
        return WIDER.get(known := codecs.lookup(ALIASES.get(known, known)).name, known)
    return name


class Headers(HeaderRegistry):
    """Reads each header in the encodings that are meant."""

    def __call__(self, name: str, value: Any) -> Any:
        return super().__call__(name, NAMED.sub(lambda found: meant_by(found[0]), value))
