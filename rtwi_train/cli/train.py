from rtwi_train.training.config import RTWIConfig
from rtwi_train.training.grpo import RTWITrainer
from rtwi_train.training.parsing import parse_config


def run(argv: list[str]) -> None:
    trainer = RTWITrainer(args=parse_config(RTWIConfig, argv, "rtwi train"))
    trainer.train()
    trainer.save_model()
