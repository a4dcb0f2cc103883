"""What we rely on inside trl and transformers. If one of these fails after an upgrade, the named file must follow."""

import inspect
import re

import numpy as np
import torch
from transformers import Trainer
from trl import GRPOTrainer

import tiny
from rtwi_train.models.segment import Segment


def test_trls_loss_reads_only_the_inputs_that_we_give_or_never_need():
    """training/trl_adapter.py builds these inputs, and sends its episodes through `images`."""
    source = inspect.getsource(GRPOTrainer._compute_loss)
    ours = {"prompt_ids", "prompt_mask", "completion_ids", "completion_mask", "advantages", "num_items_in_batch"}
    ours |= {"images", "old_per_token_logps", "ref_per_token_logps", "sampling_per_token_logps"}
    unused = {"tool_mask", "sampling_mask"}
    assert set(re.findall(r'inputs(?:\[|\.get\()"(\w+)"', source)) == ours | unused
    assert source.count("self._get_per_token_logps_and_entropies(") == 1
    assert 'images=inputs.get("images")' in source


def test_trls_loss_talks_to_other_ranks_only_for_its_metrics():
    """training/trl_adapter.py keeps `gather` and `reduce` local. The rest belongs to options that are refused."""
    used = set(re.findall(r"self\.accelerator\.(\w+)", inspect.getsource(GRPOTrainer._compute_loss)))
    assert used == {"gather", "reduce", "gather_for_metrics", "sync_gradients", "num_processes", "device"}


def test_a_checkpoint_is_written_where_we_say_and_pushed_only_through_one_method():
    """training/run.py has it written aside."""
    source = inspect.getsource(Trainer._save_checkpoint)
    assert "run_dir = self._get_output_dir(trial=trial)" in source and "args.output_dir" not in source
    assert "self._push_from_checkpoint(output_dir)" in source


def test_the_scheduler_is_created_before_a_checkpoint_is_loaded_into_it():
    """training/run.py remembers the run's own hyperparameters in between."""
    source = inspect.getsource(Trainer._prepare_for_training)
    loads = [source.index(call) for call in ("deepspeed_load_checkpoint(", "self._load_optimizer_and_scheduler(")]
    assert source.index("self.create_scheduler(") < min(loads)


def test_the_training_step_that_we_call_for_each_pass_leaves_the_loss_unscaled():
    """training/trl_adapter.py and training/sft.py scale their own losses."""
    assert GRPOTrainer.loss_is_scaled_for_ga is True
    source = inspect.getsource(Trainer.training_step)
    assert "self.loss_is_scaled_for_ga" in source
    assert "self._prepare_inputs(inputs)" in source


def test_every_text_layer_gets_the_layout_and_no_mask_is_built(folder):
    """backends/shared_prefix/attention.py and backend.py."""
    backend, _ = tiny.load(folder)
    layers, masks = [], []
    attention = next(
        module for name, module in backend.model.named_modules() if name.endswith("model.layers.0.self_attn")
    )
    attention.register_forward_pre_hook(lambda _, __, kwargs: masks.append(kwargs["attention_mask"]), with_kwargs=True)

    def attend(layer, query, key, value, scale):
        layers.append((layer, len(query), len(key)))
        return torch.zeros_like(query)

    tokens = Segment([1, 2, 3, 4, 5])
    positions = backend.family.positions(tokens, 0)[0]
    output = backend.forward(backend.model, tokens, positions, attend, None, np.array([4, 4, 0]))
    assert layers == [(0, 5, 5), (1, 5, 5)]
    assert masks[0].numel() == 1
    assert output.logits.shape[:2] == (1, 3)
