"""Training and evaluating arms, going on from whatever an earlier command finished."""

import gc
import json
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout, suppress
from itertools import product
from pathlib import Path

from filelock import FileLock

from ablation.arms import BASELINE, COLD_START, read_arm
from ablation.curves import check_curves
from ablation.experiment import Experiment, questions_for
from ablation.results import RESULT, TRAINING, Result, measure
from rtwi_train.core.errors import InputError, refuse_changes
from rtwi_train.core.files import (
    checkpoints_with,
    drafting,
    json_object,
    occupying,
    read_json,
    refuse_foreign,
    write_json,
)
from rtwi_train.core.sampling import SamplerOptions
from rtwi_train.core.settings import FILE_NAME as SETTINGS
from rtwi_train.core.settings import Settings
from rtwi_train.data import Origin
from rtwi_train.data.withholding import withhold_answers
from rtwi_train.demo.progress import train_and_save
from rtwi_train.demo.toy import Toy
from rtwi_train.evaluation.folder import TRACES, check_folder
from rtwi_train.evaluation.run import Candidate, evaluate
from rtwi_train.grading.judge import judge_for
from rtwi_train.rtwi.voting import VoteOptions
from rtwi_train.training.grpo import RTWITrainer
from rtwi_train.training.guard import Collapse

FORMAT_VERSION = 1
MANIFEST = "ablation.json"


def run_arms(experiment: Experiment, arms: Sequence[str], seeds: Sequence[int]) -> Iterator[Result]:
    """Seed by seed, so that an ablation that is cut short still has pairs."""
    for arm in arms:
        experiment.checked_config(arm)
    settings = experiment.describe()
    config = experiment.checked_config(BASELINE)
    judge_for(questions_for(config, experiment.test_source(0)), config.judge_url, config.judge_model, "--judge_")
    check_curves(experiment.out)
    for seed, arm in product(seeds, arms):
        check_folder(experiment.seed_folder(seed) / arm / "eval")
    _claim(experiment.out, settings)
    for seed in dict.fromkeys(seeds):
        with occupying(experiment.seed_folder(seed), "ablation"):
            for arm in dict.fromkeys(arms):
                folder = experiment.seed_folder(seed) / arm
                if not (folder / RESULT).exists():
                    with redirect_stdout(sys.stderr):  # stdout is for results
                        print(f"Seed {seed}, {arm}")
                        write_json(folder / RESULT, _run(experiment, arm, seed, folder))
                    gc.collect()  # a trainer's cycles would hold its model through the next run
                yield read_json(folder / RESULT)


def _claim(out: Path, settings: dict[str, object]) -> None:
    settings = json.loads(json.dumps({"version": FORMAT_VERSION, **settings}, default=str))
    refuse_foreign(out / MANIFEST, lambda path: json_object(path).keys() >= {"version", "cold start"})
    if not (out / MANIFEST).exists() and any(out.glob("[!.]*")):
        raise InputError(f"{out} is not empty and holds no ablation; choose another --out")
    if any(out.glob("*/[!.]*")):  # some work has been done
        problem = f"{out} holds an ablation with other settings, so choose another --out"
        refuse_changes(read_json(out / MANIFEST), settings, problem)
    write_json(out / MANIFEST, settings)


def _run(experiment: Experiment, arm: str, seed: int, folder: Path) -> Result:
    if isinstance(experiment.source, Toy):
        _cold_start_once(experiment.source, experiment.toy_model(seed), seed)
    started = time.process_time()
    if arm != COLD_START and not (folder / TRAINING).exists():
        write_json(folder / TRAINING, _train(experiment, arm, seed, folder / "train"))
        gc.collect()
    figures = _evaluate(experiment, arm, seed, folder)
    figures["collapsed"] = arm != COLD_START and "collapsed" in read_json(folder / TRAINING)[-1]
    return {"arm": arm, "seed": seed, **figures, "cpu_seconds": round(time.process_time() - started, 1)}


def _cold_start_once(toy: Toy, model: Path, seed: int) -> None:
    with FileLock(model.with_name(".model.lock")):  # another seed's process may be making the same one
        if not model.exists():
            with drafting(model) as draft:
                toy.cold_start(draft, seed)


def _train(experiment: Experiment, arm: str, seed: int, out: Path) -> list[dict[str, float]]:
    resume = bool(checkpoints_with(out, "trainer_state.json"))
    if not resume and out.exists():  # cut short before its first checkpoint. It may hold a user's files too
        out.rename(tempfile.mkdtemp(prefix="train-cut-short-", dir=out.parent))
    config, questions = experiment.config(arm, seed, out, resume), None
    if (labelled := read_arm(arm).labelled) < 1:
        rows = withhold_answers(questions_for(config, config.data or ""), labelled)
        questions = [question for question in rows if question.answer or config.unlabelled]
    trainer = RTWITrainer(args=config, train_dataset=questions)
    with suppress(Collapse):  # it then saves nothing, and the cold start is tested
        train_and_save(trainer)
    if (state := trainer.state).global_step < state.max_steps and not trainer.guard.collapse:
        raise InputError(f"{out} stopped at step {state.global_step} of {state.max_steps}; run again to go on")
    return [*state.log_history, *[{"step": state.global_step, "collapsed": 1}] * bool(trainer.guard.collapse)]


def _evaluate(experiment: Experiment, arm: str, seed: int, folder: Path) -> Result:
    config, trained = experiment.config(arm, seed, folder / "unused"), str(folder / "train")
    model, adapter = config.model_name_or_path, config.adapter
    if Path(trained, SETTINGS).exists():
        model, adapter = (model, trained) if config.use_peft else (trained, None)
    source, out = experiment.test_source(seed), folder / "eval"
    questions = questions_for(config, source)
    options = SamplerOptions(
        batch_size=config.rollout_batch_size,
        dtype=None if config.use_vllm else config.dtype or ("bfloat16" if config.bf16 else "float32"),
        vllm_url=config.vllm_server_base_url if config.use_vllm else None,
        tools=config.tools or (),
        overrides={name: getattr(config, name) for name in vars(Settings())},
    )
    judge = judge_for(questions, config.judge_url, config.judge_model, "--judge_")
    vote, origin = VoteOptions(budget=experiment.budget), Origin.of(source, config.columns or ())
    summaries = evaluate(
        model, [Candidate(arm, adapter)], questions, out, vote, options, seed, judge, origin, report=False
    )
    return measure(summaries[arm], out / TRACES)
