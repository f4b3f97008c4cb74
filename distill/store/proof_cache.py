"""The proofs that a store has for one teacher, and when it records the teacher for another."""

from collections.abc import Iterator

from distill.arguments import Arguments
from distill.graph import (
    InputSpec,
    Op,
    Program,
    Teacher,
    distinct_tensors,
    frozen,
    has_global_hooks,
    input_spec,
)
from distill.store.proof import PathProof, StoreRequest

# Kinds of call, such as lengths, and paths for each.
_MAX_SIGNATURES, _MAX_PATHS = 1024, 8
# A recording that shows ops not seen before costs a credit, and a batch with hits earns one.
_CREDITS = 16


def why_never_stored(program: Program) -> str | None:
    """Why a teacher's values must not be stored, if they must not."""
    ops = [step for step in program.body.steps if isinstance(step, Op)]
    if any(op.random for op in ops):
        return "the teacher draws random numbers"
    return "the teacher runs an extension's op" if any(op.opaque for op in ops) else None


class ProofCache:
    """One teacher's proofs, by input signature, since Python may branch on any size."""

    def __init__(self, teacher: Teacher) -> None:
        self._teacher, self._credit = teacher, _CREDITS
        self._known: dict[tuple[StoreRequest, InputSpec], list[PathProof]] = {}
        self._fingerprints: set[bytes] = set()

    def admitting(self, request: StoreRequest, arguments: Arguments) -> Iterator[PathProof]:
        """The proofs that hold for the teacher as it is now, and that these inputs may follow."""
        known = self._known.get((request, input_spec(arguments)), [])
        if known and not has_global_hooks():
            with frozen(self._teacher.module):
                known[:] = [proof for proof in known if proof.holds()]
            yield from (proof for proof in known if proof.admits(distinct_tensors(arguments)))

    def prove(
        self, request: StoreRequest, arguments: Arguments, program: Program | None, may_record: bool
    ) -> PathProof | None:
        """A proof for this call. `program` is the recording that it follows, if that is known."""
        teacher, key = self._teacher, (request, input_spec(arguments))
        known = self._known.get(key, [])
        if same := [proof for proof in known if program and proof.holds is program.holds]:
            return same[0]
        if len(known) >= _MAX_PATHS or (
            key not in self._known and len(self._known) >= _MAX_SIGNATURES
        ):
            return None
        if program is None:
            if not may_record or self._credit < 1:
                return None
            self._credit -= 1
            program = teacher.path_for(arguments, request.deferred)
        if program is None or why_never_stored(program):
            return None
        with frozen(teacher.module):
            proof = PathProof(teacher, program, request)
        if proof.fingerprint in self._fingerprints:
            self.earn_credit()
        self._fingerprints.add(proof.fingerprint)
        self._known[key] = [*known, proof]
        return proof

    def earn_credit(self) -> None:
        """Allow one more recording, since the earlier ones have paid off."""
        self._credit = min(self._credit + 1, _CREDITS)
