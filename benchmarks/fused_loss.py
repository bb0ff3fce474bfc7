"""What the fused loss saves on a small Llama that is mostly vocabulary, in one micro-batch."""

import peer
from small_accuracy import MIB, SmallJob
from tables import print_table
from virtual import train, vgpu

from blurr_mp.all import ModelParallelCallback

JOB = SmallJob("llama", mib=(2048, 2048), vocab=32000, length=128)


def highest_peaks() -> tuple[int, int]:
    """The bytes on the fullest device: with the callback, and with the peer."""
    with vgpu.hollow():
        ours = train(JOB.build(), JOB.batch(), JOB.capacities, ModelParallelCallback(micro_batches=1))
        theirs = peer.train(JOB.build(), JOB.batch(), JOB.capacities, peer.Setting(JOB.rows), bf16=False)
    return max(ours.peak_bytes), max(theirs.peak_bytes)


if __name__ == "__main__":
    ours, theirs = highest_peaks()
    row = {"blurr_mp": f"{ours / MIB:.0f} MiB", "accelerate's balanced map": f"{theirs / MIB:.0f} MiB"}
    print_table("The fuller of two virtual devices, with and without the fused loss.", [row])
