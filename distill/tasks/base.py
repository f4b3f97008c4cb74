"""The methods of a task, with the defaults that a new one starts from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from torch import nn

from distill.arguments import CallArgs
from distill.batch import LABELS, Batch, main_output
from distill.losses import KD, MSE, Loss
from distill.routing import Signature, route
from distill.tasks.collation import collate
from distill.tasks.metrics import Metric

TEMPERATURE = 2.0
# KD's part of the output's influence, where MSE has the rest.
_KD_SHARE = 0.75


@dataclass(frozen=True)
class OutputPair:
    """An output of the student's and one of a teacher's, as the default recipe found them."""

    # The student's output's name, such as `output[logits]`, and how many features it has.
    name: str
    width: int
    # How the two models end: in "logits", "masked" logits, a "sigmoid", or plain "values".
    kinds: frozenset[str]
    # Whether both have the same classes; and whether those are the tokens of a vocabulary.
    same_classes: bool
    predicts_tokens: bool
    # Whether the student also learns from labels.
    labelled: bool


class OutputTerm(NamedTuple):
    """A loss that the default recipe puts on a pair of outputs."""

    name: str
    loss: Loss
    # Its part of the pair's weight.
    share: float = 1.0
    balance: bool = True


def _keeps_a_cache(model: nn.Module) -> bool:
    """Whether it is a Hugging Face decoder, whose cache only serves generating."""
    signature = Signature.of(model)
    return "use_cache" in signature.names or (
        signature.more_keywords and hasattr(model, "generate")
    )


class BaseTask:
    """What a model is trained to do. Subclass it, and override what differs for your task.

    As it stands, it pads and stacks samples, calls the model without its labels, and predicts the
    model's main output. It has no loss and no metrics.
    """

    # What the run's summary and its record call it. By default, the subclass's name.
    name: ClassVar[str] = "BaseTask"
    # What the labels are: "classes", "numbers", or made from the "inputs" by `add_labels`.
    label_kind: ClassVar[str] = "classes"
    # Whether the labels go into the model's forward.
    passes_labels: ClassVar[bool] = False
    # Whether `loss()` is given what goes into a model's final softmax or sigmoid, not its result.
    loss_takes_logits: ClassVar[bool] = False
    # After the labels' name, a modifier of `add_loss`'s mask: where the output terms count.
    output_mask: ClassVar[str | None] = None
    # Whether a model that takes the labels and returns a loss is trained on that, not on `loss()`.
    prefers_model_loss = False
    # Whether the main output is `[batch, positions]`, and so has padding but no axis of features.
    outputs_by_position = False

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__name__)

    def __str__(self) -> str:
        return self.name

    def collate(self, samples: Sequence[Batch], padded: bool) -> Batch:
        """One batch of these samples. `padded` says that the data's samples differ in length."""
        return collate(samples, padded)

    def add_labels(self, batch: Batch) -> Batch:
        """The batch after preprocessing, with any labels that are made from its inputs."""
        return batch

    def inputs(self, model: nn.Module, batch: Batch) -> CallArgs:
        """The arguments of the model's forward, as `(args, keywords)`."""
        args, keywords = route(model, batch, self.passes_labels)
        if _keeps_a_cache(model):
            keywords.setdefault("use_cache", False)
        return CallArgs(args, keywords)

    def resolve(self, model: nn.Module, batch: Batch) -> "BaseTask":
        """The task that a run takes, having seen its student and one batch. It is asked once."""
        return self

    def class_count(self, model: nn.Module, batch: Batch) -> int | None:
        """How many of the data's classes the model tells apart; None if that does not apply."""
        return None

    def given_sigmoid(self) -> "BaseTask":
        """The task for a model that is known to end in a sigmoid, which may settle a guess."""
        return self

    def loss(self) -> Callable[..., Any] | None:
        """A new loss of `(main output, labels)`, which gets the padding if it declares a `mask`.

        It serves the default recipe, the baseline and a teacher's pretraining.
        """
        return None

    def predict(self, model: nn.Module, batch: Batch) -> Any:
        """The model's answers to a batch. A task may decode or generate here."""
        args, keywords = self.inputs(model, batch)
        return main_output(model(*args, **keywords))

    def metrics(self) -> dict[str, Metric]:
        """New metrics by name, the main one first."""
        return {}

    def chance(self) -> Metric | None:
        """A new metric for the accuracy of guessing, which any working teacher beats."""
        return None

    def scored(self, predictions: Any, batch: Batch) -> tuple[Any, Any]:
        """The arguments of each metric's `update`: predictions, and their targets."""
        return predictions, batch[LABELS]

    def as_probabilities(self, predictions: Any, targets: Any) -> tuple[Any, Any]:
        """What `scored` gave, for a metric of another library's, which would guess at logits."""
        return predictions, targets

    def agreement_metrics(self) -> dict[str, Metric]:
        """New metrics that score the student against its teacher, and so need no labels."""
        return {}

    def compared(self, student: Any, teacher: Any, batch: Batch) -> tuple[Any, Any] | None:
        """The arguments of each agreement metric's `update`; None if the two do not compare."""
        return student, teacher

    def output_terms(self, pair: OutputPair) -> list[OutputTerm]:
        """What the default recipe puts on a pair of outputs."""
        if pair.kinds == {"values"}:
            return [OutputTerm("output", MSE())]
        if not pair.same_classes:
            # Other classes than the student's would only pull its head away from the labels.
            return [] if pair.labelled else [OutputTerm("output", MSE())]
        if "sigmoid" in pair.kinds:
            return [OutputTerm("logits", KD(TEMPERATURE, sigmoid=True))]
        if pair.width == 1:
            return [OutputTerm("output", MSE())]
        if pair.predicts_tokens:
            # Balancing divides by the logits' length, which over a vocabulary would silence KD.
            # It is on the task loss's scale as it is.
            return [OutputTerm("logits", KD(1.0), balance=False)]
        if "masked" in pair.kinds:
            return [OutputTerm("logits", KD(TEMPERATURE))]
        # The outputs may be no classes at all. MSE is right for any, and pins what softmax ignores.
        return [
            OutputTerm("logits", KD(TEMPERATURE), _KD_SHARE),
            OutputTerm("output", MSE(), 1 - _KD_SHARE),
        ]
