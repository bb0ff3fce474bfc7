"""A block transform that the library does not have."""

from contextlib import contextmanager
from unittest import mock

from blurr_mp.step import transforms
from blurr_mp.step.overrides import overriding


def bend_output(block, number, setup):
    """GPT-2's blocks return the hidden states. `sin` changes the result, and saves a tensor for backward."""
    forward = block.forward
    return overriding(block, lambda *args, **kwargs: forward(*args, **kwargs).sin())


@contextmanager
def with_transform():
    *inner, checkpoint, to_host = transforms.BLOCK_TRANSFORMS
    with mock.patch.object(transforms, "BLOCK_TRANSFORMS", [*inner, bend_output, checkpoint, to_host]):
        yield


def bent(model):
    """The same by plain hooks."""
    for block in model.transformer.h:
        block.register_forward_hook(lambda _, __, output: output.sin())
    return model
