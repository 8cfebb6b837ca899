"""Operators and switches that only a GPU uses, on meta tensors and stand-ins."""

import http.server
import queue
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
from guarded_projects import Classifier, table
from helpers import fit

from trainperf._utils import forking, rank_processes, torch_internals
from trainperf._utils.no_randomness import DisableRandomness, SameRandomness
from trainperf._utils.offload import save_on_host
from trainperf.analysis import findings, space
from trainperf.errors import NoEffect
from trainperf.measure.audit import OperatorAudit
from trainperf.measure.memory import device_peak
from trainperf.records.applied import Applied
from trainperf.records.evidence import Evidence
from trainperf.records.trial import Result
from trainperf.techniques import fused_optimizer
from trainperf.techniques.cudnn_benchmark import cudnn_benchmark

CUDA, aten = torch.device("cuda", 0), torch.ops.aten
ON_GPU = Applied.from_stored({"accelerator": "cuda"})


class Rates(torch_internals.TorchDispatchMode):
    """The dropout rate that reaches each kernel."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        given = dict(zip(torch_internals.argument_names(func), args, strict=False)) | (kwargs or {})
        self.seen += [
            given.get(key, 0) for key in ("dropout_p", "dropout") if key in torch_internals.argument_names(func)
        ]
        return torch.empty(0) if "dropout_state" in str(func) else func(*args, **kwargs or {})


@pytest.mark.parametrize("mode", [DisableRandomness, SameRandomness])
@pytest.mark.parametrize(("kernel", "more"), [("flash", ()), ("efficient", (None, True)), ("cudnn", (None, True))])
def test_attention_loses_its_dropout_in_both_passes(mode, kernel, more):
    x = torch.empty(2, 2, 8, 16, device="meta", dtype=torch.float16, requires_grad=True)
    with Rates() as rates, mode():
        getattr(aten, f"_scaled_dot_product_{kernel}_attention")(x, x, x, *more, 0.3)[0].sum().backward()
    assert rates.seen == [0, 0]


@pytest.mark.parametrize("mode", [DisableRandomness, SameRandomness])
def test_cudnns_dropout_state_keeps_its_rate_since_it_refuses_zero(mode):
    with Rates() as rates, mode():
        aten._cudnn_init_dropout_state(0.3, True, 1, dtype=torch.uint8, device="cpu")
    assert rates.seen == [0.3]


def test_cudas_dropout_is_the_identity_in_both_passes():
    x = torch.ones(8, requires_grad=True)
    with DisableRandomness():
        (output := torch.native_dropout(x, 0.5, True)[0]).sum().backward()
    assert output.tolist() == x.grad.tolist() == [1] * 8


def test_tensors_come_back_from_the_host_with_their_strides():
    mask, x = torch.randn(3, 8)[1:, :5].expand(4, 2, 5), torch.ones(4, 2, 5, requires_grad=True)
    with save_on_host():
        product = x * mask
    assert product.grad_fn._saved_other.stride() == (0, 8, 1)
    assert torch.equal(torch.autograd.grad(product.sum(), x)[0], mask)


def test_a_rank_that_is_not_forked_gets_the_scripts_switches():
    before = rank_processes._read_flags()
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.enable_flash_sdp(False)
    changed = rank_processes._read_flags()
    rank_processes._set_flags(*before)
    assert torch.backends.cudnn.allow_tf32 and torch.backends.cuda.flash_sdp_enabled()
    assert changed[3:] != before[3:] == rank_processes._read_flags()[3:]


def test_cudnn_benchmark_leaves_a_deterministic_project_alone(monkeypatch):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    with pytest.raises(NoEffect, match="deterministic"):
        cudnn_benchmark(torch.nn.Conv2d(1, 1, 1), CUDA)


def test_the_peak_is_known_under_an_allocator_without_snapshots():
    refusal = mock.Mock(side_effect=RuntimeError("cudaMallocAsync does not yet support snapshot"))
    with mock.patch.multiple(torch.cuda, memory_snapshot=refusal, max_memory_allocated=lambda _: 120):
        assert device_peak(CUDA) == 120


@pytest.mark.parametrize(("best", "tried"), [("bf16", ["bf16", "fp16", "tf32"]), ("fp16", ["fp16"])])
def test_tune_tries_no_precision_that_the_gpu_emulates(best, tried):
    state = space.SearchState(ON_GPU, space.WorkloadProfile(best_precision=best))
    assert space.moves("precision", state, {}) == [{"precision": name} for name in tried]


@pytest.mark.parametrize("has_kernel", [True, False])
def test_adagrad_is_fused_where_torch_has_the_kernel(has_kernel, monkeypatch):
    assert not torch_internals.has_cuda_kernel("mkldnn_linear")
    monkeypatch.setattr(fused_optimizer, "_fuses_adagrad_on_cuda", lambda: has_kernel)
    optimizer = torch.optim.Adagrad(torch.nn.Linear(1, 1, device="meta").parameters())
    assert (fused_optimizer._why_not_fusable(optimizer) is None) == has_kernel


def test_a_fused_optimizer_is_inspected_again_only_after_a_change():
    layer = torch.nn.Linear(3, 2)
    fused_optimizer.fused_optimizer([optimizer := torch.optim.Adam(layer.parameters())])
    with mock.patch.object(fused_optimizer, "_prepare", wraps=fused_optimizer._prepare) as prepare:
        for step in range(8):
            optimizer.zero_grad()
            layer(torch.ones(3)).sum().backward()
            if step == 5:
                layer.weight.grad = torch.ones(3, 2).T
            optimizer.step()
    assert prepare.call_count == 3 and optimizer.param_groups[0]["fused"]  # without a state, with one, and in step 5


def test_diagnose_names_the_progress_bar_and_cuda_graphs():
    audit, loss = OperatorAudit(torch.nn.Linear(1, 1)), torch.ones(())
    audit.log(mock.Mock(), "loss", loss, prog_bar=True)
    audit.log(mock.Mock(), "loss", loss, prog_bar=True, on_step=False)
    audit.log(mock.Mock(), "rate", 0.1, prog_bar=True)
    evidence = Evidence(progress_bar_lines=list(audit.progress_bar_lines))
    shares = dict.fromkeys(["forward", "backward", "optimizer"], 0.3)
    (fault,) = findings.faults_in_code(evidence, shares, Result(status="ok", applied={"accelerator": "cuda"}))
    assert "prog_bar=True" in fault.message and Path(__file__).name in fault.line
    assert findings.untried_advice("overhead", ON_GPU)[0].overrides == ["compile=reduce-overhead"]
    assert not findings.untried_advice("compute", ON_GPU)


def test_the_hubs_idle_connection_is_closed_for_a_fork():
    hub = pytest.importorskip("huggingface_hub.utils")

    class KeepAlive(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")

    def sockets():
        return {target for _, target in forking._open_descriptors() if target.startswith("socket:")}

    before = sockets()
    with http.server.HTTPServer(("127.0.0.1", 0), KeepAlive) as server:
        (serving := threading.Thread(target=server.handle_request, daemon=True)).start()
        hub.get_session().get(f"http://127.0.0.1:{server.server_port}", timeout=30)
        serving.join()
    assert sockets() - before
    forking._close_hub_connections()
    assert not sockets() - before


def test_a_replay_times_no_new_shape_and_survives_a_plain_error_for_memory(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)

    class Tight(Classifier):
        def training_step(self, batch, index):
            if len(batch[0]) == 16 and torch.is_autocast_enabled("cpu"):
                raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")
            return super().training_step(batch, index)

    def build():
        module = Tight()
        module.register_forward_hook(lambda _, args, __: flags.put((len(args[0]), torch.backends.cudnn.benchmark)))
        return module, table(8)

    flags = queue.SimpleQueue()
    _, trainer = fit(build, {"precision": "bf16", "guard": "strict"}, max_epochs=1, benchmark=True)
    assert not trainer.trainperf.ledger.switched_off
    assert {flags.get() for _ in range(flags.qsize())} == {(32, True), (16, False), (8, False)}
