"""Training, `eval` and `ask` with the defaults of a GPU, offline. The cases are in support/pretend_gpu/cases.py."""

import json
import math
from pathlib import Path

import pytest
import torch

import pretend_gpu

pytestmark = [
    pytest.mark.pretend_gpu,
    pytest.mark.slow,
    pytest.mark.skipif(not torch.version.cuda, reason="the pretend GPU needs a CUDA build of torch"),
]

ZOOMING = ["lora", "full", "reference_model", "users_model", "users_kernelised_peft_model", "rtap", "qwen35"]
GRPO = [*ZOOMING, "qwen25", "smol"]
TRAINING = [*GRPO, "cold_start"]
ALL = [*TRAINING, "eval", "ask"]


@pytest.fixture(scope="module")
def results(learner, folders, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretend-gpu")
    pretend_gpu.run(folder, "-m", "pretend_gpu.cases", learner, Path(folders["smol"]).parent)
    return json.loads((folder / "results.json").read_text())


@pytest.fixture
def result(results, case):
    assert "error" not in results[case], results[case]["error"]
    return results[case]


@pytest.mark.parametrize("case", ALL)
def test_attention_runs_on_the_gpu_in_bfloat16_without_cudnn(result):
    assert [name for name in result["operations"] if name.startswith("attention")] == ["attention in torch.bfloat16"]
    assert not result["cudnn_attention"]


@pytest.mark.parametrize("case", [*GRPO, "eval", "ask"])
def test_sampling_takes_the_graph(result):
    assert result["operations"]["graph"] > 2 * 2  # more than its checks


@pytest.mark.parametrize("case", ALL)
def test_the_fast_layers_are_in_use(result, case):
    """They call torch's fused norm, which transformers' layers do not, and go around its attention modules."""
    stock = sum(count for name, count in result["calls"].items() if name.endswith("Attention") and "Vision" not in name)
    fused_norms = result["operations"].get("rms_norm", 0)
    # R-TAP's confidence generator hooks its adapter into the stock layers.
    assert fused_norms > 0 and stock <= (fused_norms / 10 if case == "rtap" else 0)


@pytest.mark.parametrize("case", TRAINING)
def test_a_step_changes_the_weights(result):
    assert result["device"] == "cuda" and result["changed"]
    assert 0 < result["log"]["grad_norm"] < math.inf


@pytest.mark.parametrize("case", GRPO)
def test_sampler_and_trainer_agree_but_for_rounding(result, case):
    if case == "qwen35":  # this deeper model rounds more; on the plain back end its mean is 0.018
        assert result["log"]["sampler_gap/mean"] < 0.03
    else:
        assert result["log"]["sampler_gap/max"] < 0.1
    assert case not in ZOOMING or result["log"]["tools/rate"] > 0


@pytest.mark.parametrize("case", ["lora", "reference_model"])
def test_the_reference_equals_the_untrained_policy(result):
    assert result["log"]["kl"] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("case", ["eval"])
def test_eval_zooms_and_answers(result):
    assert len(result["traces"]) == 8  # four each of the base model and the adapter
    assert any(trace["turns"] > 1 and trace["answer"] in ("A", "B", "C") for trace in result["traces"])


@pytest.mark.parametrize("case", ["ask"])
def test_ask_answers(result):
    assert result["answer"] in ("A", "B", "C")


@pytest.mark.parametrize("case", ["decoding"])
def test_decoding_replays_a_graph_and_the_host_looks_in_once_a_burst(result):
    first, *later = result["bursts"]
    steps = sum(burst["steps"] for burst in later)
    assert not result["failed"] and steps >= 128 and first["operations"] > later[0]["operations"]
    assert sum(burst["operations"] for burst in later) / steps < 15  # copies around one launch
    assert sum(burst["transfers"] for burst in later) == 2 * len(later)  # to the device, before the steps
    assert result["elsewhere"] < len(result["bursts"]) + 40  # the results; the rest is for reading the prompts
    assert result["fast"] == pytest.approx(result["reference"], abs=0.15)


def test_the_pretend_gpu_catches_a_tensor_left_on_the_cpu(results):
    assert "found cuda:0 and cpu: aten.mul" in results["planted_bug"]["error"]


@pytest.mark.parametrize("case", ["known_counts"])
def test_the_pretend_gpu_counts_operations_and_transfers(result):
    assert result["operations"] == {"aten._to_copy.default": 1, "aten.mm.default": 1, "aten.add.Tensor": 2}
    assert result["transfers"] == {"aten._to_copy.default": 1, "tolist": 1}
    assert result["values"] == [4, 4, 4, 4]
