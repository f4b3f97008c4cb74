"""Run the teachers and the student for one step, by the quickest way to the same values."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from distill.errors import NonFiniteLoss
from distill.graph import hooks, trees
from distill.graph.arguments import Arguments
from distill.graph.non_finite import first_non_finite
from distill.graph.teacher import Teacher
from distill.merged import fusing, sharing
from distill.merged.inputs import Inputs
from distill.merged.links import Link, is_built_in
from distill.merged.members import Member, Members
from distill.merged.result import Result
from distill.store import Form, Shelf, Store, Use


def _brought(values: Any, student: nn.Module) -> Any:
    """A teacher's values on the student's device."""
    like = next(student.parameters(), None)
    if like is None:
        return values
    return trees.map_tensors(lambda x: x.to(like.device, non_blocking=like.is_cuda), values)


def _use(links: Sequence[Link], inputs: Inputs) -> Use:
    """Built-in losses never see what lies under their mask."""
    names = {x.ends.mask if is_built_in(x.loss) and not x.ends.modifier else None for x in links}
    mask = inputs.values.get(names.pop() or "") if len(names) == 1 else None
    on_logits = bool(links) and all(getattr(link.loss, "on_logits", False) for link in links)
    return Use(mask if isinstance(mask, Tensor) else None, on_logits)


class Runner:
    def __init__(self, members: Members) -> None:
        self._members, self._heads = members, fusing.Heads()
        self._speedups = speedups = members.student.model.speedups
        self.stores: dict[Member, Store] = {}
        if speedups.store:
            self.keep(None, None, Form(), told=False, worth_it=False)
        self._shared = {
            member: sharing.shared_modules(members.student, member) if speedups.share else {}
            for member in members.teachers
        }
        # The student's variables whose heads were last computed with their losses.
        self.fused: list[str] = []

    def keep(
        self,
        path: str | Path | None,
        gigabytes: float | None,
        form: Form,
        told: bool,
        worth_it: bool,
    ) -> None:
        shelf, teachers = Shelf(path, gigabytes), self._members.teachers
        models = {member: member.model for member in teachers if isinstance(member.model, Teacher)}
        self.stores = {x: Store(model, shelf, form, told, worth_it) for x, model in models.items()}

    def notes(self) -> list[str]:
        """The speed-ups that have come into play."""
        stores = ((x, own) for x, own in self.stores.items() if own.hits + own.misses)
        notes = [f"the store of {member.model.role} {store}" for member, store in stores]
        return notes + [f"'{name}' is computed in chunks, with its losses" for name in self.fused]

    def blame(self, inputs: Inputs, own: Arguments, names: Sequence[str], result: Result) -> None:
        """Raise for a term that is not finite, with the first variable that was not."""
        members = (member for member, wanted in self._members.wanted(names).items() if wanted)
        found = (
            first_non_finite(x.model, x.feed(inputs) if x.feed else own, x.prefix) for x in members
        )
        cause = next(filter(None, found), "Every variable of the models is finite")
        for name, value in result.non_finite().items():
            raise NonFiniteLoss(f"The loss '{name}' is {value}. {cause}.")

    def plainly(self, inputs: Inputs, own: Arguments, names: Sequence[str]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for member, wanted in self._members.wanted(names).items():
            if wanted:
                arguments = own if member.feed is None else member.feed(inputs)
                values = self._placed(member, member.model.run(arguments, list(wanted.values()))[1])
                found |= {name: values[own_name] for name, own_name in wanted.items()}
        return found

    def _placed(self, member: Member, values: Any) -> Any:
        is_apart = member.feed is not None and member.feed.placement is not None
        return _brought(values, self._members.student.model.module) if is_apart else values

    def _teacher(
        self,
        member: Member,
        inputs: Inputs,
        wanted: Mapping[str, str],
        readers: Mapping[str, Sequence[Link]],
        heads: Mapping[str, Any],
    ) -> dict[str, Any]:
        """By its own names. With a head, what that takes stands in for the logits."""
        assert member.feed is not None
        arguments, uses, model = member.feed(inputs), dict[str, Use](), member.model
        for name, own in wanted.items():
            use = _use(readers.get(name, ()), inputs)
            own, use = (
                (heads[name][1], use._replace(is_logits=False)) if name in heads else (own, use)
            )
            uses[own] = use if uses.get(own, use)[0] is use[0] else Use(None, False)
        taps = {tap.name: uses[tap.name] for tap in model.resolve(list(uses))[0]}
        store, rest = self.stores.get(member), [name for name in uses if name not in taps]
        if store is None or not taps or torch.compiler.is_compiling():
            values = model.run(arguments, list(uses))[1]
        else:
            values = store.run(arguments, taps) | (model.run(arguments, rest)[1] if rest else {})
        for name, (head, hidden) in heads.items():
            values[wanted[name]] = (
                values[hidden] if values[hidden] is None else head.applied_to(values[hidden])
            )
        return self._placed(member, values)  # type: ignore[no-any-return]

    def step(
        self,
        inputs: Inputs,
        own: Arguments,
        names: Sequence[str],
        links: Sequence[Link],
        fusable: set[Link],
    ) -> tuple[Any, dict[str, Any]]:
        """The student's output, and the variables. Only links that are `fusable` get `Logits`."""
        members, student, found = self._members, self._members.student, dict[str, Any]()
        wanted, readers = members.wanted(names), defaultdict[str, list[Link]](list)
        for link in links:
            for name in (*link.ends.variables, *link.ends.sources):
                readers[name].append(link)

        def heads_of(member: Member) -> dict[str, Any]:
            names = (x for x in wanted[member] if fusable.issuperset(readers[x]))
            every = {x: self._heads.behind(member.model, wanted[member][x]) for x in names}
            return {name: head for name, head in every.items() if head is not None}

        ours = heads_of(student) if fusable else {}
        self.fused, answers = list(ours), dict[nn.Module, Any]()
        for member in members.teachers:
            is_here = member.feed is not None and member.feed.placement is None
            theirs = heads_of(member) if ours and is_here else {}
            theirs = {
                x: head
                for x, head in theirs.items()
                if all(link.ends.student[0] in ours for link in readers[x])
            }
            shared = {
                module: key
                for module, (known_as, key) in self._shared[member].items()
                if wanted[member]
                and is_here
                and sharing.is_frozen(module, known_as, list(wanted[student].values()))
            }
            more = {member.prefix + x: x for key in shared.values() for x in (f"{key}:input", key)}
            if wanted[member]:
                values = self._teacher(
                    member, inputs, wanted[member] | more, readers | dict.fromkeys(more, ()), theirs
                )
                found |= {name: values[own_name] for name, own_name in wanted[member].items()}
                answers |= {
                    x: sharing.answering(x, values[f"{key}:input"], values[key])
                    for x, key in shared.items()
                }
        with hooks.replaced_forwards(answers):
            heads = list({id(head.op): head for head, _ in ours.values()}.values())
            output, values = student.model.run(own, list(wanted[student].values()), heads)
        return output, found | {
            name: values[own_name] for name, own_name in wanted[student].items()
        }
