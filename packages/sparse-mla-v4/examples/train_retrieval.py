"""Trains one layer of sparse attention, and its indexer, to look up facts from far back. It takes a CPU a few minutes.

    python packages/sparse-mla-v4/examples/train_retrieval.py

A sequence begins with facts, each a token that stands for a name and a value. Filler follows, and at the end come
questions that give only a name. As DeepSeek does, we first attend to everything while the indexer learns from that.
Then each question attends to only the four tokens that its indexer selects.
"""

import argparse
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from attn_core import KVPool, sparse_mla
from attn_sparse_mla_v4 import indexer_loss, learned_topk

NAMES, VALUES, FACTS, BATCH, TOP = 32, 16, 8, 16, 4
WIDTH, HEADS, INDEX_HEADS, INDEX_DIM = 64, 2, 4, 32


class Batch(NamedTuple):
    names: Tensor
    """[BATCH, length]. NAMES marks filler."""
    values: Tensor
    asked: Tensor
    """[BATCH, FACTS]: the place of the fact that answers each question."""


class Report(NamedTuple):
    step: int
    loss: float
    indexer_loss: float
    recall: float
    """The share of the questions whose fact is among the indexer's top."""


def draw(length: int) -> Batch:
    places = torch.rand(BATCH, length // 4).topk(FACTS).indices
    names = torch.full((BATCH, length), NAMES).scatter(1, places, torch.rand(BATCH, NAMES).topk(FACTS).indices)
    return Batch(names, torch.randint(VALUES, (BATCH, length)), places)


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.of_name, self.of_value = nn.Embedding(NAMES + 1, WIDTH), nn.Embedding(VALUES, WIDTH)
        self.to_q, self.to_row, self.to_answer = (
            nn.Linear(WIDTH, HEADS * WIDTH),
            nn.Linear(WIDTH, WIDTH),
            nn.Linear(HEADS * WIDTH, VALUES),
        )
        self.to_index_q, self.to_index_key = nn.Linear(WIDTH, INDEX_HEADS * INDEX_DIM), nn.Linear(WIDTH, INDEX_DIM)
        self.to_weights = nn.Linear(WIDTH, INDEX_HEADS)

    def forward(self, batch: Batch, is_dense: bool) -> tuple[Tensor, Tensor, Tensor]:
        """The answers' logits, the indexer's losses, and its selections."""
        length = batch.names.shape[1]
        tokens = self.of_name(batch.names) + self.of_value(batch.values)
        questions = self.of_name(batch.names.gather(1, batch.asked)).flatten(0, 1)
        q, rows = self.to_q(questions).unflatten(1, (HEADS, WIDTH)), self.to_row(tokens).flatten(0, 1)

        # Only its own loss trains the indexer, and that trains nothing else.
        index_q = self.to_index_q(questions.detach()).unflatten(1, (INDEX_HEADS, INDEX_DIM))
        keys, weights = self.to_index_key(tokens.detach()), self.to_weights(questions.detach()) / INDEX_DIM
        with torch.no_grad():
            logits = (weights[:, None] @ (index_q @ keys.repeat_interleave(FACTS, 0).mT).relu())[:, 0]
            top = learned_topk(logits, TOP)

        starts = torch.arange(BATCH, dtype=torch.int32).repeat_interleave(FACTS) * length
        indices = starts[:, None] + (torch.arange(length, dtype=torch.int32) if is_dense else top)
        out, lse = sparse_mla(q, KVPool(rows, indices), return_lse=True)
        losses = indexer_loss(index_q, keys.flatten(0, 1), weights, q, rows, indices=indices, lse=lse)
        return self.to_answer(out.flatten(1)), losses, top


def train(steps: int, length: int) -> Iterator[Report]:
    """The first half of the steps is the dense warm-up."""
    torch.manual_seed(0)
    model = Model()
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for step in range(steps + 1):
        batch = draw(length)
        logits, losses, top = model(batch, is_dense=step < steps // 2)
        loss = nn.functional.cross_entropy(logits, batch.values.gather(1, batch.asked).flatten())
        optimizer.zero_grad()
        (loss + losses.mean()).backward()
        optimizer.step()
        if step % max(1, steps // 10) == 0:
            yield Report(
                step, loss.item(), losses.mean().item(), (top == batch.asked.view(-1, 1)).any(1).float().mean().item()
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--length", type=int, default=1024, help=f"of a sequence, from {4 * FACTS}")
    options = parser.parse_args()
    if options.length < 4 * FACTS or options.steps < 0:
        parser.error(f"--length is {options.length} and --steps {options.steps}; they take at least {4 * FACTS} and 0")
    for each in train(options.steps, options.length):
        print(f"step {each.step:4}: loss {each.loss:.3f}, KL {each.indexer_loss:.3f}, recall {each.recall:.0%}")


if __name__ == "__main__":
    main()
