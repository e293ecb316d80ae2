"""CLEVRER's words and answers."""

WORDS = tuple(
    """after and any are before begins between blue brown collide collides colliding collision collisions color cube
    cube's cube, cubes cyan cylinder cylinder's cylinder, cylinders ends enter entering enters entrance event exit
    exiting exits first following for gray green happen how if is last many material metal moving next not object
    object's object, objects of presence purple red removed removed, responsible rubber scene second shape sphere
    sphere's sphere, spheres stationary that the there to video what when which will with without yellow""".split()  # noqa: SIM905
)
# The first is not used.
ANSWERS = (
    "",
    *"012345",
    "blue",
    "brown",
    "cube",
    "cyan",
    "cylinder",
    "gray",
    "green",
    "metal",
    "no",
    "purple",
    "red",
    "rubber",
    "sphere",
    "yellow",
    "yes",
)
TYPES = ("descriptive", "explanatory", "predictive", "counterfactual")
_IDS = {word: number for number, word in enumerate(WORDS, 1)}


def word_ids(text: str, length: int) -> list[int]:
    """Each word's number in `WORDS`, from 1, padded with 0 to `length`. Commas and 's are part of a word."""
    words = text.lower().replace("?", "").split()
    for word in words:
        if word not in _IDS:
            raise ValueError(f"the word {word!r} of {text!r:.200} is not in CLEVRER's vocabulary")
    if not 0 < len(words) <= length:
        raise ValueError(f"{text!r:.200} must have 1 to {length} words")
    return [_IDS[word] for word in words] + [0] * (length - len(words))
