"""A small text classifier, after Tang et al., "Distilling Task-Specific Knowledge from BERT into
Simple Neural Networks" (2019)."""

import torch
from torch import Tensor, nn

from distill.models.sizes import require_sizes


class BiLSTM(nn.Module):
    """A text classifier: embeddings, an LSTM each way, and a head on the maximum over tokens.

    Padding changes nothing: wherever it is, each LSTM reads it last. It packs no sequences,
    so it needs no lengths on the host and exports to ONNX.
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
        length = input_ids.shape[1]
        steps, is_padding = torch.arange(length, device=input_ids.device), attention_mask == 0
        tokens = self.drop(self.embed(input_ids))

        def read(lstm: nn.LSTM, rank: Tensor) -> Tensor:
            """The LSTM's state at each token, having read them by `rank` and the padding last."""
            order = torch.where(is_padding, steps + length, rank).argsort(1)
            states = lstm(tokens.gather(1, order.unsqueeze(2).expand_as(tokens)))[0]
            return states.gather(1, order.argsort(1).unsqueeze(2).expand_as(states))  # type: ignore[no-any-return]

        states = torch.cat([read(self.ahead, steps), read(self.back, length - 1 - steps)], 2)
        # No state is below -1.
        pooled = states.masked_fill(is_padding.unsqueeze(2), -1).amax(1)
        logits: Tensor = self.head(self.drop(pooled))
        return logits
