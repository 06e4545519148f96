"""How long one kernel takes on one device: a roofline over tiles, after a fixed time.

A matrix multiplication computes whole tiles, so a ragged one computes padding, and some multiprocessors idle through
its last wave. It moves its operands meanwhile, but not perfectly: it takes the root of the sum of the two times'
squares. The host launches kernels beside the device, and holds it up only when they are short.

`benchmarks/kernel_times.py` fits each device's constants to measured kernels. The model knows no cache, so it is too
slow for operands that stay in one, and it does not know which shapes a library happens to serve badly.
"""

from dataclasses import dataclass, replace

import numpy as np

from icdsl.base.arrays import Floats
from icdsl.lang import catalogue
from icdsl.model.operator import VALUE_BYTES, Amount, Fused, Unfused
from icdsl.spec import Device, Software

#: The side of the square of outputs that a multiprocessor computes at a time, and the height of the shortest tile.
TILE, SHORT_TILE = 128, 32
#: The mean share of the multiprocessors that idle through the last wave. It would be half with one size of tile, but
#: libraries choose among several, and split the inner side.
IDLE_SHARE = 1 / 8
#: What the kernels' times need of a device, beside the figures on its data sheet.
KERNEL_FIELDS = ("matmul_efficiency", "memory_efficiency", "multiprocessors")


@dataclass(frozen=True)
class Format:
    """A precision below 16 bits, to which both operands of a matrix multiplication are cast."""

    #: The rate of `Peak` that it runs at.
    peak: str
    #: Bytes of a value, with its share of the scales.
    width: float
    #: Every side of a matrix is a multiple of this.
    alignment: int
    #: Passes over a 16-bit activation that its cast takes beyond the software's `cast_passes`.
    extra_passes: float = 0


#: By a job's `precision`. Blocks have a one-byte scale for 32 values in MXFP8 (OCP MX 1.0), and for 16 in NVFP4. Their
#: cast is not fused into the kernel before it, so it reads the tensor once more.
FORMATS = {
    "fp8": Format("fp8", 1, 16),
    "mxfp8": Format("fp8", 1 + 1 / 32, 32, extra_passes=1),
    "nvfp4": Format("fp4", 1 / 2 + 1 / 16, 32, extra_passes=1),
}


@dataclass(frozen=True)
class Kernels:
    """A device under a software stack. Rates are sustained ones, in FLOP/s and bytes per second."""

    software: Software
    rate: float
    #: The rate in `narrow`. None if the job has only 16 bits.
    fp8_rate: float | None
    #: The rate without the matrix units.
    vector_rate: float
    bandwidth: float
    multiprocessors: int
    #: The device's `kernel_slowness` and `attention_slowness`.
    slowness: float = 1
    attention_slowness: float = 1
    narrow: Format = FORMATS["fp8"]
    #: Of a narrow weight: by row, and by column unless it has one scale and the matrix units read it either way.
    weight_copies: int = 2

    def streaming(self, traffic: Amount, kernels: Amount = 1) -> Floats:
        """Kernels that only move bytes."""
        overhead = self.software.kernel_overhead * self.slowness
        return np.asarray(traffic / self.bandwidth + kernels * overhead, np.float64)

    def matmul(
        self,
        rows: Amount,
        inner: Amount,
        columns: Amount,
        *,
        count: Amount = 1,
        narrow: bool = False,
        read: "Amount | None" = None,
    ) -> Floats:
        """`count` multiplications of [rows, inner] and [inner, columns] in one kernel, as of a device's experts.

        `read` counts the left operands' values in memory, if they are fewer, as in a convolution.
        """
        rate, width = (self.fp8_rate, self.narrow.width) if narrow and self.fp8_rate else (self.rate, VALUE_BYTES)
        height = np.clip(rows, SHORT_TILE, TILE)
        tiles = count * np.ceil(rows / TILE) * np.ceil(columns / TILE)
        flops = 2 * height * TILE * (tiles + IDLE_SHARE * self.multiprocessors) * inner
        read = count * 1.0 * rows * inner if read is None else read
        traffic = width * read + count * 1.0 * columns * (width * inner + VALUE_BYTES * rows)
        computing = flops / (rate * self.software.matmul_efficiency)
        return np.asarray(np.sqrt(computing**2 + (traffic / self.bandwidth) ** 2) + self.streaming(0))

    def cast(self, values: Amount) -> Floats:
        """Scaling so many 16-bit values to `narrow`."""
        return self.streaming((self.software.cast_passes + self.narrow.extra_passes) * VALUE_BYTES * values, 0)

    def mixing(self, work: Fused | Unfused) -> tuple[Floats, Floats]:
        """Seconds of a mixer's forward and backward pass."""
        software, streaming = self.software, self.streaming(work.traffic, work.kernels)
        if isinstance(work, Unfused):
            units = self if work.aligned else replace(self, rate=self.vector_rate)
            matmuls = sum(units.matmul(*shape, count=work.batched) for shape in work.matmuls)
            return matmuls + streaming, 2 * matmuls + streaming
        waiting = work.flops / (self.multiprocessors * software.attention_feed) if software.attention_feed else 0
        computing = work.flops * self.attention_slowness / (self.rate * software.attention_efficiency)
        forward = computing + waiting + self.streaming(0) + streaming
        return forward, software.attention_backward * forward


def paced(device: Floats, host: Amount) -> Floats:
    """The seconds of work that the host launches meanwhile.

    This is the 4-norm, since neither's work is evenly spaced: equal times take a fifth longer than either.
    """
    return np.asarray(np.sqrt(np.sqrt(np.square(device**2) + np.square(host**2))))


def sustained(device: Device, software: Software, name: str) -> float | None:
    """The rate of the largest matrix multiplications at one of the device's `peak` rates, if it has that one."""
    assert device.matmul_efficiency
    if not (peak := getattr(device.peak, name, None)):
        return None
    slowness = {"fp8": device.fp8_slowness, "int8": device.fp8_slowness, "fp4": device.fp4_slowness}.get(name)
    return float(peak * device.matmul_efficiency * (software.fp8_efficiency / slowness if slowness else 1))


def under_power_limit(device: Device, software: Software) -> Device:
    """The device as it trains, with its `power_efficiency` taken into its `matmul_efficiency`.

    A kernel that is timed alone runs at a clock that the device cannot hold through a step.
    """
    assert device.matmul_efficiency
    share = min(device.matmul_efficiency, round(device.power_efficiency / software.matmul_efficiency, 3))
    return replace(device, matmul_efficiency=share)


def kernels_on(device: Device, software: Software, precision: str) -> Kernels:
    """At a job's `precision`. `device` has its rate, and gives all of `KERNEL_FIELDS`."""
    device, narrow = under_power_limit(device, software), FORMATS.get(precision)
    assert device.peak and device.memory_bandwidth and device.multiprocessors and device.memory_efficiency
    rate = sustained(device, software, ("bf16" if device.peak.bf16 else "fp16") if narrow else precision)
    assert rate
    return Kernels(
        software,
        rate,
        sustained(device, software, narrow.peak) if narrow else None,
        device.peak.fp32 or rate,
        device.memory_efficiency * device.memory_bandwidth,
        device.multiprocessors,
        device.kernel_slowness,
        device.attention_slowness,
        narrow or FORMATS["fp8"],
        1 if precision == "fp8" and device.peak.fp4 else 2,
    )


def with_stand_ins(device: Device) -> tuple[Device, list[str]]:
    """The device with an H100's figures for the `KERNEL_FIELDS` that it lacks, and whose figures it borrows."""
    h100 = catalogue("h100")
    assert isinstance(h100, Device)
    absent = {name: getattr(h100, name) for name in KERNEL_FIELDS if getattr(device, name) is None}
    if not device.matmul_efficiency and device.power_efficiency == 1:
        device = replace(device, power_efficiency=h100.power_efficiency)
    names = ", ".join(f"`{name}`" for name in absent)
    borrowed = [f"`{device.name}` gives no {names}: an H100's stand in"] * bool(absent)
    if device.kernels_from:
        borrowed.append(f"no kernel was measured on `{device.name}`: it borrows the constants of {device.kernels_from}")
    return replace(device, **absent), borrowed
