"""Check the keywords of a call, and find what the losses need of it."""

from collections.abc import Sequence
from typing import Any

from distill.arguments import Arguments
from distill.errors import InputError, nearest
from distill.merged.inputs import name_inputs, student_arguments, teacher_only_inputs
from distill.merged.members import MergedModels
from distill.merged.terms.term import Term
from distill.routing import Inputs, Signature


class InputRouter:
    """Names the inputs of each call, and splits them between the student and the losses."""

    def __init__(
        self, members: MergedModels, signature: Signature, example_names: set[str]
    ) -> None:
        self._members, self.signature, self._example_names = members, signature, example_names
        self._for_teachers = teacher_only_inputs(member.feed for member in members)
        self._asked_for = example_names.union(
            signature.names, *(member.feed.asks_for for member in members if member.feed)
        )
        # The names in `target=` and `mask=` that a keyword of the call may supply.
        self.keywords: set[str] = set()

    def inputs(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Inputs:
        """The inputs of a call by name. A keyword that nothing takes is an error."""
        unknown = keywords.keys() - self._asked_for - self.keywords
        if unknown and not self.signature.more_keywords:
            name = min(unknown)
            near = ", ".join(nearest(name, self._asked_for | self.keywords))
            raise InputError(f"No model and no loss takes the keyword '{name}'. Nearest: {near}.")
        reserved = (self.keywords - self._example_names) | self._for_teachers
        return name_inputs(self.signature, args, keywords, reserved)

    def student_arguments(self, inputs: Inputs) -> Arguments:
        return student_arguments(self.signature, inputs)

    def needed(self, terms: Sequence[Term], inputs: Inputs) -> tuple[list[str], dict[str, Any]]:
        """The variables that the terms need, and their targets and masks among the inputs."""
        names, loss_inputs = [], {}
        for term in terms:
            links = term.all_links()
            names += [name for link in links if link.share for name in link.ends.variables]
            for source in links[0].ends.sources:
                if source in inputs.values or source in self.signature.names:
                    loss_inputs[source] = inputs.values.get(source)
                elif self._members.owner(source):
                    names.append(source)
                else:
                    raise InputError(
                        f"The loss '{term.name}' needs '{source}', which is neither a variable "
                        f"nor among the inputs {list(inputs.values)}. Pass {source}=... to merged."
                    )
        return names, loss_inputs
