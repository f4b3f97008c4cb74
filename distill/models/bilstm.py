"""A small text classifier, after Tang et al., "Distilling Task-Specific Knowledge from BERT into
Simple Neural Networks" (2019)."""

import torch
from torch import Tensor, nn

from distill.models.sizes import require_sizes


class BiLSTM(nn.Module):
    """Embeddings, an LSTM each way, and a head on each feature's maximum over the tokens.

    Padding changes nothing: wherever it is, it moves to the right before the embedding. It packs no
    sequences, so it needs no lengths on the host and exports to ONNX.
    """

    def __init__(
        self,
        vocabulary: int = 30522,
        embedding: int = 64,
        hidden: int = 128,
        classes: int = 2,
        dropout: float = 0.3,
    ) -> None:
        super().__init__()
        require_sizes(vocabulary=vocabulary, embedding=embedding, hidden=hidden, classes=classes)
        self.embed = nn.Embedding(vocabulary, embedding)
        nn.init.normal_(self.embed.weight, std=0.1)
        self.ahead, self.back = (nn.LSTM(embedding, hidden, batch_first=True) for _ in range(2))
        self.drop = nn.Dropout(dropout)
        self.head = nn.Linear(2 * hidden, classes)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        steps = torch.arange(input_ids.shape[1], device=input_ids.device)
        tokens_first = torch.where(attention_mask == 0, steps + input_ids.shape[1], steps).argsort(
            1
        )
        input_ids = input_ids.gather(1, tokens_first)
        attention_mask = attention_mask.gather(1, tokens_first)
        mirrored = attention_mask.sum(1, keepdim=True) - 1 - steps
        order = torch.where(mirrored >= 0, mirrored, steps).unsqueeze(2)

        def reversed_(tokens: Tensor) -> Tensor:
            return tokens.gather(1, order.expand_as(tokens))

        tokens = self.drop(self.embed(input_ids))
        states = torch.cat([self.ahead(tokens)[0], reversed_(self.back(reversed_(tokens))[0])], 2)
        # No state is below -1.
        pooled = states.masked_fill(attention_mask.unsqueeze(2) == 0, -1).amax(1)
        logits: Tensor = self.head(self.drop(pooled))
        return logits
