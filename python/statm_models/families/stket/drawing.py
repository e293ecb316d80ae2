"""A frame with its scene graph drawn on it."""

from collections.abc import Mapping
from typing import Any

from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from statm_models.util.pictures import palette

_MIN_WIDTH = 640
_MARGIN = 4


def drawn(pixels: Tensor, graph: Mapping[str, Any]) -> Image.Image:
    """Boxes on the frame, and below it each object's relations in that object's colour.

    Args:
        pixels: uint8 [3, height, width].
        graph: the frame's entry of graphs.json.
    """
    frame = Image.fromarray(pixels.permute(1, 2, 0).numpy())
    zoom = max(_MIN_WIDTH / frame.width, 1)
    frame = frame.resize((round(frame.width * zoom), round(frame.height * zoom)))
    font_size = frame.width // 45
    font = ImageFont.load_default(font_size)
    line_height = font_size + _MARGIN
    objects = graph["objects"]
    colours = [tuple(row) for row in palette(len(objects), background=None).tolist()]
    captions = [(text, colour) for index, colour in enumerate(colours) if (text := _caption(graph, index))]

    captions_height = line_height * len(captions) + _MARGIN if captions else 0
    picture = Image.new("RGB", (frame.width, frame.height + captions_height))
    picture.paste(frame)
    pen = ImageDraw.Draw(picture)
    for entry, colour in zip(objects, colours, strict=True):
        x1, y1, x2, y2 = (zoom * value for value in entry["box"])
        pen.rectangle((x1, y1, max(x1, x2), max(y1, y2)), outline=colour, width=max(font_size // 7, 1))
        pen.text((x1 + _MARGIN, y1 + 2), entry["label"], colour, font, stroke_width=1, stroke_fill="black")
    room = frame.width - 2 * _MARGIN
    for number, (text, colour) in enumerate(captions):
        length = pen.textlength(text, font)
        fitted = font if length < room else ImageFont.load_default(font_size * room / length)
        pen.text((_MARGIN, frame.height + 2 + line_height * number), text, colour, fitted)
    return picture


def _caption(graph: Mapping[str, Any], index: int) -> str:
    """The relations of the object at `index`, in words. The person has none of its own."""
    labels = [entry["label"] for entry in graph["objects"]]
    phrases = [
        f"{labels[relation['subject']]} {relation['predicate']} {labels[relation['object']]}"
        for relation in graph["relations"]
        if index in (relation["subject"], relation["object"]) and index != relation["person"]
    ]
    return ";  ".join(phrases).replace("_", " ")
