"""Unusual tensors in every call: each gives the right answer or a clear error, and none crashes the process."""

import contextlib

import crossrep
import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close
from torch_harness import (
    IS_ADAPTER,
    LARGE,
    each_call,
    each_call_and_size,
    finish,
    on_two_ranks,
    operands,
    result_of,
)

pytestmark = pytest.mark.oldest


class Logged(torch.Tensor):
    """A subclass with memory of its own, whose methods need not tell the truth."""

    def data_ptr(self):
        return 8


def in_inference_mode(tensor):
    with torch.inference_mode():
        return tensor.T.contiguous().T


LAYOUTS = {
    "transposed": lambda tensor: tensor.T.contiguous().T,
    "negated": lambda tensor: torch._neg_view(-tensor),
    "imaginary part of a conjugate": lambda tensor: torch.complex(tensor, -tensor).conj().imag,
    "parameter": torch.nn.Parameter,
    "in a graph": lambda tensor: (tensor.T.contiguous().requires_grad_() * 1).T,
    "inference": in_inference_mode,
    "subclass": lambda tensor: tensor.as_subclass(Logged),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@on_two_ranks
def test_a_view_or_a_subclass_with_memory_gets_the_result(layout):
    for _, call, columns in each_call_and_size():
        expected = result_of(call, *operands(columns))
        a, b = map(LAYOUTS[layout], operands(columns))
        finish(call(a, b))
        assert torch.equal(b, expected)
        assert torch.equal(a, operands(columns)[0])


@on_two_ranks
def test_a_conjugated_view_gets_the_result():
    # torch.distributed's functions turn complex tensors into real views, and refuse these there.
    group, rank = dist.group.WORLD, dist.get_rank()
    own = torch.tensor([1 + 2j, 3 - 1j]) * (rank + 1)
    group.allreduce([total := own.conj_physical().conj()]).wait()
    assert total.tolist() == [3 + 6j, 9 - 3j]
    blocks = [torch.zeros_like(own).conj() for _ in range(2)]
    group.allgather([blocks], [own.conj()]).wait()
    assert [block.tolist() for block in blocks] == [[1 - 2j, 3 + 1j], [2 - 4j, 6 + 2j]]
    (group.recv if rank else group.send)([message := own.conj()], 1 - rank, 0).wait()
    assert message.tolist() == [1 - 2j, 3 + 1j]


@on_two_ranks
def test_other_backends_still_read_a_negated_view():
    blocks = [torch.zeros(1), torch.zeros(1)]
    dist.all_gather(blocks, torch._neg_view(torch.ones(1)), dist.new_group(backend="gloo"))
    assert blocks == [-1, -1]


@on_two_ranks
def test_an_expanded_output_gets_the_result_if_it_can_hold_it():
    for _, call in each_call():
        a, b = (tensor.expand(2, 4) for tensor in operands(1))
        expected = result_of(call, a, b)
        finish(call(a, b))
        assert_close(b, expected)

    overlapping = [torch.zeros(1).expand(2, 2), torch.zeros(3).unfold(0, 2, 1)]
    for output in overlapping:
        for async_op in False, True:
            with pytest.raises(crossrep.InvalidArgumentError, match="share their memory"):
                finish(dist.all_gather_into_tensor(output, operands(2)[0][:1], async_op=async_op))


@on_two_ranks
def test_an_input_may_be_any_part_of_the_output():
    for _, call, columns in each_call_and_size():
        both = operands(columns)[0]
        expected = result_of(call, both, both)
        finish(call(both, both))
        assert torch.equal(both, expected)

    # Here the input is the other rank's block, or the output is.
    rank = dist.get_rank()
    for columns in 4, LARGE:
        both = torch.full((2, columns), rank + 1.0)
        dist.all_gather([both[0], both[1]], both[1 - rank])
        assert both[:, 0].tolist() == [1, 2]
        dist.reduce_scatter(both[1 - rank], [both[0], both[1]])
        assert both[1 - rank, 0] == 2 * (rank + 1)
        for output in both:
            both[0], both[1] = 5, 6
            dist.scatter(output, None if rank else [both[0], both[1]], 0)
            assert (output == 5 + rank).all()


class Wrapper(torch.Tensor):
    """A wrapper subclass that hands every operator but views on, with itself still among the arguments."""

    @staticmethod
    def __new__(cls, shape, offset=0):
        return torch.Tensor._make_wrapper_subclass(cls, shape, torch.empty(shape).stride(), offset)

    def __getitem__(self, index):
        view = torch.empty(self.shape)[index]
        return Wrapper(view.shape, view.storage_offset())

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        with torch._C._DisableTorchDispatch():
            return function(*args, **kwargs or {})


def dtensor(tensor):
    from torch.distributed.tensor import DeviceMesh, DTensor, Shard

    whole = DTensor.from_local(
        torch.cat([tensor, tensor]), DeviceMesh.from_group(dist.group.WORLD, "cpu"), [Shard(1)]
    )
    return whole[2:]


@pytest.mark.parametrize("kind", ["dtensor", "wrapper", "zero"])
@on_two_ranks
def test_a_tensor_with_no_memory_of_its_own_is_refused(kind):
    make = {
        "dtensor": dtensor,
        "wrapper": lambda tensor: Wrapper(tensor.shape, 4),
        "zero": lambda tensor: torch._efficientzerotensor(tensor.shape),
    }[kind]
    for _, call in each_call():
        a, b = map(make, operands())
        with pytest.raises((RuntimeError, AssertionError), match="no memory|DTensor|c10d"):
            finish(call(a, b))


@on_two_ranks
def test_a_tensor_whose_storage_was_freed_is_refused():
    def freed(shape):
        view = torch.ones(4, *shape)[2]
        view.untyped_storage().resize_(0)
        return view

    calls = [
        lambda: dist.all_reduce(freed([4])),
        lambda: dist.all_gather_into_tensor(torch.ones(8), freed([4])),
        lambda: dist.all_gather([freed([4]), freed([4])], torch.ones(4)),
        lambda: dist.all_to_all_single(freed([4]), torch.ones(4)),
        lambda: dist.send(freed([4]), 1 - dist.get_rank()),
        lambda: dist.recv(freed([4])),
    ]
    for call in calls:
        with pytest.raises(crossrep.InvalidArgumentError, match="storage has been freed"):
            call()


@pytest.mark.parametrize("kind", ["meta", "fake"])
@on_two_ranks
def test_a_dry_run_on_one_rank_communicates_nothing(kind):
    from torch._subclasses import FakeTensorMode

    for _, call in each_call() if dist.get_rank() == 1 else []:
        with FakeTensorMode() if kind == "fake" else torch.device("meta"):
            a, b = torch.ones(2, 4), torch.ones(2, 4)
            if IS_ADAPTER:
                with pytest.raises(crossrep.InvalidArgumentError, match="meta tensor|FakeTensorMode"):
                    call(a, b)
            else:
                # PyTorch has no dry run of the coalesced calls, or of the source rank of a message.
                with contextlib.suppress(NotImplementedError, RuntimeError):
                    finish(call(a, b))
    dist.all_reduce(count := torch.ones(1))
    assert count == 2


@pytest.mark.parametrize("transform", ["vmap", "grad", "functionalize"])
@on_two_ranks
def test_a_torch_func_transform_is_right_or_raises(transform):
    # The dispatcher unwraps the tensors of `grad`, but not those in a list of lists.
    nested = {"all_gather", "all_gather_coalesced", "reduce_scatter"}
    nested_at_the_root = {"gather", "scatter"}
    for name, call in each_call():
        is_unwrapped = transform == "grad" and not IS_ADAPTER and name not in nested
        if is_unwrapped and name in nested_at_the_root:
            continue

        def function(a, b, call=call):
            a, b = a * 1, b * 1
            finish(call(a, b))
            return b.sum(), b

        a, b = operands()
        expected = result_of(call, a, b)
        if is_unwrapped:
            assert_close(torch.func.grad(function, 1, has_aux=True)(a, b)[1], expected)
            continue
        with pytest.raises(RuntimeError, match="torch.func transform|Batching rule|functionalization"):
            if transform == "vmap":
                torch.vmap(function)(a[None], b[None])
            elif transform == "grad":
                torch.func.grad(function, (0, 1), has_aux=True)(a, b)
            else:
                torch.func.functionalize(function)(a, b)
