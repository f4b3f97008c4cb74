"""From the arguments of `add_loss` to links."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from distill import trees
from distill.adapters import Adapter, ChannelSelector
from distill.adapters.mask_axes import FlatRows
from distill.errors import InputError, ShapeMismatch
from distill.graph import Variable, batch_axis_of, frozen, unflattened
from distill.losses import Loss
from distill.losses.base import declarations
from distill.losses.several import check_count
from distill.matching import lookup
from distill.merged.inputs import name_inputs
from distill.merged.members import MergedModel, MergedModels
from distill.merged.terms.adapting import AdapterOptions, choose
from distill.merged.terms.direction import with_direction
from distill.merged.terms.links import Link, LinkNames
from distill.merged.terms.pairing import Pairing
from distill.routing import Signature
from distill.schedules import is_number

# A pairing, with the student's variable and the teacher's as it gets them.
_Paired = tuple[Pairing, Variable | None, Variable | None]
# What a function may hold beside its code.
_CARRIED = "__closure__", "__defaults__", "__kwdefaults__"


@dataclass(frozen=True)
class TeacherVariables:
    """One teacher's variables in a term, by its own names, and its share of the term."""

    member: MergedModel
    names: list[str]
    share: float = 1.0


def check_loss(loss: Callable[..., Any], teacher: Any, target: str | None) -> None:
    """Raise unless the loss can be called with this teacher and target."""
    if isinstance(loss, type) or not callable(loss):
        raise InputError(
            f"A loss is a function or an instance, such as losses.MSE(), not {loss!r}."
        )
    if declarations(loss).on_whole_output:
        if teacher is not None:
            kind = type(loss).__name__
            raise InputError(f"{kind} is the student's own loss, and takes no teacher=.")
        return
    signature = Signature.of(loss)
    if teacher is None and target is None and len(signature.required - {"mask"}) != 1:
        raise InputError("add_loss needs teacher= or target=, to compare the student with.")
    takes_both = "target" in signature.names[2:]
    if teacher is not None and target is not None and not takes_both:
        raise InputError("Give teacher= or target=. Both need a loss(student, teacher, target).")
    if takes_both and (teacher is None or (target is None and "target" in signature.required)):
        raise InputError(f"{getattr(loss, '__name__', loss)} needs both teacher= and target=.")


def loss_key(loss: Callable[..., Any]) -> object:
    """A key that is equal for the two losses that a notebook's cell makes when run twice."""
    if type(loss).__module__.startswith("distill.losses."):  # whose settings are all that it holds
        return type(loss), declarations(loss).settings()
    if not isinstance(loss, FunctionType) or any(getattr(loss, x) for x in _CARRIED):
        return id(loss)
    code = loss.__code__
    return code.co_name, code.co_code, code.co_consts, code.co_names, id(loss.__globals__)


def _listed(names: Any) -> list[str]:
    listed = list(names) if isinstance(names, list | tuple) else [names]
    if not listed or not all(isinstance(name, str) for name in listed):
        raise InputError(f"A variable's name is a string such as 'layer2', not {names!r}.")
    return listed


def _sources(members: MergedModels, teacher: Any, as_list: bool) -> list[TeacherVariables]:
    if teacher is None:
        return []
    if as_list and not isinstance(teacher, Mapping):
        by_name = [members.find_teachers(name) for name in _listed(teacher)]
        common = [member for member in by_name[0] if all(member in x for x in by_name)]
        if not common:
            raise InputError(f"No one teacher has all of {teacher}.")
        part = 1 / len(common)
        return [TeacherVariables(member, [x[member] for x in by_name], part) for member in common]
    shares = teacher if isinstance(teacher, Mapping) else dict.fromkeys(_listed(teacher), 1)
    if not all(is_number(x) and x >= 0 for x in shares.values()) or not sum(shares.values()):
        raise InputError(f"Teachers' weights are numbers from 0, not all zero: {dict(shares)}.")
    sources = []
    for name, share in shares.items():
        owners = members.find_teachers(name)
        part = share / sum(shares.values()) / len(owners)
        sources += [TeacherVariables(member, [owners[member]], part) for member in owners]
    return sources


def _logits_of(member: MergedModel, name: str) -> str:
    """The name that a loss on logits reads: `output` means its `logits`, if it has them."""
    parts = trees.parts_of(member.model.names.program.calls[-1].output) or {}
    return "output[logits]" if name == "output" and "logits" in parts else name


def expand_names(
    members: MergedModels, loss: Callable[..., Any], student: str | Sequence[str], teacher: Any
) -> tuple[list[tuple[list[str], list[TeacherVariables]]], bool]:
    """The student's names and the teachers' for each term, and whether the loss takes lists.

    A pattern gives a term for each pair of layers, or fills the list of a loss that takes one.
    """
    declared = declarations(loss)
    takes_list = declared.takes_list
    listed = takes_list is not None or isinstance(student, list | tuple)
    if listed and declared.declares_shapes and takes_list is None:
        raise InputError(
            f"{type(loss).__name__} takes one variable a side. Call add_loss for each pair, or "
            "name them by a pattern such as 'encoder.layer.*'."
        )
    student_names, sources = _listed(student), _sources(members, teacher, listed)
    if declared.on_logits:
        student_names = [_logits_of(members.student, name) for name in student_names]
        sources = [replace(x, names=[_logits_of(x.member, n) for n in x.names]) for x in sources]
    ours = [members.student.expand(name) for name in student_names]
    theirs = [[x.member.expand(name) for name in x.names] for x in sources]
    sides = [ours, *theirs]
    if listed and any(len(side) != len(ours) for side in sides):
        raise InputError(
            f"add_loss needs as many teacher's variables as student's: {student_names}."
        )
    count = min(len(names) for side in sides for names in side)
    # One name against a pattern would silently drop all of the pattern but its last layer.
    named = [*student_names, *(name for source in sources for name in source.names)]
    if len(set(map(lookup.is_pattern, named))) > 1:
        raise InputError(f"Use patterns on both sides or on neither, not {named}.")
    chosen = [[lookup.by_depth(names, count) for names in side] for side in sides]
    layers = [[[names[layer] for names in side] for side in chosen] for layer in range(count)]
    if takes_list is not None and len(student_names) == 1 and declared.lists_layers:
        layers = [[side[0] for side in chosen]]
    terms = [
        (layer_names, [replace(x, names=names) for x, names in zip(sources, rest, strict=True)])
        for layer_names, *rest in layers
    ]
    if takes_list is not None:
        check_count(declared, terms[0][0], terms[0][1][0].names if sources else None)
    return terms, listed


def _teacher_parameters(loss: Loss, source: TeacherVariables | None) -> dict[str, str]:
    """The merged names of the parameters that the loss asks of the layer whose output it reads."""
    if source is None or not loss.forward_is_tally:
        return {}
    names = source.member.model.names
    tap = names.tap(source.names[0])
    if tap is None or tap.side != "output" or tap.key not in names.modules:
        return {}
    stem = source.member.prefix + tap.key.removeprefix("self.")
    wanted = loss.teacher_parameters(names.modules[tap.key])
    return {keyword: f"{stem}.{name}" for keyword, name in wanted.items()}


def _size(loss: Loss, pairs: Sequence[_Paired], like: Tensor | None) -> None:
    """Make a loss's own weights now, so that the optimiser can be built."""
    widths: tuple[list[int], list[int]] = [], []
    for pairing, ours, theirs in pairs:
        if ours is None or theirs is None:
            raise InputError(f"{loss} needs variables that the example reaches, to size itself.")
        if isinstance(pairing.adapter, Adapter):
            plan = pairing.adapter.plan
            pair_widths = [side.example.width for side in plan.sides]
            positions = len(plan.teacher.sizes)
        else:
            shells = [torch.empty([abs(n) for n in x.shape], device="meta") for x in (ours, theirs)]
            if pairing.adapter is not None and not loss.same_width:
                shells[0] = _adapted(pairing.adapter, ours, like)
            pair_widths = [x.shape[loss.feature_axis(x, pairing.axis)] for x in shells]
            positions = len(theirs.shape) - 2
        widths[0].append(pair_widths[1] if loss.same_width else pair_widths[0])
        widths[1].append(pair_widths[1])
    loss.size_for(*widths, positions if loss.least_positions else 0, like)


def _adapted(adapter: nn.Module, variable: Variable, like: Tensor | None) -> Tensor:
    shape = [abs(size) for size in variable.shape]
    with frozen(adapter):
        result: Tensor = adapter(torch.zeros(shape) if like is None else like.new_zeros(shape))
    return result


def copy_if_sized(loss: Callable[..., Any]) -> Callable[..., Any]:
    """The loss for one more pair of variables: a copy, if it is sized for one pair."""
    return copy.deepcopy(loss) if declarations(loss).needs_widths else loss


def _flat_rows(
    student: MergedModel, ours: Variable | None, theirs: Variable | None
) -> FlatRows | None:
    """How masks fit a student's variable of `[batch * tokens, ...]`, as a router's logits are."""
    sources = [unflattened(x) if x else None for x in (ours, theirs)]
    if ours is None or sources[0] is None:
        return None
    orders = [None if source is None else batch_axis_of(source) for source in sources]
    if theirs is not None and set(orders) == {0, 1} and 1 not in sources[0].shape[:2]:
        raise ShapeMismatch(
            f"The student's '{ours.name}' and '{theirs.name}' both have their batch and tokens on "
            "one axis, but one sample by sample and the other step by step. Pick variables from "
            "before they are flattened."
        )
    return FlatRows(None if student.model.names.batch_axis else orders[0])


def _note_example_mask(student: MergedModel, link: Link, variable: Variable | None) -> None:
    model = student.model
    if link.ends.mask is not None and variable is not None and variable.shape:
        example = name_inputs(Signature.of(model.module), *model.example, ()).values
        if isinstance(mask := example.get(link.ends.mask), Tensor):
            link.note_example_mask(mask.shape, variable.shape[variable.layout.axes.index("b")])


def _variable(
    member: MergedModel, name: str, options: AdapterOptions, is_paired: bool
) -> Variable | None:
    variable = member.variable(name)
    is_lined_up = is_paired and options.adapter == "auto"
    return with_direction(member.model, variable) if variable and is_lined_up else variable


def _paired(
    loss: Callable[..., Any],
    student: MergedModel,
    teacher: MergedModel | None,
    ours: Variable | None,
    theirs: Variable | None,
    options: AdapterOptions,
) -> _Paired:
    """Pair two variables. For a pruned student, the kept channels replace a learned map."""
    selection = None
    by_channel = declarations(loss).takes_kept_channels
    automatic = options.adapter == "auto" and not options.linear
    if teacher and teacher.origins and ours and theirs and by_channel and automatic:
        original = replace(theirs, name=theirs.name.removeprefix(teacher.prefix))
        if kept := teacher.origins.between(ours, original):
            selection, theirs = (
                ChannelSelector(kept, theirs.shape),
                replace(theirs, shape=ours.shape),
            )
    pairing = choose(
        loss, (student.model, teacher.model if teacher else None), ours, theirs, options
    )
    pairing.selection, pairing.flat_rows = selection, _flat_rows(student, ours, theirs)
    return pairing, ours, theirs


def build_links(
    members: MergedModels,
    loss: Callable[..., Any],
    ends: LinkNames,
    sources: Sequence[TeacherVariables],
    options: Sequence[AdapterOptions],
) -> list[Link]:
    """A link for each teacher, or one to the target.

    `ends` holds all but the teachers' names. `options` has an entry for each variable.
    """
    student = members.student
    like = next((x for x in student.model.module.parameters() if x.is_floating_point()), None)
    if declarations(loss).on_whole_output:
        # An example without labels has no such part, and the loss finds it in the whole output.
        ends = replace(ends, student=(ends.student[0].removesuffix("[loss]"),))
        members.find(ends.student[0])
        return [Link(loss, ends, pairings=[], share=1.0)]
    ours = [
        _variable(student, name, option, is_paired=bool(sources))
        for name, option in zip(ends.student, options, strict=True)
    ]
    plain_call = not (ends.listed or ends.sources)
    options = [replace(option, plain_call=plain_call) for option in options]
    copies = [copy_if_sized(loss) for _ in sources[1:]]
    links = []
    others: Sequence[TeacherVariables | None] = sources or (None,)
    for source, link_loss in zip(others, (loss, *copies), strict=True):
        theirs: list[Variable | None] = [None] * len(ours)
        names: tuple[str, ...] = ()
        if source is not None:
            names = tuple(source.member.prefix + name for name in source.names)
            for index, (name, option) in enumerate(zip(source.names, options, strict=True)):
                variable = _variable(source.member, name, option, is_paired=True)
                theirs[index] = variable and replace(variable, name=names[index])
        teacher = source.member if source else None
        pairs = [
            _paired(link_loss, student, teacher, *arguments)
            for arguments in zip(ours, theirs, options, strict=True)
        ]
        for pairing, *_ in pairs:
            for part in (pairing.adapter, pairing.selection):
                if isinstance(part, Adapter | ChannelSelector) and like is not None:
                    part.to(like.device, like.dtype)
        declared = declarations(link_loss)
        if declared.needs_widths:
            _size(declared, pairs, like)
        link_ends = replace(ends, teacher=names, weights=_teacher_parameters(declared, source))
        links.append(
            Link(link_loss, link_ends, [x for x, *_ in pairs], source.share if source else 1.0)
        )
        _note_example_mask(student, links[-1], ours[0])
    return links
