"""Run the teachers and the student for one step, by the quickest way to the same values."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from distill import trees
from distill.arguments import Arguments
from distill.batch import MASKS, padding_mask
from distill.errors import NonFiniteLoss
from distill.graph import Logits, Model, Teacher, first_non_finite, forked_stream, user_hook
from distill.merged.members import MergedModel, MergedModels
from distill.merged.result import Result
from distill.merged.sharing import SharedOutput, shared_modules
from distill.merged.terms.links import NEXT, Link
from distill.routing import Inputs
from distill.store import Compression, SqliteStore, Store, ValueUse


def _to_student_device(values: Any, student: nn.Module) -> Any:
    """A teacher's values on the student's device."""
    like = next(student.parameters(), None)
    if like is None:
        return values
    return trees.map_tensors(lambda x: x.to(like.device, non_blocking=like.is_cuda), values)


def _autocast(member: MergedModel) -> AbstractContextManager[Any]:
    """The context of a teacher that has an autocast of its own."""
    if member.feed is None or member.feed.autocast_dtype is None:
        return nullcontext()
    weight = next(member.model.module.parameters(), None)
    return torch.autocast(
        "cpu" if weight is None else weight.device.type, member.feed.autocast_dtype
    )


def _mask_of(link: Link, inputs: Inputs) -> Tensor | None:
    """An input outside which the link's loss reads nothing, if any. Labels may yet overstep it."""
    ends, padding = link.ends, inputs.values.get(MASKS[0])
    mask = inputs.values.get(ends.mask or "")
    if not link.declared.ignores_masked or not isinstance(mask, Tensor):
        return None
    if ends.modifier != NEXT:
        return None if ends.modifier else mask
    if not isinstance(padding, Tensor) or padding.shape != mask.shape or mask.is_floating_point():
        return None
    return padding


def _use(links: Sequence[Link], inputs: Inputs) -> ValueUse:
    """How the links read a teacher's variable, which tells the store what it may leave out."""
    first, *rest = [_mask_of(link, inputs) for link in links] or [None]
    on_logits = bool(links) and all(link.declared.on_logits for link in links)
    if first is None or any(mask is not first for mask in rest):
        return ValueUse(None, on_logits)
    by_labels = (link.ends for link in links if link.ends.modifier == NEXT)
    label_masks = (partial(ends.mask_from, inputs.values[ends.mask or ""]) for ends in by_labels)
    return ValueUse(first, on_logits, tuple(label_masks))


def _shares_weights(members: MergedModels) -> bool:
    ours, *theirs = (
        {id(x) for x in (*member.model.module.parameters(), *member.model.module.buffers())}
        for member in (members.student, *members.teachers)
    )
    return not all(map(ours.isdisjoint, theirs))


def _with_heads(model: Model, names: Mapping[str, str]) -> list[str]:
    """Those of the merged names whose heads can wait for their losses."""
    if not names or not model.is_eager or user_hook(model.module, backward=not model.frozen):
        return []
    if isinstance(model, Teacher) and model.why_not_replayable:
        return []  # it may keep its logits
    heads = model.heads(names.values())
    return [name for name, local_name in names.items() if local_name in heads]


@dataclass
class _StepPlan:
    """What one step needs of each model, and which of its heads can wait for their losses."""

    # For each model, its own name of each merged one; and the links that read each of those.
    wanted: dict[MergedModel, dict[str, str]]
    readers: dict[str, Any]
    fusable: set[Link]
    # The student's variables whose heads wait for their losses.
    heads: Collection[str] = ()

    def fusable_of(self, member: MergedModel) -> dict[str, str]:
        """Those of a model's wanted names that only fusable links read."""
        names = self.wanted[member].items()
        return {name: local for name, local in names if self.fusable.issuperset(self.readers[name])}


class Runner:
    """Runs the models of a merged program, and holds the state of their speed-ups."""

    def __init__(self, members: MergedModels) -> None:
        self._members = members
        speedups = members.student.model.speedups
        self.stores: dict[MergedModel, Store] = {}
        if speedups.store:
            self.open_stores(
                path=None, gigabytes=None, form=Compression(), requested=False, always=False
            )
        self._shared = {
            member: shared_modules(members.student, member) if speedups.share else []
            for member in members.teachers
        }
        for member, shared in self._shared.items():
            if shared and isinstance(member.model, Teacher):  # both must give the same bits there
                member.model.uses_onednn = False
        # The student's variables whose heads were last computed with their losses.
        self.fused: list[str] = []
        self._overlaps = speedups.overlap and not _shares_weights(members)

    def open_stores(
        self,
        path: str | Path | None,
        gigabytes: float | None,
        form: Compression,
        *,
        requested: bool,
        always: bool,
    ) -> None:
        """Give each teacher a store. Unless `requested`, it waits for inputs to repeat."""
        file = SqliteStore(path, gigabytes)
        self.stores = {
            member: Store(member.model, file, form, requested, always)
            for member in self._members.teachers
            if isinstance(member.model, Teacher)
        }

    @contextmanager
    def owning_teachers(self) -> Iterator[Callable[[], None]]:
        teachers = [x.model for x in self._members.teachers if isinstance(x.model, Teacher)]

        def verify() -> None:
            for teacher in teachers:
                teacher.checksums.verify(teacher.role)

        with ExitStack() as stack:
            for teacher in [] if _shares_weights(self._members) else teachers:
                stack.enter_context(teacher.checksums.owned())
            yield verify

    def notes(self) -> list[str]:
        """The speed-ups that have come into play."""
        stores = ((x, store) for x, store in self.stores.items() if store.hits + store.misses)
        notes = [f"the store of {member.model.role} {store}" for member, store in stores]
        return notes + [f"'{name}' is computed in chunks, with its losses" for name in self.fused]

    def non_finite_error(
        self, inputs: Inputs, student_args: Arguments, names: Sequence[str], result: Result
    ) -> NonFiniteLoss:
        """The error for a term that is not finite, naming the first variable that was not."""
        causes = (
            first_non_finite(
                member.model, member.feed(inputs) if member.feed else student_args, member.prefix
            )
            for member, wanted in self._members.wanted(names).items()
            if wanted
        )
        cause = next(filter(None, causes), "Every variable of the models is finite")
        name, value = next(iter(result.non_finite().items()))
        return NonFiniteLoss(f"The loss '{name}' is {value}. {cause}.")

    def fetch(
        self, inputs: Inputs, student_args: Arguments, names: Sequence[str]
    ) -> dict[str, Any]:
        """The named variables, from a run with no store, shared module or fused head."""
        variables: dict[str, Any] = {}
        for member, wanted in self._members.wanted(names).items():
            if wanted:
                arguments = student_args if member.feed is None else member.feed(inputs)
                with _autocast(member):
                    values = self._placed(
                        member, member.model.run(arguments, list(wanted.values()))[1]
                    )
                variables |= {name: values[local_name] for name, local_name in wanted.items()}
        return variables

    def _placed(self, member: MergedModel, values: Any) -> Any:
        if member.feed is None or member.feed.placement is None:
            return values
        return _to_student_device(values, self._members.student.model.module)

    def _run_teacher(
        self,
        member: MergedModel,
        inputs: Inputs,
        wanted: Mapping[str, str],
        readers: Mapping[str, Sequence[Link]],
        heads: Collection[str],
    ) -> dict[str, Any]:
        """A teacher's variables by its own names. The merged names `heads` may give `Logits`."""
        assert member.feed is not None
        arguments, model, store = member.feed(inputs), member.model, self.stores.get(member)
        links = defaultdict[str, list[Link]](list)
        for name, local_name in wanted.items():
            links[local_name] += readers.get(name, ())
        taps = [tap.name for tap in model.resolve(list(links))[0]]
        deferred = [wanted[name] for name in heads]
        if store is None or not taps or store.is_off_for(tuple(taps)):
            values = model.run(arguments, list(links), deferred)[1]
        else:
            uses = {name: _use(links[name], inputs) for name in taps}
            # What no loss reads is for the student to use as its own, and so must be whole.
            for name, local_name in wanted.items():
                if local_name in uses and not readers[name]:
                    uses[local_name] = ValueUse(mask=None, is_logits=False)
            values = store.run(arguments, uses, deferred, padding_mask(inputs.values))
            if rest := [name for name in links if name not in uses]:
                values = values | model.run(arguments, rest)[1]
        return self._placed(member, values)  # type: ignore[no-any-return]

    def _teacher_step(
        self, member: MergedModel, inputs: Inputs, step: _StepPlan
    ) -> tuple[dict[str, Any], list[SharedOutput]]:
        """A teacher's variables, and its outputs of the modules that the student shares."""
        teacher = member.model
        assert member.feed is not None and isinstance(teacher, Teacher)
        wanted = step.wanted[member]
        # On the student's device and in its precision, so that the two can share work.
        is_here = member.feed.placement is None and member.feed.autocast_dtype is None
        fusable = {
            name: local_name
            for name, local_name in step.fusable_of(member).items()
            if is_here and all(link.ends.student[0] in step.heads for link in step.readers[name])
        }
        tapped = list(step.wanted[self._members.student].values())
        shared = [x for x in self._shared[member] if is_here and x.is_frozen(tapped)]
        shared_names = {member.prefix + name: name for x in shared for name in x.variables}
        readers = step.readers | dict.fromkeys(shared_names, ())
        teacher.last_program = None
        heads = _with_heads(teacher, fusable)
        with _autocast(member):
            values = self._run_teacher(member, inputs, wanted | shared_names, readers, heads)
        outputs = [
            module.output_for_student(teacher.last_program, *map(values.get, module.variables))
            for module in shared
        ]
        variables = {name: values[local_name] for name, local_name in wanted.items()}
        return variables, list(filter(None, outputs))

    def _overlapped(
        self, inputs: Inputs, stack: ExitStack
    ) -> tuple[Inputs, AbstractContextManager[Any]]:
        """The teachers' inputs and stream. The student may write to its own while they run."""
        like = (
            next(self._members.student.model.module.parameters(), None) if self._overlaps else None
        )
        if like is None or like.device.type not in ("cpu", "cuda"):
            return inputs, nullcontext()
        copies = trees.copy_tensors(inputs.values, lambda x: x.detach().clone())
        return replace(inputs, values=copies), forked_stream(like.device, stack)

    def step(
        self,
        inputs: Inputs,
        student_args: Arguments,
        names: Sequence[str],
        links: Sequence[Link],
        fusable: set[Link],
    ) -> tuple[Any, dict[str, Any]]:
        """The student's output, and the variables. Only links that are `fusable` get `Logits`."""
        student = self._members.student
        variables, shared = dict[str, Any](), list[SharedOutput]()
        step = _StepPlan(self._members.wanted(names), defaultdict(list), fusable)
        for link in links:
            for name in (*link.ends.variables, *link.ends.sources):
                step.readers[name].append(link)
        step.heads = _with_heads(student.model, step.fusable_of(student))
        with ExitStack() as stack:
            teacher_inputs, stream = self._overlapped(inputs, stack)
            with stream:
                for member in (x for x in self._members.teachers if step.wanted[x]):
                    values, outputs = self._teacher_step(member, teacher_inputs, step)
                    variables, shared = variables | values, shared + outputs
            for shared_output in shared:
                shared_output.offer(stack, student.model.module)
            wanted = step.wanted[student]
            deferred = [wanted[name] for name in step.heads]
            output, values = student.model.run(student_args, list(wanted.values()), deferred)
        variables |= {name: values[local_name] for name, local_name in wanted.items()}
        self.fused = [name for name in step.heads if isinstance(variables[name], Logits)]
        return output, variables
