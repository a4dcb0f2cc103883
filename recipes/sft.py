"""Cold-start a model on demonstrations.

accelerate launch recipes/sft.py --config CONFIG [--key value ...]
"""

from rtwi_train import ColdStartConfig, ColdStartTrainer
from rtwi_train.core.errors import exiting_on_error
from rtwi_train.training.parsing import parse_config

if __name__ == "__main__":
    with exiting_on_error():
        trainer = ColdStartTrainer(args=parse_config(ColdStartConfig))
        trainer.train()
        trainer.save_model()
