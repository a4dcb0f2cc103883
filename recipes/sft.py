"""Cold-start a model on demonstrations.

accelerate launch recipes/sft.py --config CONFIG [--key value ...]
"""

from rtwi_train import ColdStartConfig, ColdStartTrainer
from rtwi_train.training.parsing import parse_config

if __name__ == "__main__":
    trainer = ColdStartTrainer(args=parse_config(ColdStartConfig))
    trainer.train()
    trainer.save_model()
