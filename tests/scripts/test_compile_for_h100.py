"""The kernel and memory traffic counts of `scripts/compile_for_h100.py`."""

from importlib import import_module

from helpers import ROOT

HLO_TEXT = """
%body (x: f32[4]) -> f32[4] {
  %x = f32[4]{0} parameter(0)
  ROOT %y = f32[4]{0} fusion(%x), kind=kLoop, calls=%fused
}

%dynamic-slice-fusion.1 (p: f32[4]) -> (f32[2], s8[999]) {
  %p = f32[4]{0} parameter(0)
  %half = f32[2]{0} slice(%p), slice={[0:2]}
  ROOT %q = (f32[2]{0}, s8[999]{0}) custom-call(%half), custom_call_target="__cublas$gemm"
}

ENTRY %main (a: f32[4]) -> f32[4] {
  %a = f32[4]{0} parameter(0)
  %b = (f32[4]{0}, bf16[5]{0}) custom-call(%a), custom_call_target="mosaic_gpu_v2"
  %c = (f32[4]{0}, s8[999]{0}) custom-call(%a), custom_call_target="__cublas$gemm"
  %e = (f32[2]{0}, s8[999]{0}) fusion(%a), kind=kCustom, calls=%dynamic-slice-fusion.1
  ROOT %d = f32[4]{0} while(%a), body=%body, backend_config={"known_trip_count":{"n":"3"}}
}
"""


def test_counts_include_loop_bodies_and_exclude_workspaces(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    kernel_counts, traffic = import_module("compile_for_h100").count_kernels_and_bytes(HLO_TEXT)
    assert kernel_counts == {"mosaic_gpu_v2": 1, "cublas$gemm": 2, "fusion": 3}
    assert traffic == {"mosaic_gpu_v2": 42, "cublas$gemm": 48, "fusion": 96}
