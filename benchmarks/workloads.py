"""The models that the benchmarks train, and the targets for each."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Workload:
    name: str
    layers: int
    width: int
    heads: int
    batch: int  # Of one rank.
    tokens: int
    over_floor: float  # At most, on shared memory.
    over_floor_on_gloo: float
    extra_mib: int  # At most, of a rank's peak memory beyond FSDP2's.

    def __str__(self) -> str:
        return (
            f"{self.name}: {self.layers} layers, width {self.width}, {self.heads} heads, "
            f"{self.batch} x {self.tokens} tokens a rank"
        )


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("deep", 48, 128, 4, 1, 32, 1.2, 1.5, 64),
        Workload("wide", 12, 768, 12, 1, 64, 1.15, 1.45, 0),
        Workload("dense", 6, 384, 6, 4, 256, 1.05, 1.05, 64),
    )
}
#: 13 M parameters, for the limited link.
LINK = Workload("link", 6, 416, 4, 1, 128, 0, 0, 0)
