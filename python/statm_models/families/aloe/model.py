"""The model: a transformer over a video's slots and a question's words."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from statm_kernels import ragged_attention
from statm_kernels.toolkit import expect_shape, is_unmodified, linear
from statm_models.families.aloe.config import AloeConfig
from statm_models.families.aloe.text import ANSWERS, WORDS, word_ids
from statm_models.tracking.slotformer import encoder_stack
from statm_models.tracking.transformer import EncoderLayer


class Sequences(NamedTuple):
    """A descriptive question is one sequence, and any other has one for each choice."""

    slots: Tensor  # [questions, frames, N, D]
    words: Tensor  # [S, question_words + choice_words]
    question: Tensor  # [S], into `slots`
    is_choice: Tensor  # bool [S]


def sequences_of(question: str, choices: Sequence[str], config: AloeConfig) -> list[list[int]]:
    if not choices:
        return [word_ids(question, config.question_words + config.choice_words)]
    return [word_ids(question, config.question_words) + word_ids(choice, config.choice_words) for choice in choices]


def _is_stock_encoder(encoder: Any) -> bool:
    if not is_unmodified(encoder, nn.TransformerEncoder) or encoder.norm is not None:
        return False
    return all(is_unmodified(layer, EncoderLayer) and layer.has_unmodified_layers() for layer in encoder.layers)


def _first_outputs(layers: Any, x: Tensor, lengths: Tensor) -> Tensor:
    """Stock pre-norm layers on packed sequences, with no padding. The last one runs for each first token alone."""
    offsets = asking = functional.pad(lengths.cumsum(0), (1, 0))
    for number, layer in enumerate(layers, 1):
        attention, rate = layer.self_attn, layer.self_attn.dropout * layer.training
        packed = linear(layer.norm1(x), attention.in_proj_weight, attention.in_proj_bias)
        q, k, v = packed.unflatten(1, (3, attention.num_heads, -1)).unbind(1)
        if number == len(layers):
            x, q, asking = x[offsets[:-1]], q[offsets[:-1]], torch.arange(len(offsets), device=x.device)
        attended = ragged_attention(q, k, v, asking, offsets, dropout_p=rate).flatten(1)
        x = x + layer.dropout1(linear(attended, attention.out_proj.weight, attention.out_proj.bias))
        hidden = layer.dropout(linear(layer.norm2(x), layer.linear1.weight, layer.linear1.bias, relu=True))
        x = x + layer.dropout2(linear(hidden, layer.linear2.weight, layer.linear2.bias))
    return x


class Aloe(nn.Module):
    def __init__(self, config: AloeConfig) -> None:
        super().__init__()
        self.config, dim = config, (config.embedding_dim + 4) * config.heads
        length = 1 + config.frames * config.slot_count + config.question_words + config.choice_words
        self.summary, self.positions = nn.Parameter(torch.zeros(1, 1, dim)), nn.Parameter(torch.zeros(1, length, dim))
        self.embedding = nn.Embedding(1 + len(WORDS), config.embedding_dim)
        self.from_word, self.from_slot = nn.Linear(config.embedding_dim + 4, dim), nn.Linear(config.slot_dim + 2, dim)
        self.encoder = encoder_stack(dim, config.heads, config.mlp_dim, config.layers, config.dropout)
        self.to_answer, self.to_verdict = (
            nn.Sequential(nn.Linear(dim, config.answer_dim), nn.ReLU(), nn.Linear(config.answer_dim, outputs))
            for outputs in (len(ANSWERS), 1)
        )

    def forward(self, given: Sequences) -> tuple[Tensor, Tensor]:
        """For every sequence, the answers' logits [S, 22] and the choice's logit [S]. Its kind says which counts."""
        config, (slots, words, question, is_choice) = self.config, given
        expect_shape("slots", slots, "QTND", (None, config.frames, config.slot_count, config.slot_dim))
        expect_shape("words", words, "SW", (len(question), config.question_words + config.choice_words))
        seen = self.from_slot(functional.pad(functional.pad(slots.flatten(1, 2), (0, 1)), (0, 1), value=1))
        asks = is_choice[:, None] & (torch.arange(words.shape[1], device=words.device) < config.question_words)
        tags = torch.stack([asks, ~asks, torch.ones_like(asks), torch.zeros_like(asks)], dim=2)
        read = self.from_word(torch.cat([self.embedding(words), tags], dim=2))
        x = torch.cat([self.summary.expand(len(words), -1, -1), seen.index_select(0, question), read], dim=1)
        real = functional.pad(words != 0, (x.shape[1] - words.shape[1], 0), value=True)
        if _is_stock_encoder(self.encoder):
            summary = _first_outputs(self.encoder.layers, (x + self.positions)[real], real.sum(dim=1))
        else:
            summary = self.encoder(x + self.positions, src_key_padding_mask=~real)[:, 0]
        return self.to_answer(summary).float(), self.to_verdict(summary)[:, 0].float()

    def losses(self, given: Sequences, labels: Tensor) -> dict[str, Tensor]:
        """`labels` [S] are answers' numbers, and for choices 1 if correct. A kind with no sequence has no loss."""
        answers, verdicts = self(given)
        each = {
            "descriptive": (functional.cross_entropy(answers, labels, reduction="none"), ~given.is_choice),
            "choices": (
                functional.binary_cross_entropy_with_logits(verdicts, labels.float(), reduction="none"),
                given.is_choice,
            ),
        }
        return {name: (loss * counts).sum() / counts.sum().clamp(min=1) for name, (loss, counts) in each.items()}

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
        read, first = slots[None, -self.config.span :: self.config.stride].to(self.summary), words.new_zeros(len(words))
        answers, verdicts = self(Sequences(read, words, first, torch.full_like(first, bool(choices), dtype=torch.bool)))
        return (verdicts > 0).tolist() if choices else ANSWERS[1 + int(answers[0, 1:].argmax())]
