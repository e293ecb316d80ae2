"""The model: a transformer over a video's slots and a question's words."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from statm_kernels import ragged_attention
from statm_kernels.toolkit import expect_shape, is_unmodified, linear
from statm_models.families.aloe.config import AloeConfig
from statm_models.families.aloe.text import ANSWERS, WORDS, word_ids
from statm_models.tracking.slotformer import encoder_stack
from statm_models.tracking.transformer import EncoderLayer

# The extra channels that say what kind of token a word or a slot is.
_WORD_TAGS = 4
_SLOT_TAGS = 2
# On a GPU, torch fuses attention only if the head_dim is a multiple of this.
_HEAD_ALIGNMENT = 8


class Sequences(NamedTuple):
    """A batch of S sequences. A descriptive question is one sequence, and any other has one for each choice."""

    slots: Tensor  # [questions, frames, N, D]
    words: Tensor  # [S, question_words + choice_words]
    question: Tensor  # [S], into `slots`
    is_choice: Tensor  # bool [S]


def sequences_of(question: str, choices: Sequence[str], config: AloeConfig) -> list[list[int]]:
    """The word ids of a question's sequences: one for each choice, or one alone if there are no choices."""
    if not choices:
        return [word_ids(question, config.question_words + config.choice_words)]
    return [word_ids(question, config.question_words) + word_ids(choice, config.choice_words) for choice in choices]


def _unmodified_layers(encoder: nn.TransformerEncoder) -> list[EncoderLayer] | None:
    """The encoder's layers, if their weights say all that it computes."""
    if not is_unmodified(encoder, nn.TransformerEncoder) or encoder.norm is not None:
        return None
    layers = cast(list[EncoderLayer], list(encoder.layers))
    unmodified = all(is_unmodified(layer, EncoderLayer) and layer.has_unmodified_layers() for layer in layers)
    return layers if unmodified else None


class _Packed:
    """Sequences one after another, without their padding. Finding it makes the host wait for a GPU."""

    def __init__(self, x: Tensor, not_padding: Tensor) -> None:
        self.tokens = x[not_padding]  # [tokens, dim]
        self._offsets = functional.pad(not_padding.sum(dim=1).cumsum(0), (1, 0))

    def first(self, x: Tensor) -> Tensor:
        """Each sequence's first token, [S, ...]."""
        return x[self._offsets[:-1]]

    def attend(self, qkv: Tensor, dropout_p: float, first_only: bool) -> Tensor:
        """From [tokens, 3, H, E] to [tokens, H, E], or to [S, H, E] for the first tokens alone."""
        q, k, v = qkv.unbind(1)
        query_offsets = self._offsets
        if first_only:
            q = self.first(q)
            query_offsets = torch.arange(len(self._offsets), device=q.device)
        return ragged_attention(q, k, v, query_offsets, self._offsets, dropout_p=dropout_p)


class _Padded:
    """Sequences of one length, for torch's fused attention, which on a GPU suits long sequences of narrow heads."""

    def __init__(self, x: Tensor, not_padding: Tensor) -> None:
        self.tokens = x  # [S, length, dim]
        self._visible = not_padding[:, None, None]

    def first(self, x: Tensor) -> Tensor:
        """Each sequence's first token, [S, ...]."""
        return x[:, 0]

    def attend(self, qkv: Tensor, dropout_p: float, first_only: bool) -> Tensor:
        """From [S, length, 3, H, E] to [S, length, H, E], or to [S, H, E] for the first tokens alone."""
        head_dim = qkv.shape[-1]
        aligned = functional.pad(qkv, (0, -head_dim % _HEAD_ALIGNMENT))
        q, k, v = (each.transpose(1, 2) for each in aligned.unbind(2))
        attended = functional.scaled_dot_product_attention(
            q[:, :, :1] if first_only else q, k, v, self._visible, dropout_p, scale=head_dim**-0.5
        )
        attended = attended.transpose(1, 2)[..., :head_dim]
        return self.first(attended) if first_only else attended


def _first_outputs(layers: Sequence[EncoderLayer], batch: _Packed | _Padded) -> Tensor:
    """Run unmodified layers, and give each sequence's first output, [S, dim]."""
    x = batch.tokens
    for number, layer in enumerate(layers, 1):
        attention = layer.self_attn
        dropout_p = attention.dropout if layer.training else 0.0
        qkv = linear(layer.norm1(x), attention.in_proj_weight, attention.in_proj_bias)
        is_last = number == len(layers)
        if is_last:  # only the first tokens' outputs are read
            x = batch.first(x)
        attended = batch.attend(qkv.unflatten(-1, (3, attention.num_heads, -1)), dropout_p, first_only=is_last)
        x = x + layer.dropout1(linear(attended.flatten(-2), attention.out_proj.weight, attention.out_proj.bias))
        hidden = layer.dropout(linear(layer.norm2(x), layer.linear1.weight, layer.linear1.bias, relu=True))
        x = x + layer.dropout2(linear(hidden, layer.linear2.weight, layer.linear2.bias))
    return x


def _head(dim: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(dim, hidden), nn.ReLU(), nn.Linear(hidden, outputs))


def _masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).sum() / mask.sum().clamp(min=1)


class Aloe(nn.Module):
    """Aloe (Ding et al., 2021) answers CLEVRER's questions from slots.

    A sequence is a summary token, the slots of all frames, and the words. The heads read the summary's output.
    """

    def __init__(self, config: AloeConfig) -> None:
        super().__init__()
        self.config = config
        word_dim = config.embedding_dim + _WORD_TAGS
        dim = word_dim * config.heads
        length = 1 + config.frames * config.slot_count + config.question_words + config.choice_words
        self.summary = nn.Parameter(torch.zeros(1, 1, dim))
        self.positions = nn.Parameter(torch.zeros(1, length, dim))
        self.embedding = nn.Embedding(1 + len(WORDS), config.embedding_dim)
        self.from_word = nn.Linear(word_dim, dim)
        self.from_slot = nn.Linear(config.slot_dim + _SLOT_TAGS, dim)
        self.encoder = encoder_stack(dim, config.heads, config.mlp_dim, config.layers, config.dropout)
        self.to_answer = _head(dim, config.answer_dim, len(ANSWERS))
        self.to_verdict = _head(dim, config.answer_dim, 1)

    def forward(self, given: Sequences) -> tuple[Tensor, Tensor]:
        """For every sequence, the answers' logits [S, 22] and the choice's logit [S]. Its kind says which counts."""
        config = self.config
        slots, words, question, is_choice = given
        expect_shape("slots", slots, "QTND", (None, config.frames, config.slot_count, config.slot_dim))
        expect_shape("words", words, "SW", (len(question), config.question_words + config.choice_words))
        slot_tokens = self._slot_tokens(slots)
        word_tokens = self._word_tokens(words, is_choice)
        summary_tokens = self.summary.expand(len(words), -1, -1)
        x = torch.cat([summary_tokens, slot_tokens.index_select(0, question), word_tokens], dim=1)
        not_padding = functional.pad(words != 0, (x.shape[1] - words.shape[1], 0), value=True)
        x = x + self.positions
        layers = _unmodified_layers(self.encoder)
        if layers is None:
            summary = self.encoder(x, src_key_padding_mask=~not_padding)[:, 0]
        else:
            batch = _Packed(x, not_padding) if x.is_cpu else _Padded(x, not_padding)
            summary = _first_outputs(layers, batch)
        return self.to_answer(summary).float(), self.to_verdict(summary)[:, 0].float()

    def _slot_tokens(self, slots: Tensor) -> Tensor:
        """[questions, frames * N, dim]. Each slot is tagged (0, 1): no word, and a slot."""
        tagged = functional.pad(slots.flatten(1, 2), (0, 1))
        tagged = functional.pad(tagged, (0, 1), value=1)
        return self.from_slot(tagged)

    def _word_tokens(self, words: Tensor, is_choice: Tensor) -> Tensor:
        """[S, words, dim]. Each is tagged with whether it comes before a choice, the opposite, and (1, 0): a word."""
        in_question = torch.arange(words.shape[1], device=words.device) < self.config.question_words
        before_choice = is_choice[:, None] & in_question
        is_word = torch.ones_like(before_choice)
        is_slot = torch.zeros_like(before_choice)
        tags = torch.stack([before_choice, ~before_choice, is_word, is_slot], dim=2)
        return self.from_word(torch.cat([self.embedding(words), tags], dim=2))

    def losses(self, given: Sequences, labels: Tensor) -> dict[str, Tensor]:
        """`labels` [S] are answers' numbers, and for choices 1 if correct. A kind with no sequence has no loss."""
        answers, verdicts = self(given)
        descriptive = functional.cross_entropy(answers, labels, reduction="none")
        choices = functional.binary_cross_entropy_with_logits(verdicts, labels.float(), reduction="none")
        return {
            "descriptive": _masked_mean(descriptive, ~given.is_choice),
            "choices": _masked_mean(choices, given.is_choice),
        }

    @torch.no_grad()
    def answer(self, slots: Tensor, question: str, choices: Sequence[str] = ()) -> str | list[bool]:
        """A word or, given `choices`, whether each is correct. It reads the last frames of `slots`, [T, N, D].

        For a question about what happens next, give slots that a rollout has lengthened; otherwise those observed.
        """
        if slots.ndim != 3 or len(slots) < self.config.span:
            raise ValueError(
                f"slots must be [T, N, D] with at least {self.config.span} frames, got {list(slots.shape)}"
            )
        words = torch.tensor(sequences_of(question, choices, self.config), device=self.summary.device)
        sequences = Sequences(
            slots=slots[None, -self.config.span :: self.config.stride].to(self.summary),
            words=words,
            question=words.new_zeros(len(words)),
            is_choice=words.new_full([len(words)], bool(choices), dtype=torch.bool),
        )
        answers, verdicts = self(sequences)
        if choices:
            return (verdicts > 0).tolist()
        return ANSWERS[1 + int(answers[0, 1:].argmax())]  # answer 0 is not used
