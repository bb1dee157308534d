"""Choices that matter on GPUs and across nodes, as far as a CPU can check them."""

import time
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tracker._run.distributed import meeting
from tracker._shared.network import interface_towards, routable_address
from tracker.training._distributed import share_buffers
from tracker.training._optimizers import can_fuse


def test_sparse_and_lazy_models_get_no_fused_optimizer():
    assert can_fuse(torch.nn.Embedding(3, 2))
    assert not can_fuse(torch.nn.Sequential(torch.nn.Embedding(3, 2, sparse=True)))
    assert not can_fuse(torch.nn.LazyLinear(2))


def test_a_sharded_model_gets_fused_adam_but_no_fused_sgd():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model = torch.nn.Linear(2, 2)
        assert can_fuse(model, "sgd")
        fully_shard(model, mesh=init_device_mesh("cpu", (1,)))
        assert (can_fuse(model, "sgd"), can_fuse(model, "adamw")) == (False, True)
    finally:
        dist.destroy_process_group()


def test_ranks_meet_in_a_store_that_holds_the_keys_of_an_earlier_round(monkeypatch):
    def meet(rank, late):
        time.sleep(0.1 * (rank == late))
        return meeting.meet(store, rank, 2, timeout=60).get("here/0")

    store = dist.HashStore()
    for late, address in enumerate(["first", "second"]):
        monkeypatch.setattr(meeting, "routable_address", lambda _, address=address: address)
        with ThreadPoolExecutor(2) as pool:
            assert list(pool.map(meet, range(2), [late] * 2)) == [address.encode()] * 2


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
