"""Run by test_runs.py on two ranks. In one micro-batch, one rank has four passes and the other none."""

import sys

import tiny
from safetensors.torch import save_file
from torch.nn.parallel import DistributedDataParallel

folder, out = sys.argv[1:]
options = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "max_tokens_per_pass": 1}
trainer = tiny.scripted_trainer(folder, out, 4, ["q1"], max_steps=2, activation_checkpointing=True, **options)
update = tiny.update_of(trainer)
assert trainer.accelerator.num_processes == 2
assert isinstance(trainer.model_wrapped, DistributedDataParallel)
if trainer.accelerator.is_main_process:
    save_file(update, f"{out}/update.pt")
