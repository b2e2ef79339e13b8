"""What programs will take, found by compiling them without memory."""

from collections.abc import Sequence

from ...contracts.backend import Footprint, Memory
from ...contracts.options import Settings
from ...contracts.program import Program
from .cache import CacheShape
from .compiler import Compiler
from .processor import Processor
from .weight_store import Matrix, matrices


def footprints(programs: Sequence[Program], settings: Settings) -> list[Footprint]:
    processor = Processor.choose(settings)
    held: set[Matrix] = set()
    found = []
    for program in programs:
        shape, uses = CacheShape(program), matrices(program, held)
        new = set(uses.values()) - held
        held |= new
        compiler = Compiler(shape, uses, processor.isa)
        plans = compiler.compile(None).values()
        shared = max(plan.shared_bytes for plan in plans)
        local = max(plan.local_bytes for plan in plans) * processor.threads
        vectors = max(plan.vector_bytes for plan in plans)
        sizes = (each.packed_bytes(processor.isa) or each.weight.nbytes for each in new)
        in_place = (each.weight for each in new if each.in_place)
        footprint = Footprint(
            weights=Memory(sum(sizes) + vectors),
            kv_cache=Memory(shape.kv_bytes),
            recurrent_state=Memory(program.limits.slots * shape.state_bytes),
            scratch=Memory(compiler.values_bytes + shared + local + shape.journal_bytes),
            snapshot=shape.snapshot_bytes,
            pageable=sum(weight.nbytes for weight in in_place if weight.storage.mapped),
        )
        found.append(footprint)
    return found
