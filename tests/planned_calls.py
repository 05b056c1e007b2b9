"""Runs an op through a launch plan, as a routine does."""

from unittest import mock

import torch

from onediff_sd_webui.capture.structure import flatten, rebuild
from onediff_sd_webui.kernels.plans import PlannedCall


def moved(x):
    """The same values and layout at another address, which is aligned as before."""
    storage = x.untyped_storage().clone()
    return torch.empty(0, dtype=x.dtype).set_(storage, x.storage_offset(), x.shape, x.stride())


def by_plan(op, *arguments):
    """The result of a plan that was traced on other tensors, which now hold NaN. The wrapper must not run again."""
    tensors, outline = flatten(arguments)
    wrapper = mock.Mock(side_effect=lambda *given: op(*rebuild(outline, given)))
    call, traced = PlannedCall(wrapper), [moved(each) for each in tensors]
    call.run(*traced)
    for each in traced:
        each.untyped_storage().fill_(255)
    result = call.run(*tensors)
    assert wrapper.call_count == 1
    return result


def checked_against_its_plan(op):
    """The op, after asserting that its plan gives the same bits and strides."""

    def call(*arguments):
        result, planned = op(*arguments), by_plan(op, *arguments)
        for got, wanted in zip(flatten(planned)[0], flatten(result)[0], strict=True):
            torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True, check_stride=True)
        return result

    return call
