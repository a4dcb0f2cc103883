"""What a mixture of experts is not given is refused, or said at the start."""

import json
import shutil

import pytest

import tiny
from rtwi_train import ColdStartConfig, ColdStartTrainer, InputError

pytestmark = pytest.mark.slow


def test_the_balancing_loss_is_refused_when_asked_for_and_else_named_as_left_out(folders, tmp_path, capsys):
    with pytest.raises(InputError, match="router_aux_loss_coef asks for the router's balancing loss"):
        tiny.scripted_trainer(folders["qwen_moe"], tmp_path, router_aux_loss_coef=0.01)
    expected = tiny.update_of(tiny.scripted_trainer(folders["qwen_moe"], tmp_path))
    assert "balancing loss is left out" in capsys.readouterr().err

    folder = shutil.copytree(folders["qwen_moe"], tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["output_router_logits"] = True
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="output_router_logits in the model's config asks"):
        ColdStartTrainer(folder, ColdStartConfig(str(tmp_path)), tiny.questions())
    tiny.assert_close(tiny.update_of(tiny.scripted_trainer(folder, tmp_path, router_aux_loss_coef=0)), expected)
    assert "balancing loss" not in capsys.readouterr().err


def test_four_bits_are_refused_because_experts_are_not_linear_layers(folders, tmp_path):
    with pytest.raises(InputError, match="would leave this model's experts"):
        tiny.scripted_trainer(folders["qwen35_moe"], tmp_path, load_in_4bit=True)
