"""A small language model with a choice of losses."""

import torch
from torch import nn
from torch.nn import functional

LOSSES = {
    "plain": lambda logits, ids: functional.cross_entropy(logits.flatten(0, 1).float(), ids.flatten()),
    "capped and shifted": lambda logits, ids: functional.cross_entropy(
        (30 * torch.tanh(logits / 30))[:, :-1].transpose(1, 2), ids[:, 1:]
    ),
    "gathered": lambda logits, ids: -logits.log_softmax(-1).gather(-1, ids[..., None]).mean(),
    "by hand": lambda logits, ids: (logits.logsumexp(-1) - logits.gather(-1, ids[..., None])[..., 0]).mean(),
}


class LanguageModel(nn.Module):
    def __init__(self, vocabulary=8000, width=128, layers=3, loss="plain"):
        super().__init__()
        self.embedding, self.loss = nn.Embedding(vocabulary, width), loss
        blocks = (
            nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)) for _ in range(layers)
        )
        self.layers = nn.Sequential(*blocks)
        self.head = nn.Linear(width, vocabulary, bias=False)

    def forward(self, ids):
        return LOSSES[self.loss](self.head(self.layers(self.embedding(ids))), ids)


def tokens(batch=1, seq=2048):
    return torch.arange(batch * seq).view(batch, seq) % 100
