"""Answering questions with the RTWI vote."""

from collections.abc import Iterable, Sequence
from dataclasses import fields, replace
from pathlib import Path
from string import ascii_uppercase

import torch
from tqdm import tqdm

from rtwi_train.backends import ranks
from rtwi_train.core.errors import InputError, handling_sigterm
from rtwi_train.core.options import Option, Seed, refuse_unused
from rtwi_train.core.question import Question
from rtwi_train.core.sampling import PAPER_BUDGET, SamplerOptions, Sampling
from rtwi_train.core.settings import Settings, overridden
from rtwi_train.data import Origin, load_questions
from rtwi_train.data.images import ImageInput, as_source, question_image
from rtwi_train.data.sources import DataSource
from rtwi_train.evaluation.folder import recover
from rtwi_train.evaluation.model import EvaluatedModel
from rtwi_train.evaluation.run import Candidate, sampled
from rtwi_train.inference.answer import Answer
from rtwi_train.inference.predictions import check_output, run_folder, stored_answers, write_predictions
from rtwi_train.rtwi.voting import VoteOptions


class Reasoner:
    """Keywords are the options of `rtwi ask`: `budget`, `mode`, `max_pixels`, `temperature`, `tools` and so on."""

    def __init__(self, model: str | Path | None = None, adapter: str | Path | None = None, **options: object) -> None:
        known = {item.name for kind in (VoteOptions, SamplerOptions, Settings, Sampling) for item in fields(kind)}
        known = known - {"overrides", "cisc_temperature", "deepconf_keep", "deepconf_window"} | {"seed"}
        if unknown := sorted(options.keys() - known):
            raise InputError(f"unknown option {unknown[0]}; the options are {', '.join(sorted(known))}")
        self.vote = overridden(VoteOptions("online", PAPER_BUDGET), options)
        self.adapter = str(adapter) if adapter else None
        self._options = overridden(SamplerOptions(overrides=options), options)
        if self.vote.mode == "offline":
            refuse_unused(self._options, ["wave"], "mode online")
            refuse_unused(self.vote, ["warmup", "consensus"], "mode online")
        self._seed = Option("seed", Seed, 0, {}).checked(options.get("seed") or 0)
        if options.get("seed") is not None:
            torch.manual_seed(self._seed)
        ranks.join()
        self.model = EvaluatedModel(str(model) if model else None, [str(adapter)] if adapter else [], self._options)
        self.environment = self.model.environment(self.adapter)

    def ask(
        self, image: "ImageInput | Sequence[ImageInput] | None", question: str, options: Sequence[str] = ()
    ) -> Answer:
        """Sample traces and vote. `image` may be a list; a text-only model takes None."""
        if not question.strip() or isinstance(options, str) or len(options) > len(ascii_uppercase):
            raise InputError(f"give a question, and options as a list of at most {len(ascii_uppercase)} texts")
        given = image if isinstance(image, list | tuple) else [] if image is None else [image]
        asked = Question("asked", list(map(as_source, given)), question, "", [str(option) for option in options])
        opened = [question_image(asked, index) for index in range(len(given))]  # a bad one fails before any work
        return self._answers([replace(asked, image=opened or None)])[0]

    def ask_many(self, data: DataSource, columns: Sequence[str] = (), out: str | Path | None = None) -> list[Answer]:
        """The answers to a file's questions, or to rows with `image`, `question` and perhaps `options`, in order.

        With `out`, it also does all that `predict` does.
        """
        questions = load_questions(data, columns, unlabelled=True)
        if out is None:
            return self._answers(questions)
        self.predict(questions, out, origin=Origin.of(data, columns))
        return _in_order(questions, stored_answers(Path(out), questions, self.vote))

    def predict(self, questions: Sequence[Question], out: str | Path, origin: Origin | None = None) -> None:
        """Write the answers to a .jsonl or .csv file. Called again, it samples only what is missing.

        Ranks share out the questions, so all must call it. Before it fails, it writes the rows that it has.
        """
        check_output(out := Path(out))
        models, folder = [Candidate("predictions", self.adapter)], run_folder(out)

        def write() -> None:
            with handling_sigterm(ignore=True):  # a launcher sends it as soon as any rank has exited
                recover(folder)
                write_predictions(out, questions, stored_answers(out, questions, self.vote))

        run = self.model, models, questions, folder, self.vote, self._options, self._seed
        with handling_sigterm(), sampled(*run, origin=origin, salvage=write):
            if ranks.rank() == 0:
                write()

    def _answers(self, questions: Sequence[Question]) -> list[Answer]:
        self.model.family.check_questions(questions)
        self.model.use(self.adapter)
        groups = self.model.sample(questions, self.environment, self.vote)
        shown = tqdm(groups, total=len(questions), unit="question", disable=len(questions) == 1)
        by_id = {question.id: question for question in questions}
        return _in_order(questions, (Answer.of(by_id[str(traces[0].qid)], traces, self.vote) for traces in shown))


def _in_order(questions: Sequence[Question], answers: Iterable[Answer]) -> list[Answer]:
    by_id = {answer.question.id: answer for answer in answers}
    return [by_id[question.id] for question in questions]
