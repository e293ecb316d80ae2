"""The classes of Action Genome (Ji et al., 2020), in its order."""

OBJECTS = (
    *("person", "bag", "bed", "blanket", "book", "box", "broom", "chair", "closet/cabinet", "clothes"),
    *("cup/glass/bottle", "dish", "door", "doorknob", "doorway", "floor", "food", "groceries", "laptop", "light"),
    *("medicine", "mirror", "paper/notebook", "phone/camera", "picture", "pillow", "refrigerator", "sandwich"),
    *("shelf", "shoe", "sofa/couch", "table", "television", "towel", "vacuum", "window"),
)
PREDICATES = (
    *("looking_at", "not_looking_at", "unsure"),
    *("above", "beneath", "in_front_of", "behind", "on_the_side_of", "in"),
    *("carrying", "covered_by", "drinking_from", "eating", "have_it_on_the_back", "holding", "leaning_on", "lying_on"),
    *("not_contacting", "other_relationship", "sitting_on", "standing_on", "touching", "twisting", "wearing"),
    *("wiping", "writing_on"),
)


def plain(name: str) -> str:
    """As the data set's lists spell a name, which its annotations spell with / and _."""
    return name.lower().replace("/", "").replace("_", "").replace(" ", "")
