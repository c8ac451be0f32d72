"""The manifest's entries at their workloads, as kernels for the roofline to show."""

from workbench.core.program import Kernel
from workbench.core.target import Target
from workbench.manifest import entries, workload_bounds


def workload_kernels(target: Target) -> list[Kernel]:
    kernels = []
    for entry in entries():
        real = (workload for workload in entry.workloads if not workload.is_small)
        for workload, least in zip(real, workload_bounds(entry, target), strict=True):
            kernel = Kernel(
                name=f"{least.source}: {entry.name}",
                device=0,
                op=entry.name,
                phase="manifest",
                flops=least.flops,
                hardware_flops=entry.work(workload.args).hardware_flops(target.compute.tile),
                in_const_bytes=least.in_const_bytes,
                in_bytes=least.in_bytes,
                out_bytes=least.out_bytes,
                intensity=least.intensity,
                seconds=least.seconds,
                bound=least.bound,
                dtype=least.dtype,
            )
            kernels.append(kernel)
    return kernels
