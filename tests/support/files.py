"""Writes the files that users bring: cards in images, JSON lines and Parquet."""

import base64
import io
import json
import struct
import zlib

from PIL import Image

CARD = {
    "spec": "chara_card_v2",
    "spec_version": "2.0",
    "data": {
        "name": "Maren",
        "description": "{{char}} keeps a lighthouse, 灯台.",
        "first_mes": "Come in out of the rain.",
        "post_history_instructions": "Answer in one short sentence.",
        "character_book": {
            "entries": [
                {"keys": ["rain"], "content": "It has rained for forty days.", "enabled": True},
                {"keys": ["dragon"], "content": "No dragon has been seen here.", "enabled": True},
            ]
        },
    },
}


def card_with(**fields):
    return CARD | {"data": CARD["data"] | fields}


def said(*texts, first="user"):
    """OpenAI's messages, in which the user and the assistant take turns."""
    roles = ("user", "assistant") if first == "user" else ("assistant", "user")
    return [{"role": roles[n % 2], "content": text} for n, text in enumerate(texts)]


def json_lines(*rows):
    return "".join(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows).encode()


def parquet(rows):
    import pyarrow.parquet

    columns = dict.fromkeys(key for row in rows for key in row)
    table = pyarrow.table({key: [row.get(key) for row in rows] for key in columns})
    out = io.BytesIO()
    pyarrow.parquet.write_table(table, out)
    return out.getvalue()


def image(format, **options):
    out = io.BytesIO()
    Image.new("RGB", (2, 2)).save(out, format, **options)
    return out.getvalue()


def encoded(card):
    return base64.b64encode(json.dumps(card, ensure_ascii=False).encode())


def text_chunk(payload, keyword=b"chara", kind=b"tEXt"):
    """A text chunk, laid out as in the PNG specification."""
    after_keyword = {
        b"tEXt": payload,
        b"zTXt": b"\0" + zlib.compress(payload),
        b"iTXt": b"\1\0\0\0" + zlib.compress(payload),
    }
    body = kind + keyword + b"\0" + after_keyword[kind]
    return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))


def png(*chunks, before=b"IEND"):
    plain = image("PNG")
    position = plain.index(before) - 4
    return plain[:position] + b"".join(chunks) + plain[position:]
