"""The settings of an STKET model, and of its training."""

from dataclasses import dataclass

from statm_kernels.toolkit import expect_choice, expect_positive, expect_probability
from statm_models.data.action_genome_names import OBJECTS, PREDICATES
from statm_models.training.settings import Settings

PERSON = 1
PROTOCOLS = ("predcls", "sgcls", "sgdet")
# The side of a union feature.
UNION_SIDE = 7


@dataclass(frozen=True)
class STKETConfig:
    """The defaults are the authors' released model. Each field is an override of `create`."""

    # What is given: true boxes and classes, true boxes, or nothing.
    protocol: str = "predcls"
    # With the background, which is 0, and the person, which is 1.
    object_classes: int = 37
    # Of attention, of which exactly one holds; spatial; and contact.
    predicates: tuple[int, int, int] = (3, 6, 17)
    # Its place among the contact predicates, or None if there is no such predicate.
    not_contacting: int | None = 8
    # Of the classes from 1 on, and of the predicates. None gives Action Genome's if their number fits.
    object_names: tuple[str, ...] | None = None
    predicate_names: tuple[str, ...] | None = None

    # What the detector is given and gives.
    short_side: int = 600
    feature_dim: int = 2048
    union_channels: int = 1024

    # A row is three visual parts and two class embeddings wide.
    part_dim: int = 512
    embedding_dim: int = 200
    mask_channels: tuple[int, int] = (128, 256)
    classifier_dims: tuple[int, int] = (128, 1024)
    knowledge_dims: tuple[int, ...] = (128, 256, 512)
    heads: int = 8
    ffn_dim: int = 2048
    dropout: float = 0.1

    # 0 leaves TKEL or STA out, and the last stack that remains predicts.
    skel_layers: int = 2
    tkel_layers: int = 2
    sta_layers: int = 2
    window: int = 4

    # Whether SKEL, and TKEL, are given knowledge.
    spatial_knowledge: bool = True
    temporal_knowledge: bool = True
    knowledge_losses: bool = True
    contact_threshold: float = 0.8
    # For spatial and contact predicates: "bce", or the multi-label "margin" loss.
    loss: str = "bce"

    # Where the paper differs from the release. Its choice is the second of each.
    matching: str = "label"  # or "iou": the same label, and the most overlap
    sta_input: str = "mean"  # or "concat"
    sta_span: str = "occurrences"  # or "frames"
    sta_feed_forward: bool = True
    learn_knowledge: bool = True
    transitions: str = "contact"  # or "all"
    # The least IoU at which `matching="iou"` links two objects.
    match_iou: float = 0.3

    def __post_init__(self) -> None:
        sizes = ("feature_dim", "union_channels", "part_dim", "embedding_dim", "heads", "ffn_dim")
        expect_positive(**{name: getattr(self, name) for name in sizes})
        for name, count in (("predicates", 3), ("mask_channels", 2), ("classifier_dims", 2), ("knowledge_dims", None)):
            widths = getattr(self, name)
            if not isinstance(widths, tuple | list) or len(widths) != (count or min(len(widths), 16)):
                raise ValueError(f"{name} must be a tuple of {count or 'at most 16'} sizes, got {widths!r}")
            for width in widths:
                expect_positive(**{name: width})
        choices = {
            "protocol": PROTOCOLS,
            "object_classes": range(3, 1 << 16),
            "short_side": range(32, 2049),
            "skel_layers": range(1, 65),
            "tkel_layers": range(65),
            "sta_layers": range(65),
            "window": range(1, 65),
            "loss": ("bce", "margin"),
            "matching": ("label", "iou"),
            "sta_input": ("mean", "concat"),
            "sta_span": ("occurrences", "frames"),
            "transitions": ("contact", "all"),
        }
        expect_choice("the number of predicates", sum(self.predicates), range(1, 1 << 16))
        if self.not_contacting is not None:
            expect_choice("not_contacting", self.not_contacting, range(self.predicates[2]))
        switches = (
            "spatial_knowledge",
            "temporal_knowledge",
            "knowledge_losses",
            "sta_feed_forward",
            "learn_knowledge",
        )
        for name, allowed in (choices | dict.fromkeys(switches, (False, True))).items():
            expect_choice(name, getattr(self, name), allowed)
        for name in ("dropout", "contact_threshold", "match_iou"):
            expect_probability(name, getattr(self, name))
        if self.dim % self.heads:
            raise ValueError(f"heads ({self.heads}) must divide 3 * part_dim + 2 * embedding_dim ({self.dim})")
        for name, count in (("object_names", self.object_classes - 1), ("predicate_names", sum(self.predicates))):
            if (names := getattr(self, name)) is not None and len(names) != count:
                raise ValueError(f"{name} must have {count} names, got {len(names)}")

    def unused(self) -> dict[str, str]:
        """The settings that have no effect beside the others, each with the reason."""
        reasons: dict[str, str] = {}
        temporal = self.tkel_layers > 0 and self.temporal_knowledge
        if not temporal:
            reasons |= dict.fromkeys(("transitions", "contact_threshold"), "the model has no temporal knowledge")
        if not self.tkel_layers:
            reasons |= dict.fromkeys(("temporal_knowledge", "sta_input"), "tkel_layers is 0")
        if not self.sta_layers:
            reasons |= dict.fromkeys(("window", "sta_input", "sta_span", "sta_feed_forward"), "sta_layers is 0")
        if not (temporal or self.spatial_knowledge):
            reasons |= dict.fromkeys(("knowledge_losses", "learn_knowledge"), "the model has no knowledge")
        if not (temporal or self.sta_layers):
            reasons |= dict.fromkeys(("matching", "match_iou"), "the model has neither STA nor temporal knowledge")
        if self.matching != "iou":
            reasons["match_iou"] = "objects are matched by label alone"
        return reasons

    def expect_weights_fit(self, trained: "STKETConfig") -> None:
        """Raise if these settings would run a part that `trained` left untrained, or read its weights otherwise."""
        # SGDet takes its classes from the detector, so it runs on the weights of any protocol.
        if self.protocol == "sgcls" and trained.protocol == "predcls":
            raise ValueError(
                "sgcls needs the object classifier, which predcls does not train; use weights trained as sgcls or sgdet"
            )
        if self.spatial_knowledge and not trained.spatial_knowledge:
            raise ValueError("spatial_knowledge was off in training, so its weights were never trained")
        if self.tkel_layers and self.temporal_knowledge and not trained.temporal_knowledge:
            raise ValueError("temporal_knowledge was off in training, so its weights were never trained")
        if self.heads != trained.heads:
            raise ValueError(f"the weights were trained with heads={trained.heads}, and mean nothing with {self.heads}")
        if tuple(self.predicates) != tuple(trained.predicates):
            raise ValueError(f"the weights were trained with predicates={trained.predicates}, not {self.predicates}")

    @property
    def dim(self) -> int:
        """The width of a pair's row."""
        return 3 * self.part_dim + 2 * self.embedding_dim

    @property
    def class_labels(self) -> tuple[str, ...]:
        """The name of each class, from the background on."""
        return "background", *(self.object_names or _named(OBJECTS, self.object_classes - 1, "object", 1))

    @property
    def predicate_labels(self) -> tuple[str, ...]:
        """The name of each predicate."""
        return self.predicate_names or _named(PREDICATES, sum(self.predicates), "predicate", 0)


def _named(usual: tuple[str, ...], count: int, kind: str, first: int) -> tuple[str, ...]:
    """Action Genome's names if there are `count` of them, and otherwise numbered ones."""
    return usual if len(usual) == count else tuple(f"{kind}_{number}" for number in range(first, first + count))


@dataclass(frozen=True)
class STKETSettings(Settings):
    """How STKET is trained. `batch_size` counts videos."""

    steps: int | None = None
    epochs: int = 10
    batch_size: int = 1
    learning_rate: float = 2e-5
    max_grad_norm: float | None = 5.0
    weight_decay: float = 0.01
    # The share of the training videos that is set aside to drive the schedule and to choose the best model.
    held_out: float = 0.05
    # Files: the detector's weights, and GloVe vectors as text.
    detector: str | None = None
    glove: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        expect_probability("weight_decay", self.weight_decay)
        if not 0 <= self.held_out <= 0.5:
            raise ValueError(f"held_out must lie between 0 and 0.5, got {self.held_out}")
