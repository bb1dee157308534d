"""Choices that matter on GPUs and across nodes, as far as a CPU can check them."""

import torch
import torch.distributed as dist

from tracker._run.distributed.network import interface_towards, routable_address
from tracker.training._distributed import share_buffers
from tracker.training._optimizers import can_fuse


def test_sparse_and_lazy_models_get_no_fused_optimizer():
    assert can_fuse(torch.nn.Embedding(3, 2))
    assert not can_fuse(torch.nn.Sequential(torch.nn.Embedding(3, 2, sparse=True)))
    assert not can_fuse(torch.nn.LazyLinear(2))


def test_a_transposed_buffer_is_broadcast_in_a_form_that_nccl_takes(monkeypatch):
    def broadcast(tensor, source):
        if not tensor.is_contiguous():
            raise ValueError("Tensors must be contiguous")
        tensor.add_(1)

    monkeypatch.setattr(dist, "broadcast", broadcast)
    model = torch.nn.Module()
    model.register_buffer("basis", torch.arange(6.0).reshape(2, 3).t())
    share_buffers(model)
    assert model.basis.tolist() == [[1, 4], [2, 5], [3, 6]]


def test_a_loopback_name_is_no_address_for_other_nodes():
    assert [routable_address(each) for each in ("localhost", "127.0.1.1", "")] == ["", "", ""]
    assert interface_towards("127.0.0.1") in ("lo", "lo0")
