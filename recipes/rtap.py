"""Train with R-TAP: think-answer cycles, rewarded through a confidence generator. See docs/rtap.md.

accelerate launch recipes/rtap.py --config CONFIG [--key value ...]
"""

from rtwi_train import RTAPConfig, RTAPTrainer
from rtwi_train.core.errors import exiting_on_error
from rtwi_train.training.parsing import parse_config

if __name__ == "__main__":
    with exiting_on_error():
        trainer = RTAPTrainer(args=parse_config(RTAPConfig))
        trainer.train()
        trainer.save_model()
