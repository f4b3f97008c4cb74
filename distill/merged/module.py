"""The module that `merge()` returns."""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from numbers import Real
from typing import Any, Literal, Self

import torch
from torch import Tensor, fx, nn

from distill.errors import InputError, NameClash, nearest
from distill.graph import trees
from distill.graph.names import Variable
from distill.merged import optimizers
from distill.merged.inputs import Declared, Inputs, name_inputs, student_arguments
from distill.merged.members import BlockInfo, Members
from distill.merged.show import describe
from distill.merged.terms import Ends, Result, Term, Terms
from distill.merged.to_fx import build_graph

_WARN_AFTER_SKIPS = 100


class Merged(nn.Module):
    """A student and its teachers as one program, called with the student's inputs.

    Its parameters and state dict hold the student, adapters and losses, never a teacher.
    """

    def __init__(self, members: Members, declared: Declared, example_names: set[str]) -> None:
        super().__init__()
        self.student = members.student.model.module
        self.terms = Terms()
        self.training = self.terms.training = self.student.training
        # How many calls skipped each term, because a variable of its did not run.
        self.skipped: Counter[str] = Counter()
        self._members = members
        self._declared = declared
        self._calls: Counter[str] = Counter()
        self._example_names = example_names
        self._asked_for = example_names.union(
            declared.names, *(member.feed.asks_for for member in members if member.feed)
        )
        # The names in `target=` and `mask=` that a keyword of the call may supply.
        self._keywords: set[str] = set()

    @property
    def variables(self) -> dict[str, Variable]:
        """Merged name -> its shape and dtype on the example, and its block."""
        return self._members.variables()

    @property
    def blocks(self) -> list[BlockInfo]:
        """Each model's main block, loops and branches, and whether they now run live."""
        members = (self._members.student, *self._members.teachers)
        return [block for member in members for block in member.blocks()]

    def keep_live(self) -> Self:
        """Always run the teachers' own Python, never their copied ops."""
        self._members.keep_live()
        return self

    def allow_keywords(self, *names: str) -> None:
        """Accept these keywords in a call even while no model and no loss takes them."""
        self._keywords.update(names)

    def add_loss(
        self,
        loss: Callable[..., Tensor],
        student: str = "output",
        teacher: str | None = None,
        *,
        target: str | None = None,
        mask: str | None = None,
        weight: float = 1.0,
        name: str | None = None,
        adapter: nn.Module | Literal["auto"] | None = "auto",
    ) -> Term:
        """Attach `loss` to a variable of the student's, and to a teacher's or a target.

        Args:
            loss: Any callable `(student, teacher)`, or `(student, target)`.
            student: A variable, by the student's own name for it.
            teacher: A variable, by the teacher's own name or by its merged name.
            target: A keyword of the call, or a merged name.
            mask: The same. It is nonzero at the positions that count.
            weight: The term's factor in `result.loss`.
            name: Its key in `result.terms`; by default, the loss's own name.
            adapter: A module to put the student's variable through, or None for none. By
                default, a linear layer or 1x1 convolution if the widths differ.
        """
        _check_arguments(loss, teacher, target, weight, adapter)
        name = self._term_name(loss, name)
        ours = self._members.student.variable(student)
        theirs = None
        if teacher is not None:
            member, own = self._members.find_teacher(teacher)
            theirs, teacher = member.variable(own), member.prefix + own
        for source in (target, mask):
            if source is not None and not (isinstance(source, str) and source.isidentifier()):
                member, own = self._members.find(source)
                member.variable(own)

        term = Term(name, loss, Ends(student, teacher, target, mask), weight)
        like = next((x for x in self.student.parameters() if x.is_floating_point()), None)
        with torch.inference_mode(False):
            term.fit(ours, theirs, adapter)
            if adapter == "auto" and term.adapter is not None and like is not None:
                term.adapter.to(like.device, like.dtype)
        self.terms.add(term.train(self.training))
        self.allow_keywords(*filter(None, (target, mask)))
        optimizers.expect_training(term, self.student)
        return term

    def _term_name(self, loss: Callable[..., Tensor], name: str | None) -> str:
        taken = {term.name for term in self.terms.all()}
        if name is None:
            stem = getattr(loss, "__name__", type(loss).__name__).strip("<>")
            numbered = (f"{stem}_{number}" for number in range(2, len(taken) + 3))
            return next(candidate for candidate in (stem, *numbered) if candidate not in taken)
        if not isinstance(name, str) or not name:
            raise InputError(f"A loss's name is a string, not {name!r}.")
        if name in taken:
            raise NameClash(f"There is already a loss named '{name}'. Choose another name.")
        return name

    def _inputs(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Inputs:
        if not self._declared.more_keywords:
            for name in keywords.keys() - self._asked_for - self._keywords:
                near = ", ".join(nearest(name, self._asked_for | self._keywords))
                raise InputError(
                    f"No model and no loss takes the keyword '{name}'. Nearest: {near}."
                )
        return name_inputs(self._declared, args, keywords, self._keywords - self._example_names)

    def _needed(self, inputs: Inputs) -> tuple[list[str], dict[str, Any]]:
        """The variables that the terms need, and their targets and masks among the inputs."""
        names, given = [], {}
        for term in self.terms.all():
            ends = term.ends
            names += [ends.student] if ends.teacher is None else [ends.student, ends.teacher]
            for source in filter(None, (ends.target, ends.mask)):
                if source in inputs.values or source in self._declared.names:
                    given[source] = inputs.values.get(source)
                elif self._members.owner(source):
                    names.append(source)
                else:
                    raise InputError(
                        f"The loss '{term.name}' needs '{source}', which is neither a variable "
                        f"nor among the inputs {list(inputs.values)}. Pass {source}=... to merged."
                    )
        return names, given

    def _run(
        self, inputs: Inputs, names: Sequence[str], with_student: bool
    ) -> tuple[Any, dict[str, Any]]:
        own = student_arguments(self._declared, inputs)
        output = None
        found: dict[str, Any] = {}
        for member, wanted in self._members.wanted(names).items():
            if wanted or (with_student and member.feed is None):
                arguments = own if member.feed is None else member.feed(inputs)
                output, values = member.model.run(arguments, list(wanted.values()))
                found |= {name: values[own_name] for name, own_name in wanted.items()}
        return output, found

    def forward(self, *args: Any, **keywords: Any) -> Result:
        inputs = self._inputs(args, keywords)
        names, given = self._needed(inputs)
        output, found = self._run(inputs, names, with_student=True)
        result: Result = self.terms(found, given, output)
        self._calls.update(result.terms.keys())
        for name in result.skipped:
            self.skipped[name] += 1
            if self.skipped[name] == _WARN_AFTER_SKIPS and not self._calls[name]:
                message = f"The loss '{name}' has never run: no input has reached its variables."
                warnings.warn(message, stacklevel=4)
        return result

    def fetch(self, names: str | Iterable[str], /, *args: Any, **keywords: Any) -> dict[str, Any]:
        """Merged name -> value, from one run. A variable that did not run is None."""
        if not isinstance(names, Iterable) or isinstance(names, Tensor):
            raise InputError("fetch takes the names first, then the inputs.")
        names = [names] if isinstance(names, str) else list(names)
        found = self._run(self._inputs(args, keywords), names, with_student=False)[1]
        return {name: found[name] for name in names}

    def to_fx(self, /, *args: Any, **keywords: Any) -> fx.GraphModule:
        """The whole program as one graph, for inputs like these. It raises for any other."""
        inputs = self._inputs(args, keywords)
        names, given = self._needed(inputs)
        return build_graph(self._members, self._declared, self.terms, inputs, names, given)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`.to()`, `.double()` and the like move the teachers too."""
        for member in self._members:
            model = member.model
            model.example = trees.copy_tensors(model.example, lambda x: fn(x.detach()))
            if member.feed is not None and recurse:
                model.module._apply(fn)
        super()._apply(fn, recurse)
        return self

    def __repr__(self) -> str:
        return describe(self._members, self.terms.all(), self.skipped)


def _check_arguments(
    loss: Any, teacher: str | None, target: str | None, weight: Any, adapter: Any
) -> None:
    if isinstance(loss, type) or not callable(loss):
        raise InputError(
            f"A loss is a function or an instance, such as losses.MSE(), not {loss!r}."
        )
    if teacher is None and target is None:
        raise InputError("add_loss needs teacher= or target=, to compare the student with.")
    if teacher is not None and target is not None and "target" not in Declared.of(loss).names[2:]:
        raise InputError("Give teacher= or target=. Both need a loss(student, teacher, target).")
    if not isinstance(weight, Real) or not math.isfinite(weight):
        raise InputError(f"A loss's weight is a finite number, not {weight!r}.")
    if not isinstance(adapter, nn.Module | None) and adapter != "auto":
        raise InputError(f"adapter is a module, None or 'auto', not {adapter!r}.")
