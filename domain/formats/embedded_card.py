"""Extracts the character card from a PNG or WebP image, or from a CHARX archive."""

import base64
import io
import re
import struct
import zipfile
import zlib
from typing import Any

from domain.errors import InvalidInput, first_line
from domain.formats.file_warnings import FileWarnings
from domain.formats.text import decode, json_records

MAX_CARD_BYTES = 16 * 10**6

_PNG = b"\x89PNG\r\n\x1a\n"
_OTHER_IMAGE = re.compile(rb"RIFF....WEBP|\xff\xd8\xff|GIF8[79]a", re.DOTALL)
_TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")
_KEYWORDS = ("ccv3", "chara")  # A V3 card also carries a V2 copy, so the order matters.
_BYTE_LIST = re.compile(rb"\d+(,\d+)++")
_DAMAGE = (OSError, ValueError, SyntaxError, EOFError, RuntimeError, struct.error, zlib.error)


def embedded_card(content: bytes, name: str, warnings: FileWarnings) -> dict[str, Any] | None:
    """Return None for a file that is neither an image nor a CHARX archive."""
    try:
        payload = _payload(content, warnings)
        if payload is None:
            return None
        card_json = _unwrap(payload)
    except (*_DAMAGE, zipfile.BadZipFile) as error:
        raise InvalidInput(
            f"{name} is damaged ({first_line(error)}).", "Download the card again."
        ) from None
    if not card_json:
        raise InvalidInput(
            f"{name} is an image with no character card in it.",
            "Image editors and chat apps remove the card, so use the original download.",
        )
    where = f"The card in {name}"
    cards = [card for _, card in json_records(decode(card_json, where), where)]
    if len(cards) != 1 or not isinstance(cards[0], dict):
        raise InvalidInput(f"{where} is not a JSON object.")
    return cards[0]


def _payload(content: bytes, warnings: FileWarnings) -> bytes | None:
    if content.startswith(_PNG):
        return _from_png(content)
    is_image = _OTHER_IMAGE.match(content) is not None
    # RisuAI also writes CHARX as a JPEG with the archive appended.
    if (is_image or content.startswith(b"PK")) and zipfile.is_zipfile(io.BytesIO(content)):
        return _from_charx(content, warnings)
    return _from_exif(content) if is_image else None


def _from_png(content: bytes) -> bytes:
    """Walks the chunks, because `Image.text` would decode the pixels to reach those after them."""
    from PIL import PngImagePlugin  # Slow to import.

    PngImagePlugin.MAX_TEXT_CHUNK = MAX_CARD_BYTES  # The default is less than a large lorebook.
    file = io.BytesIO(content)
    file.seek(len(_PNG))
    stream = PngImagePlugin.PngStream(file)
    texts: dict[str, bytes] = {}
    kind = b""
    while kind != b"IEND" and file.tell() + 8 <= len(content):
        kind, position, length = stream.read()
        if kind in _TEXT_CHUNKS:
            stream.call(kind, position, length)
        while stream.im_text:
            keyword, text = stream.im_text.popitem()
            encoding = "utf-8" if kind == b"iTXt" else "latin-1"
            texts.setdefault(keyword.lower(), text.encode(encoding))
        file.seek(position + length + 4)  # past the checksum
    payload = next((texts[keyword] for keyword in _KEYWORDS if texts.get(keyword)), b"")
    if not payload and kind != b"IEND":
        raise EOFError("it is cut off")
    return payload


def _from_exif(content: bytes) -> bytes:
    from PIL import ExifTags, Image, UnidentifiedImageError  # Slow to import.

    try:
        exif = Image.open(io.BytesIO(content)).getexif()
    except (Image.DecompressionBombError, UnidentifiedImageError):
        raise ValueError("its header is invalid") from None
    tags = {**exif, **exif.get_ifd(ExifTags.IFD.Exif)}
    comment = tags.get(ExifTags.Base.UserComment, b"")
    if isinstance(comment, str):  # Pillow decodes text tags as Latin-1.
        comment = comment.encode("latin-1")
    comment = bytes(comment).removeprefix(b"ASCII").strip(b"\0")
    is_card = comment.startswith((b"{", b"ey")) or _BYTE_LIST.fullmatch(comment)
    return comment if is_card else b""


def _from_charx(content: bytes, warnings: FileWarnings) -> bytes | None:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if "card.json" not in archive.namelist():
            return None
        if archive.getinfo("card.json").file_size > MAX_CARD_BYTES:
            raise ValueError(f"card.json is larger than {MAX_CARD_BYTES / 1e6:g} MB")
        if "module.risum" in archive.namelist():
            warnings.note("", "the RisuAI module in the archive is not used.")
        with archive.open("card.json") as card:
            return card.read(MAX_CARD_BYTES)


def _unwrap(payload: bytes) -> bytes:
    """The JSON is usually in base64. Some tools write it as it is, or as a list of bytes."""
    if payload.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{"):
        return payload
    if _BYTE_LIST.fullmatch(payload):
        return bytes(map(int, payload.split(b",")))
    return base64.b64decode(payload + b"==", altchars=None if b"/" in payload else b"-_")
