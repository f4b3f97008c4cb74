"""A student that the run cuts from its teacher."""

from functools import partial
from pathlib import Path

from torch import Tensor, nn

from distill.arguments import CallArgs
from distill.batch import LABELS, main_output
from distill.data.seeds import seed_everything
from distill.graph import frozen, preserved_random_state
from distill.models import load_weights
from distill.pruning import Plan, Pruned, recalibrate, sensitivities
from distill.pruning.amounts import Budget
from distill.pruning.api import check_amount, wanted_of
from distill.pruning.pruner import Method, Pruner
from distill.pruning.scratch import reinitialise
from distill.tasks import as_task
from distill.train.files.folder import RunFolder
from distill.train.files.journal import Journal
from distill.train.loop import Setup
from distill.train.metrics import Tallies
from distill.train.routing import Route
from distill.train.settings import Pruning

PLAN = "plan.json"


class Cutter:
    def __init__(
        self, wishes: Pruning, teacher: nn.Module, setup: Setup, folder: RunFolder
    ) -> None:
        self._wishes, self._teacher, self._setup, self._folder = wishes, teacher, setup, folder
        self._budget = Budget(wishes.flops, wishes.parameters)
        check_amount(wishes.ratio, self._budget)
        self._batches = list(map(setup.hardware.moved, setup.batches.examples(wishes.batches)))
        route = Route(teacher, self._batches[0], "teacher")
        self._calls = [CallArgs(*route(batch)) for batch in self._batches]
        # Two samples show the channels as well as a whole batch does.
        self._example = CallArgs(*route({key: x[:2] for key, x in self._batches[0].items()}))
        self._method = Method(
            layers=wishes.layers,
            importance=wishes.importance,
            batches=self._calls,
            multiple=wishes.multiple,
            recalibrate=wishes.recalibrate,
            progress=setup.settings.progress,
        )

    def _saved(self) -> Path | None:
        own, given = self._folder.path / PLAN, self._wishes.plan
        return own if self._folder.holds(own) else None if given is None else Path(given)

    def _student(self, plan: Plan) -> tuple[nn.Module, Plan | None]:
        student = plan.apply(self._teacher)
        if not any(weight.requires_grad for weight in student.parameters()):
            student.requires_grad_()
        if not self._wishes.scratch:
            if self._wishes.weights is not None:
                load_weights(student, self._wishes.weights)
            elif self._wishes.recalibrate:
                recalibrate(student, self._calls)
            return student, plan
        with preserved_random_state():
            seed_everything(self._setup.seed)
            reinitialise(student)
        return student, None

    def draft(self) -> tuple[nn.Module, Plan | None]:
        """A student to check the run's settings on, while the teacher may not be trained yet."""
        if (path := self._saved()) is not None:
            return self._student(Plan.load(path))
        wishes = self._wishes
        pruner = Pruner(
            self._teacher, self._example, Method(wishes.layers, multiple=wishes.multiple)
        )
        return self._student(pruner.prune(wanted_of(pruner, wishes.ratio, self._budget)).plan)

    def _outputs(self, model: nn.Module) -> list[Tensor]:
        with frozen(model), self._setup.hardware.autocast():
            return [main_output(model(*args, **keywords)) for args, keywords in self._calls]

    def _loss(self, teachers: list[Tensor], model: nn.Module) -> float:
        """On the labels; without any, the mean squared distance from the teacher."""
        outputs, tallies = (
            self._outputs(model),
            Tallies(as_task(self._setup.batches.data.task).name, {}),
        )
        if teachers:
            pairs = zip(outputs, teachers, strict=True)
            return float(sum((x.float() - y).square().mean() for x, y in pairs) / len(outputs))
        for output, batch in zip(outputs, self._batches, strict=True):
            tallies.update(output, None, batch, counts=True)
        scores = tallies.result([tallies.plain()])
        return scores["loss" if "loss" in scores else "mse"]

    def _pruned(self) -> tuple[Pruned, str]:
        """Also returns the table of sensitivities, if they were measured."""
        wishes, path = self._wishes, self._folder.path
        pruner = Pruner(self._teacher, self._example, self._method)
        if not wishes.sensitivity:
            return pruner.prune(wanted_of(pruner, wishes.ratio, self._budget)), ""
        teachers = [] if LABELS in self._batches[0] else self._outputs(self._teacher)
        found = sensitivities.measure(
            pruner,
            partial(self._loss, teachers),
            sensitivities.RATIOS,
            ["*"],
            lower_is_better=True,
            file=path / "sensitivity.json",
            progress=self._setup.settings.progress,
        )
        found.plot(path / "sensitivity.svg")
        return found.prune(wishes.flops, wishes.parameters), str(found)

    def cut(self, journal: Journal) -> tuple[nn.Module, Plan | None]:
        """The student, and its plan unless it starts from scratch. A resumed run cuts the same."""

        def planned() -> tuple[Plan, str]:
            pruned, sensitivity = self._pruned()
            journal.say(
                "\n".join([pruned.summary, *pruned.groups.surprises(), *pruned.saving_advice])
            )
            return pruned.plan, f"{pruned}\n\n{sensitivity}"

        if (path := self._saved()) is not None:
            plan = Plan.load(path)
        else:
            plan, notes = self._setup.ranks.by_the_leader(planned)
            self._folder.save_text("pruning.txt", notes)
        self._folder.save_text(PLAN, plan.to_json())
        return self._student(plan)
