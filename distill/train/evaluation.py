"""Score models on the held-out data."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from distill import trees
from distill.batch import INDEX, LABELS, Batch, teacher_view
from distill.data.batches import Part, is_stream
from distill.errors import ConfigError, InputError
from distill.graph import frozen, preserved_random_state
from distill.sharding import reshard
from distill.tasks import Mean, Metric
from distill.train.metrics import MetricAccumulator, Scores, flattened, is_lower_better
from distill.train.objective import Objective, View, role_of
from distill.train.spec import RunSpec

# How many bytes of the teachers' predictions are kept from one evaluation to the next.
_MOST_CACHED = 2**28
# Gives a model's predictions for a batch, which has this place among its data set's.
Predict = Callable[[Batch, int], Any]


def _by_sample(name: str, function: Callable[..., Any], output: Any, batch: Batch) -> Tensor:
    """The values of a metric that is a function: one for each sample, or their mean for each."""
    values, count = torch.as_tensor(function(output, batch)), len(batch[INDEX])
    if values.ndim and len(values) != count:
        raise InputError(f"The metric '{name}' must give one value a sample, or their mean.")
    return values.expand(count, *values.shape[1:])


class Evaluator:
    """Scores the teachers, the student and the baseline with the task's metrics and the user's."""

    def __init__(self, spec: RunSpec, teachers: Mapping[str, nn.Module]) -> None:
        self._spec, self._task, self._teachers = spec, spec.task, teachers
        self._objects = {name: x for name, x in spec.metrics.items() if isinstance(x, Metric)}
        self._functions = {name: x for name, x in spec.metrics.items() if name not in self._objects}
        self._cached: dict[tuple[str, int, int], Any] = {}
        self._room = 0

    @contextmanager
    def caching_teachers(self) -> Iterator[None]:
        """While the teachers stay as they are, they need only answer each batch once."""
        # Under FSDP, all ranks must run them together, whatever each has room for.
        self._room = 0 if self._spec.is_sharded else _MOST_CACHED
        try:
            yield
        finally:
            self._cached, self._room = {}, 0

    def _teacher_predictions(self, name: str, batch: Batch) -> Any:
        view = self._spec.teacher_batch(self._teachers[name], name, batch)
        with frozen(self._teachers[name]), self._spec.hardware.teachers_autocast():
            return self._on_device(self._task.predict(self._teachers[name], view))

    def _on_device(self, predictions: Any) -> Any:
        return trees.map_tensors(lambda x: x.to(self._spec.hardware.device), predictions, 0)

    def _cached_predictions(self, name: str, samples: Any, batch: Batch, place: int) -> Any:
        key = name, id(samples), place
        if key in self._cached:
            return self._on_device(self._cached[key])
        predictions = self._teacher_predictions(name, batch)
        size = sum(tensor.nbytes for tensor in trees.tensors_in(predictions, 0))
        # A stream need not give the same batches twice.
        if size < self._room and not is_stream(samples):
            self._cached[key] = trees.map_tensors(lambda x: x.to("cpu", copy=True), predictions, 0)
            self._room -= size
        return predictions

    def _label_metrics(self) -> dict[str, Metric]:
        return flattened(self._task.metrics() | self._objects)

    def _agreement_metrics(self, teacher: str) -> dict[str, Metric]:
        suffix = f"_{teacher}" if teacher else ""
        return {name + suffix: x for name, x in self._task.agreement_metrics().items()}

    def _scores(
        self,
        model: nn.Module,
        view: View,
        predict: Predict,
        parts: Iterable[Part],
        teachers: Mapping[str, Predict],
        compares: bool,
        guessing: Metric | None = None,
    ) -> Scores:
        """Against `teachers` too, if it `compares` or there are no labels."""
        spec, task = self._spec, self._task
        accumulator = partial(MetricAccumulator, ranks=spec.ranks, device=spec.hardware.device)
        on_labels = accumulator(self._label_metrics(), convert=task.as_probabilities)
        on_guessing = accumulator({} if guessing is None else {"chance": guessing})
        on_teachers = {name: accumulator(self._agreement_metrics(name)) for name in teachers}
        functions = self._functions.items()
        on_outputs = accumulator(
            {name: Mean(partial(_by_sample, name, x)) for name, x in functions}
        )
        outputs: list[Any] = []
        with ExitStack() as stack:
            stack.enter_context(preserved_random_state())
            if self._functions:
                stack.enter_context(
                    model.register_forward_hook(lambda *call: outputs.append(call[2]))
                )
            for place, (batch, size) in enumerate(parts):
                batch = spec.batches.on_device(batch, spec.hardware.moved)
                is_labelled = LABELS in batch and bool(on_labels.metrics)
                asked = [name for name, x in on_teachers.items() if x.metrics]
                asked = asked if compares or not is_labelled else []
                if not (is_labelled or asked or self._functions):
                    break
                with spec.hardware.autocast():
                    predictions = predict(batch, place)
                    answers = {name: teachers[name](batch, place) for name in asked}
                # A rank with no samples left only ran to keep step with the others.
                if is_labelled:
                    scored = task.scored(predictions, view(batch)) if size else None
                    on_labels.update(scored)
                    on_guessing.update(scored)
                for name, answer in answers.items():
                    pair = task.compared(predictions, answer, view(batch)) if size else None
                    on_teachers[name].update(pair)
                if outputs:
                    on_outputs.update((outputs[-1], batch) if size else None)
                    outputs.clear()
        on_guessing.compute()  # which leaves all ranks' sums in it
        accumulators = on_labels, *on_teachers.values(), on_outputs
        return {name: x for part in accumulators for name, x in part.compute().items()}

    def _model_scores(
        self,
        objective: Objective,
        samples: Any,
        compares: bool,
        parts: Iterable[Part] | None = None,
    ) -> Scores:
        def predict(batch: Batch, _: int) -> Any:
            return objective(self._task.predict, objective.model, objective.feeder.view(batch))

        spec = self._spec
        teachers = {x: partial(self._cached_predictions, x, samples) for x in self._teachers}
        parts = spec.batches.evaluation(samples) if parts is None else parts
        spec.ranks.share(objective.buffers())
        with frozen(objective):
            scores = self._scores(
                objective.model, objective.feeder.view, predict, parts, teachers, compares
            )
        reshard(objective)
        return scores

    def _teacher_scores(self, name: str, samples: Any) -> Scores:
        def predict(batch: Batch, place: int) -> Any:
            self._cached.pop((name, id(samples), place), None)  # functions need its whole output
            return self._cached_predictions(name, samples, batch, place)

        parts, guessing = self._spec.batches.evaluation(samples), self._task.chance()
        scores = self._scores(
            self._teachers[name],
            partial(teacher_view, name=name),
            predict,
            parts,
            {},
            False,
            guessing,
        )
        chance, accuracy = (
            None if guessing is None else guessing.compute(),
            scores.get("accuracy", 1),
        )
        if chance is not None and accuracy <= chance < 1:
            warnings.warn(
                f"The {role_of(name)}'s accuracy, {accuracy:.1%}, is no better than always "
                "guessing one class. Check its weights, its preprocessing, and the classes' order.",
                stacklevel=2,
            )
        return scores

    def _on_both_splits(self, score: Callable[[Any], Scores]) -> Scores:
        """On the test data, else the validation data; and on the latter under its own names."""
        data = self._spec.batches.data
        test, validation = ({} if x is None else score(x) for x in (data.test, data.validation))
        return validation | test | {f"validation_{name}": x for name, x in validation.items()}

    def final(self, objective: Objective, compares: bool = True) -> Scores:
        return self._on_both_splits(partial(self._model_scores, objective, compares=compares))

    def final_of_teacher(self, name: str) -> Scores:
        return self._on_both_splits(partial(self._teacher_scores, name))

    def validation(self, objective: Objective) -> Scores:
        """The teachers run only if agreement with them is all there is, or what is monitored."""
        monitor = (self._spec.settings.monitor or "").removeprefix("-")
        compares = any(monitor in self._agreement_metrics(name) for name in self._teachers)
        return self._model_scores(objective, self._spec.batches.data.validation, compares)

    def on_example(self, objective: Objective) -> Scores:
        """On one training batch, to meet any fault of a metric early."""
        example = self._spec.example
        return self._model_scores(objective, None, True, [Part(example, len(example[INDEX]))])

    def gain(self, scores: Scores) -> float:
        """The monitored score, or else the main one, signed so that higher is better."""
        monitor = self._spec.settings.monitor or next(iter(scores))
        name = monitor.removeprefix("-")
        if name not in scores:
            raise ConfigError(f"trainer.monitor is one of {', '.join(scores)}, not '{name}'.")
        metrics = self._label_metrics()
        for teacher in self._teachers:
            metrics |= self._agreement_metrics(teacher)
        # A metric that computes a dict gives scores whose names start with its own.
        source = max((key for key in metrics if name.startswith(key)), key=len, default=None)
        metric = None if source is None or name in self._functions else metrics[source]
        return -scores[name] if name != monitor or is_lower_better(metric) else scores[name]
