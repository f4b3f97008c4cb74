"""A student that the run cuts from its teacher."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from torch import Tensor, nn

from distill.arguments import CallArgs
from distill.batch import LABELS, first_rows, main_output, teacher_view
from distill.data.seeds import seed_everything
from distill.graph import frozen, preserved_random_state
from distill.models import load_weights
from distill.pruning import Plan, Pruned, recalibrate, sensitivities
from distill.pruning.amounts import Budget
from distill.pruning.api import amounts_for, check_amount
from distill.pruning.pruner import Pruner, PruningOptions
from distill.pruning.scratch import reinitialise
from distill.train.console import Console
from distill.train.devices.ranks import Ranks
from distill.train.files.folder import RunFolder
from distill.train.metrics import MetricAccumulator, flattened, is_lower_better
from distill.train.settings import Pruning
from distill.train.spec import RunSpec

PLAN = "plan.json"


class PrunedStudentBuilder:
    """Cuts a run's student from its teacher: a quick draft for the checks, then the real one."""

    def __init__(
        self, options: Pruning, teachers: Mapping[str, nn.Module], spec: RunSpec, folder: RunFolder
    ) -> None:
        ((name, teacher),) = teachers.items()
        self._options, self._teacher, self._spec, self._folder = options, teacher, spec, folder
        self._budget = Budget(options.flops, options.parameters)
        check_amount(options.ratio, self._budget)
        examples = spec.batches.examples(options.batches)
        self._batches = [teacher_view(spec.hardware.moved(batch), name) for batch in examples]
        self._calls = [CallArgs(*spec.task.inputs(teacher, batch)) for batch in self._batches]
        # Two samples show the channels as well as a whole batch does.
        self._example = CallArgs(*spec.task.inputs(teacher, first_rows(self._batches[0], 2)))
        self._method = PruningOptions(
            layers=options.layers,
            importance=options.importance,
            batches=self._calls,
            multiple=options.multiple,
            recalibrate=options.recalibrate,
            progress=spec.settings.progress,
        )

    def _saved(self) -> Path | None:
        """The file of the run's own plan, or else of the user's."""
        if self._folder.holds(self._folder.path / PLAN):
            return self._folder.path / PLAN
        return None if self._options.plan is None else Path(self._options.plan)

    def _student(self, plan: Plan) -> tuple[nn.Module, Plan | None]:
        student = plan.apply(self._teacher)
        if not any(weight.requires_grad for weight in student.parameters()):
            student.requires_grad_()
        if not self._options.scratch:
            if self._options.weights is not None:
                load_weights(student, self._options.weights)
            elif self._options.recalibrate:
                recalibrate(student, self._calls)
            return student, plan
        with preserved_random_state():
            seed_everything(self._spec.seed, self._spec.hardware.device)
            reinitialise(student)
        return student, None

    def draft(self) -> tuple[nn.Module, Plan | None]:
        """A student to check the run's settings on, while the teacher may not be trained yet."""
        if (path := self._saved()) is not None:
            return self._student(Plan.load(path))
        options = self._options
        pruner = Pruner(
            self._teacher, self._example, PruningOptions(options.layers, multiple=options.multiple)
        )
        return self._student(pruner.prune(amounts_for(pruner, options.ratio, self._budget)).plan)

    def _outputs(self, model: nn.Module) -> list[Tensor]:
        with frozen(model), self._spec.hardware.autocast():
            return [main_output(model(*args, **keywords)) for args, keywords in self._calls]

    def _distance(self, teachers: list[Tensor], model: nn.Module) -> float:
        """The mean squared distance of the model's outputs from the teacher's."""
        pairs = zip(self._outputs(model), teachers, strict=True)
        return float(sum((x.float() - y).square().mean() for x, y in pairs) / len(teachers))

    def _loss(self, model: nn.Module) -> float:
        """The task's `loss` on the labels, or else its main score, as lower for better."""
        task, hardware, metrics = (
            self._spec.task,
            self._spec.hardware,
            flattened(self._spec.task.metrics()),
        )
        name = "loss" if "loss" in metrics else next(iter(metrics))
        accumulator = MetricAccumulator(
            {name: metrics[name]}, Ranks(), hardware.device, task.as_probabilities
        )
        for batch in self._batches:
            with frozen(model), hardware.autocast():
                predictions = task.predict(model, batch)
            accumulator.update(task.scored(predictions, batch))
        score = next(iter(accumulator.compute().values()))
        return score if is_lower_better(metrics[name]) else -score

    def _pruned(self) -> tuple[Pruned, str]:
        """Also returns the table of sensitivities, if they were measured."""
        options, path = self._options, self._folder.path
        pruner = Pruner(self._teacher, self._example, self._method)
        if not options.sensitivity:
            return pruner.prune(amounts_for(pruner, options.ratio, self._budget)), ""
        is_scored = LABELS in self._batches[0] and self._spec.task.metrics()
        measured = sensitivities.measure(
            pruner,
            self._loss if is_scored else partial(self._distance, self._outputs(self._teacher)),
            sensitivities.RATIOS,
            ["*"],
            lower_is_better=True,
            file=path / "sensitivity.json",
            progress=self._spec.settings.progress,
        )
        measured.plot(path / "sensitivity.svg")
        return measured.prune(options.flops, options.parameters), str(measured)

    def build(self, console: Console) -> tuple[nn.Module, Plan | None]:
        """The student, and its plan unless it starts from scratch. A resumed run cuts the same."""

        def planned() -> tuple[Plan, str]:
            pruned, sensitivity = self._pruned()
            console.say(
                "\n".join([pruned.summary, *pruned.groups.surprises(), *pruned.saving_advice])
            )
            return pruned.plan, f"{pruned}\n\n{sensitivity}"

        if (path := self._saved()) is not None:
            plan = Plan.load(path)
        else:
            plan, notes = self._spec.ranks.by_the_leader(planned)
            self._folder.save_text("pruning.txt", notes)
        self._folder.save_text(PLAN, plan.to_json())
        return self._student(plan)
