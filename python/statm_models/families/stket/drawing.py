"""A frame with its scene graph drawn on it."""

from typing import Any

from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from statm_models.util.pictures import palette

_LEAST_WIDTH = 640


def drawn(pixels: Tensor, graph: dict[str, Any]) -> Image.Image:
    """Boxes on the frame, and below it each object's relations in that object's colour."""
    frame, objects = Image.fromarray(pixels.permute(1, 2, 0).numpy()), graph["objects"]
    zoom = max(_LEAST_WIDTH / frame.width, 1)
    frame = frame.resize((round(frame.width * zoom), round(frame.height * zoom)))
    size = frame.width // 45
    font, colours = ImageFont.load_default(size), [tuple(row) for row in palette(len(objects), None).tolist()]
    lines = []
    for index in range(len(objects)):
        own = (
            each
            for each in graph["relations"]
            if index in (each["subject"], each["object"]) and index != each["person"]
        )
        if words := [f"{objects[x['subject']]['label']} {x['predicate']} {objects[x['object']]['label']}" for x in own]:
            lines.append((";  ".join(words).replace("_", " "), colours[index]))
    picture = Image.new("RGB", (frame.width, frame.height + (size + 4) * len(lines) + 4 * bool(lines)))
    picture.paste(frame)
    pen = ImageDraw.Draw(picture)
    for entry, colour in zip(objects, colours, strict=True):
        x1, y1, x2, y2 = (zoom * value for value in entry["box"])
        pen.rectangle((x1, y1, max(x1, x2), max(y1, y2)), outline=colour, width=max(size // 7, 1))
        pen.text((x1 + 4, y1 + 2), entry["label"], colour, font, stroke_width=1, stroke_fill="black")
    for number, (text, colour) in enumerate(lines):
        fitted = (
            font
            if pen.textlength(text, font) < frame.width - 8
            else ImageFont.load_default(size * (frame.width - 8) / pen.textlength(text, font))
        )
        pen.text((4, frame.height + 2 + (size + 4) * number), text, colour, fitted)
    return picture
