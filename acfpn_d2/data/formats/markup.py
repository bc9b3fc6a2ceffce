"""XML, with each element's line, and with no entity expanded or fetched."""

from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from typing import Any, NoReturn
from xml.etree import ElementTree
from xml.parsers import expat

from ..records import Unusable


class Element(ElementTree.Element):
    line = 0


def parse_xml(content: bytes) -> Any:
    """The root ``Element``."""
    # An editor that saves UTF-16 leaves the declaration as it was.
    parser = expat.ParserCreate("UTF-16" if content[:2] in (BOM_UTF16_LE, BOM_UTF16_BE) else None)
    builder = ElementTree.TreeBuilder(element_factory=Element)

    def start(tag: str, attributes: dict[str, str]) -> None:
        element: Any = builder.start(tag, attributes)
        element.line = parser.CurrentLineNumber

    def refuse_entity(name: str, *_: Any) -> NoReturn:
        finding = f"has the XML entity {name!r} in line {parser.CurrentLineNumber}"
        raise Unusable(finding, "Entities are not expanded. Write their text in their place.")

    parser.StartElementHandler, parser.EndElementHandler = start, builder.end
    parser.CharacterDataHandler = builder.data
    parser.EntityDeclHandler = parser.SkippedEntityHandler = refuse_entity
    try:
        parser.Parse(content, True)
    except (expat.ExpatError, LookupError) as error:
        raise Unusable(f"is not valid XML: {error}") from None
    return builder.close()
