"""The module that `merge()` returns."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import torch
from torch import Tensor, fx, nn

from distill import trees
from distill.blocks import share_parameters
from distill.errors import InputError
from distill.graph import (
    RandomState,
    TrainingGraph,
    Variable,
    frozen,
    outside_compiler,
    preserved_random_state,
)
from distill.matching.lookup import is_pattern
from distill.merged import steps
from distill.merged.input_router import InputRouter
from distill.merged.members import BlockInfo, MergedModels
from distill.merged.recipe.listing import Pairs
from distill.merged.recipe.matcher import RecipeBuilder
from distill.merged.result import Result
from distill.merged.running import Runner
from distill.merged.terms import attach, optimizers
from distill.merged.terms.adapting import AdapterOptions
from distill.merged.terms.links import ANY, MODIFIERS, LinkNames
from distill.merged.terms.term import Term, Terms
from distill.merged.to_fx import build_graph
from distill.merged.views import pictures, show
from distill.merged.views.diagram import Diagram
from distill.patterns import matches
from distill.schedules import Setting, is_number, value_at
from distill.store import Compression, Store
from distill.tasks import BaseTask

if TYPE_CHECKING:
    from distill.figures import Figure

_WARN_AFTER_SKIPS = 100


class Merged(nn.Module):
    """A student and its teachers as one program, called with the student's inputs.

    Its parameters and state dict hold the student, adapters and losses, never a teacher.
    """

    def __init__(self, members: MergedModels, router: InputRouter, check_finite: bool) -> None:
        super().__init__()
        self.student = members.student.model.module
        self.terms = Terms(self.student)
        self.training = self.terms.training = self.student.training
        # How many calls skipped each term, because a variable of its did not run.
        self.skipped: Counter[str] = Counter()
        self._members, self._runner = members, Runner(members)
        self._fuses = members.student.model.speedups.heads
        self._router, self._calls = router, Counter[str]()
        # Whether a loss that is not finite raises, naming the first variable that was not.
        self.check_finite = check_finite

    @property
    def variables(self) -> dict[str, Variable]:
        """Merged name -> its shape and dtype on the example, and its block."""
        return self._members.variables()

    @property
    def blocks(self) -> list[BlockInfo]:
        """Each model's main block, loops and branches, and whether they now run live."""
        members = (self._members.student, *self._members.teachers)
        return [block for member in members for block in member.blocks()]

    def keep_live(self, to_the_end: bool = False) -> Self:
        """Always run the teachers' own Python, never their copied ops.

        With `to_the_end`, they do not stop after the last value needed, as sharded ones must not.
        """
        self._members.keep_live(to_the_end)
        return self

    def place_teachers(
        self, device: torch.device | str | None = None, dtype: torch.dtype | None = None
    ) -> Self:
        """Move or cast the teachers alone. Their inputs follow, and their values come back."""
        for member in self._members.teachers:
            if share_parameters(self.student, member.model.module):
                raise InputError(
                    f"{member.model.role} shares weights with the student, so it cannot be "
                    "moved or cast alone."
                )
        for member in self._members.teachers:
            assert member.feed is not None
            member.model.module.to(device=device, dtype=dtype)
            member.feed.placement = device, dtype
            member.model.example = member.feed.placed(member.model.example)
        return self

    def autocast_teachers(self, dtype: torch.dtype | None = torch.bfloat16) -> Self:
        """Run the teachers alone under autocast, with their weights as they are. None ends it.

        `to_fx` and `training_graph` still have them in their own precision.
        """
        for member in self._members.teachers:
            assert member.feed is not None
            member.feed.autocast_dtype = dtype
        return self

    def store_teachers(
        self,
        path: str | Path | None = None,
        *,
        gigabytes: float | None = None,
        top_k: int | None = None,
        int8: bool = False,
        always: bool = True,
    ) -> Self:
        """Keep the teachers' values from now on, and not only once inputs are seen to repeat.

        Args:
            path: A file that later runs and other ranks share. By default, a temporary one.
            gigabytes: Its limit. By default 8, or half of the free disk.
            top_k: Of logits keep only this many, and the others' probability as a whole.
            int8: Keep features as bytes.
            always: False leaves out a teacher that is about as quick as the store.
        """
        self._runner.open_stores(
            path, gigabytes, Compression(top_k, int8), requested=True, always=always
        )
        return self

    def owning_teachers(self) -> AbstractContextManager[Callable[[], None]]:
        """A context in which the teachers' weights are not checked for changes at each step.

        It is for a loop that leaves them alone. It gives a function that checks them, and raises if
        one was written through `.data`.
        """
        return self._runner.owning_teachers()

    @property
    def stores(self) -> dict[str, Store]:
        """Each teacher's store, by prefix. One has `hits` and `misses`, and prints its state."""
        return {member.prefix: store for member, store in self._runner.stores.items()}

    def allow_keywords(self, *names: str) -> None:
        """Accept these keywords in a call even while no model and no loss takes them."""
        self._router.keywords.update(names)

    @property
    def step(self) -> int:
        """How often an optimiser has updated the student. Schedules follow it."""
        return self.terms.counter.step

    @step.setter
    def step(self, step: int) -> None:
        self.terms.counter.step = _count("step", step, 0)

    @property
    def total_steps(self) -> int | None:
        """The run's length, for schedules that count in shares of it."""
        return self.terms.counter.total

    @total_steps.setter
    def total_steps(self, total: int) -> None:
        self.terms.counter.total = _count("total_steps", total, 1)
        self._members.plan_run()

    def add_loss(
        self,
        loss: Callable[..., Any],
        student: str | Sequence[str] = "output",
        teacher: str | Sequence[str] | Mapping[str, float] | None = None,
        *,
        target: str | None = None,
        mask: str | None = None,
        weight: Setting = 1.0,
        balance: bool = False,
        name: str | None = None,
        adapter: nn.Module | Sequence[nn.Module | None] | Literal["auto", "linear"] | None = "auto",
        axes: Any = None,
        vocabulary: Any = None,
    ) -> Any:
        """Attach `loss` to a variable of the student's, and to a teacher's or a target.

        Returns the term; or, where patterns make one for each pair of layers, a list of them. The
        very same call again, without a `name`, adds nothing.

        Args:
            loss: Any callable `(student, teacher)` or `(student, target)`.
            student: A variable by the student's own name, a pattern such as `layers.*`, or a list
                for a loss over several variables.
            teacher: The same, by a teacher's own names or by merged names. A name that several
                teachers have means their mean. A dict gives each name a weight.
            target: A keyword of the call, or a merged name.
            mask: The same. It is nonzero at the positions that count. With `:any` after its name,
                a whole sample counts if any of its positions does. `labels:next` counts the
                positions whose next token has a label, and `labels:known` those that have one.
            weight: The term's factor in `result.loss`: a number, a schedule, or a function of the
                step.
            balance: Also divide the term by its influence, so that its scale does not matter.
            name: Its key in `result.terms`; by default, the loss's own name.
            adapter: A module to put the student's variable through, or None for none. By default
                it is chosen from the two variables; "linear" is that, with a learned map even
                between equal widths.
            axes: The student's and the teacher's `Layout`, or letters such as `("bchw", "btc")`,
                where the ops do not tell them.
            vocabulary: For logits: how many leading classes both share, or the two tokenisers.
        """
        attach.check_loss(loss, teacher, target)
        if not callable(weight) and not is_number(weight):
            raise InputError(f"A loss's weight is a finite number or a schedule, not {weight!r}.")
        value_at(weight, 0, 1)
        modifier = next((x for x in MODIFIERS if isinstance(mask, str) and mask.endswith(x)), "")
        mask = mask.removesuffix(modifier) if mask and modifier else mask
        by_sample = self._members.student.model.names.batch_axis if modifier == ANY else None
        for source in (target, mask):
            if source is not None and not (isinstance(source, str) and source.isidentifier()):
                member, local_name = self._members.find(source)
                member.variable(local_name)
        term_variables, listed = attach.expand_names(self._members, loss, student, teacher)
        by_pattern = isinstance(student, str) and is_pattern(student) and not listed
        per_layer = by_pattern or len(term_variables) > 1
        settings = target, mask, modifier, weight, balance, axes, vocabulary
        adapter_key = adapter if isinstance(adapter, str | None) else id(adapter)
        call = repr((attach.loss_key(loss), student, teacher, adapter_key, settings))
        if name is None and (same := [x for x in self.terms.all() if x.call == call]):
            return same if per_layer else same[0]
        layers = [student_names[0] for student_names, _ in term_variables] if per_layer else None
        names = self.terms.free_names(loss, name, layers)
        terms = []
        with torch.inference_mode(False):
            for term_name, (student_names, teachers) in zip(names, term_variables, strict=True):
                options = AdapterOptions.for_each(len(student_names), adapter, axes, vocabulary)
                ends = LinkNames(
                    student=tuple(student_names),
                    teacher=(),
                    target=target,
                    mask=mask,
                    listed=listed,
                    modifier=modifier,
                    by_sample=by_sample,
                )
                term_loss = attach.copy_if_sized(loss) if per_layer else loss
                links = attach.build_links(self._members, term_loss, ends, teachers, options)
                terms.append(Term(term_name, links, weight, balance))
        device = next((x.device for x in self.student.parameters()), None)
        for term in terms:
            if name is None:
                term.call = call
            if term.balance is not None:
                term.balance.to(device)
            self.terms.add(term.train(self.training))
            optimizers.expect_training(term, self.student)
        self.allow_keywords(*filter(None, (target, mask)))
        return terms if per_layer else terms[0]

    def remove_loss(self, pattern: str = "*") -> None:
        """Take out the terms with this name or pattern of names; by default, all."""
        known = {term.name: term for term in self.terms.all()}
        names = [pattern] if pattern in known else [x for x in known if matches(pattern, x)]
        if not names and pattern != "*":
            raise InputError(f"No loss is named '{pattern}'. There are {list(known)}.")
        for name in names:
            self.terms.remove(known[name])

    def match(
        self,
        batches: Any = None,
        *,
        student: str | None = None,
        teacher: str | None = None,
        mask: str | None = None,
    ) -> Pairs:
        """Propose pairs of variables, each with its reason. They print as YAML for a config.

        Args:
            batches: A few batches, each like the example's inputs. With them, each of the
                student's variables gets the teacher's most similar one, in order of depth.
            student, teacher: Patterns such as `encoder.layer.*`, to pair in place of what the
                models' structure suggests.
            mask: The input that marks padding, if it is not `attention_mask`.
        """
        recipe = RecipeBuilder(self._members, self.fetch, mask, batches, student, teacher)
        return recipe.pairs(self.total_steps is not None)

    def add_default_losses(
        self,
        target: str | None = None,
        mask: str | None = None,
        *,
        task: str | BaseTask = "auto",
        batches: Any = None,
        teacher_weights: Mapping[str, float] | None = None,
    ) -> Pairs:
        """Attach a balanced loss to each pair that `match` proposes. Returns those pairs.

        If `total_steps` is set, the weights on inner layers fade over the run.

        Args:
            target: The keyword that holds the labels, if there are any.
            mask: The keyword that marks padding. `attention_mask` in the example is found itself.
            task: "classes", "binary", "regression", "language_model" or a task object, where the
                labels do not make that plain.
            batches: As for `match`.
            teacher_weights: Each teacher's part, by its key. By default they are equal.
        """
        recipe = RecipeBuilder(self._members, self.fetch, mask, batches)
        pairs = recipe.pairs(self.total_steps is not None, target, task, teacher_weights)
        if not pairs and (self._members.teachers or target is None):
            raise InputError(
                "No variable of the student's can be lined up with a teacher's. print(merged) "
                "lists them; add_loss says what is wrong with any one pair."
            )
        call = str(pairs)
        if {x.name for x in self.terms.all() if x.call == call} == {x.name for x in pairs.entries}:
            return pairs
        for entry in pairs.entries:
            self.terms.free_names(entry.loss, entry.name, None)
        for entry in pairs.entries:
            self.add_loss(entry.loss, entry.student, name=entry.name, **entry.more).call = call
        return pairs

    def forward(self, *args: Any, **keywords: Any) -> Result:
        result: Result = outside_compiler(self._step, args, keywords)
        return result

    def _step(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Result:
        inputs, terms = self._router.inputs(args, keywords), self.terms.active()
        names, loss_inputs = self._router.needed(terms, inputs)
        links = [link for term in terms for link in term.all_links()]
        fusable_terms = [term for term in terms if term.is_fusable] if self._fuses else []
        fusable = {link for term in fusable_terms for link in term.all_links() if link.takes_rows}
        student_args = self._router.student_arguments(inputs)
        random_state = RandomState() if self.check_finite else None
        output, variables = self._runner.step(inputs, student_args, names, links, fusable)
        result: Result = self.terms(variables, loss_inputs, output)
        if random_state is not None and result.non_finite():
            random_state.restore()
            raise self._runner.non_finite_error(inputs, student_args, names, result)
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
        inputs = self._router.inputs(args, keywords)
        student_args = self._router.student_arguments(inputs)
        variables = outside_compiler(self._runner.fetch, inputs, student_args, names)
        return {name: variables[name] for name in names}

    def to_fx(self, /, *args: Any, **keywords: Any) -> fx.GraphModule:
        """The whole program as one graph, for inputs like these. It raises for any other."""
        inputs, signature = self._router.inputs(args, keywords), self._router.signature
        names, loss_inputs = self._router.needed(self.terms.active(), inputs)
        return build_graph(self._members, signature, self.terms, inputs, names, loss_inputs)

    def training_graph(
        self, /, *args: Any, optimizer: Any = "sgd", **keywords: Any
    ) -> TrainingGraph:
        """One whole step as ops. `optimizer` is "sgd", "adamw", or your own SGD, Adam or AdamW."""
        return steps.of_merged(self._members, self._router, self.terms, (args, keywords), optimizer)

    def describe(self, depth: int | str | None = None, pattern: str | None = None) -> str:
        """What `print` shows: by default as much as fits a screen, with repeats folded.

        Args:
            depth: How many modules deep to go; or "all", with every op and weight.
            pattern: Show only the names that it matches, such as `layer2.*`, and all inside them.
        """
        terms = self.terms.all()
        models = show.describe(self._members, terms, depth, pattern)
        losses = show.describe_losses(terms, self.skipped)
        return "\n".join([models, *self._runner.notes(), losses])

    def diagram(self, boxes: int = 18) -> Diagram:
        """The models side by side, each folded to about so many boxes, and the losses between."""
        return Diagram(self._members, self.terms.all(), boxes)

    def similarity(self, batches: Any, *, mask: str | None = None) -> pictures.Similarity:
        """The CKA of each of the student's layers with each teacher's. `.plot()` draws it."""
        return RecipeBuilder(self._members, self.fetch, mask, None).similarity(batches)

    def feature_maps(self, /, *args: Any, **keywords: Any) -> "Figure":
        """The maps that each loss compares, for the first samples of these inputs."""
        pairs = pictures.paired_maps(self.terms.all(), self.variables)
        with frozen(self.student), preserved_random_state():
            values = self.fetch([x for pair in pairs.values() for x in pair], *args, **keywords)
        return pictures.feature_maps(pairs, values, self.variables)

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
        return self.describe()

    def _repr_html_(self) -> str:
        return self.diagram()._repr_html_()


def _count(name: str, value: Any, least: int) -> int:
    if not isinstance(value, int) or value < least:
        raise InputError(f"merged.{name} is a whole number from {least}, not {value!r}.")
    return value
