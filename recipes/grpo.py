"""Train with GRPO and RTWI rewards. Copy this file to pass your own `reward_terms` or `tools` to the trainer.

accelerate launch recipes/grpo.py --config CONFIG [--key value ...]
"""

from rtwi_train import RTWIConfig, RTWITrainer
from rtwi_train.core.errors import exiting_on_error
from rtwi_train.training.parsing import parse_config

if __name__ == "__main__":
    with exiting_on_error():
        trainer = RTWITrainer(args=parse_config(RTWIConfig))
        trainer.train()
        trainer.save_model()
