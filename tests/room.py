"""Memory limits that do not depend on what earlier tests left on the virtual devices."""

from hardware import vgpu


def allocated():
    return [vgpu.memory_allocated(device) for device in range(vgpu.device_count())]


def leave_room(n_bytes, devices=(0, 1)):
    """Let each of `devices` take `n_bytes` more than it holds now."""
    for device in devices:
        vgpu.set_capacity(vgpu.memory_allocated(device) + n_bytes, device)
