"""The threads and the weights that the CPU's runners share."""

import math
import weakref

from ...contracts.options import Settings
from ...contracts.program import Program
from . import _runtime
from .cache import CacheMemory, CacheShape
from .compiler import Backing, Compiler
from .memory import allocate
from .processor import Processor
from .runner import CpuRunner
from .weight_store import WeightStore, can_pack_experts, matrices


class CpuDevice:
    def __init__(self, settings: Settings) -> None:
        self._processor = processor = Processor.choose(settings)
        self._profile = bool(settings.get("cpu_profile"))
        self._repack = settings.get("repack", True)
        self._memory_limit = settings.get("max_memory") or math.inf
        self._pool = _runtime.Pool(
            processor.isa, processor.decode_threads, processor.prefill_threads
        )
        self._weights = WeightStore(self._pool, processor.isa, bool(settings.get("mlock")))
        self._runners = weakref.WeakSet[CpuRunner]()

    @property
    def description(self) -> str:
        return self._processor.description

    def load(self, program: Program) -> CpuRunner:
        shape = CacheShape(program)
        pack = self._repack and can_pack_experts(program, shape.kv_bytes, self._memory_limit)
        uses = matrices(program, self._weights.held, pack)
        compiler = Compiler(shape, uses, self._processor.isa)
        cache, values = CacheMemory(shape), allocate(compiler.values_bytes)
        self._weights.load(uses.values())
        weights = {matrix: self._weights.held[matrix] for matrix in uses.values()}
        backing = Backing(weights, self._weights.streamed, cache, values)
        runner = CpuRunner(self._pool, compiler, backing, self._profile)
        self._runners.add(runner)
        return runner

    def close(self) -> None:
        for runner in list(self._runners):
            runner.close()
        self._pool.close()
        self._weights.held.clear()
