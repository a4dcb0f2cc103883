from rtwi_train.training.config import ColdStartConfig
from rtwi_train.training.parsing import parse_config
from rtwi_train.training.sft import ColdStartTrainer


def run(argv: list[str]) -> None:
    trainer = ColdStartTrainer(args=parse_config(ColdStartConfig, argv, "rtwi sft"))
    trainer.train()
    trainer.save_model()
