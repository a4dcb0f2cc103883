"""The rules of one conversation: calls, observations, limits and stop reasons."""

from dataclasses import replace

from rtwi_train.backends.base import Request, Transcript, Watch
from rtwi_train.backends.sampling import MEASURES, Sample
from rtwi_train.core.errors import InputError
from rtwi_train.core.settings import NO_TOOL
from rtwi_train.core.trace import Provenance, Trace, Turn
from rtwi_train.grading import extract_answer
from rtwi_train.models.families.base import Call
from rtwi_train.models.segment import Picture, Segment
from rtwi_train.rollout.environment import Prompt
from rtwi_train.rollout.stateful import Lease
from rtwi_train.rollout.tools import Caller, Failure, Result
from rtwi_train.rollout.zoom import View


class Episode(Transcript):
    """A trace in the making. `request` asks for its next turn, and `take_turn` plays it.

    `reset_tools` and `run_calls` wait for the user's code, so the sampler runs them in other threads.
    """

    def __init__(self, prompt: Prompt, idx: int) -> None:
        environment, question = prompt.environment, prompt.question
        boxes = list(map(list, question.boxes))
        asked = replace(question, image=None, written_turns=(), options=list(question.options), boxes=boxes)
        family, vocab_size = environment.family, environment.family.config.get_text_config().vocab_size
        provenance = Provenance(control=environment.control, thinking=family.thinking, vocab_size=vocab_size)
        super().__init__(prompt.tokens, Segment(), Trace(asked, idx, provenance=provenance))
        self.sampler_logprobs: list[float] = []  # of the sampled tokens, at the sampling temperature
        self.pictures_at: list[tuple[int, Picture]] = []  # the suffix's, each with where its observation starts
        self.lease: Lease | None = None  # the instance of the user's tool class, if there is one
        self._environment, self._sources = environment, prompt.sources
        self._opening: Prompt | None = prompt
        self._last_read = Segment()
        self.views = [source.view for source in prompt.sources]  # the images that a call can name

    def reset_tools(self) -> None:
        """Before the first turn: take an instance of the user's tool class, if any, and show it the row."""
        environment = self._environment
        if not (pool := environment.toolbox.pool) or not (prompt := self._opening):
            return
        try:
            self.lease = Lease(pool, environment.settings.tool_timeout)
            self.trace.reset_text = self.lease.reset(prompt.question, [source.image for source in prompt.sources])
        except Exception as error:
            raise InputError(f"question {self.trace.qid!r}: {pool.name} could not be reset: {error!r}") from error
        self.prompt = prompt.tokens_with(self.trace.reset_text)

    def request(self, watch: Watch | None = None) -> Request:
        max_tokens = min(self._room, self._environment.settings.max_turn_tokens)
        return Request(self, max_tokens, self._environment.family.stop_ids, watch)

    def take_turn(self, sample: Sample, results: list[Result] | None = None) -> Segment | None:
        """Record a turn. Returns what the model reads next, or None when the trace is over.

        With `results`, as a demonstration may have them, its calls are not run.
        """
        if calls := self.begin_turn(sample):
            self.observe(results or self.run_calls(calls))
        return None if self.trace.stop_reason else self._last_read

    def begin_turn(self, sample: Sample) -> list[Call]:
        """Record a turn. If it returns calls, `observe` must get their results before the trace goes on."""
        environment, family = self._environment, self._environment.family
        ended = sample.ids[-1] in family.stop_ids
        text, token_lengths = family.tokens.spell(sample.ids[:-1] if ended else sample.ids)
        turn = Turn(text, token_lengths + [0] * ended)
        self._record(sample, turn)
        if sample.aborted or not ended:
            self._stop("aborted" if sample.aborted else "token_limit")
            return []
        reply = family.read_reply(text)
        calls = family.read_calls(reply, environment.toolbox.schemas)
        if not calls:
            self._answer(reply)
            return []
        offset = len(text) - len(reply)
        turn.call_spans = [[offset + call.span[0], offset + call.span[1]] for call in calls]
        if len(self.trace.turns) >= environment.settings.max_turns:
            self._stop("turn_limit")
            return []
        return calls

    def run_calls(self, calls: list[Call]) -> list[Result]:
        environment = self._environment
        if environment.control == NO_TOOL:
            return [Failure("no tools are available; answer from the image")]
        caller = Caller(self.trace.asked, self.views, environment.settings.tool_timeout, self.lease)
        return environment.toolbox.run(calls, caller)

    def observe(self, results: list[Result]) -> None:
        """Show the model what the last turn's calls gave back."""
        environment, turn = self._environment, self.trace.turns[-1]
        if environment.toolbox.user_tools:  # boxes and errors say all that the zoom returns
            turn.results = [None if isinstance(result, View) else str(result) for result in results]
        shown = [self._picture(result) if isinstance(result, View) else str(result) for result in results]
        if not self._read(observation := environment.family.observation(shown, environment.settings.after_results)):
            self._stop("token_limit")
            return
        views = [result for result in results if isinstance(result, View)]
        crops = [(number, view.box) for view in views if (number := self._number_of(view)) is not None]
        turn.boxes = [list(box) for _, box in crops]
        turn.box_images = [number for number, _ in crops] if any(number for number, _ in crops) else []
        turn.other_images = len(views) - len(turn.boxes)
        turn.errors = [result.message for result in results if isinstance(result, Failure)]
        for view, picture in zip(views, observation.pictures, strict=True):
            self.views.append(replace(view, extent=picture.image.size) if environment.family.boxes_in_pixels else view)

    @property
    def _room(self) -> int:
        """How many more tokens the suffix may take."""
        in_context = self._environment.context_length - len(self.prompt)
        return min(self._environment.settings.max_completion_length, in_context) - len(self.suffix)

    def _answer(self, reply: str) -> None:
        environment, trace = self._environment, self.trace
        trace.pred_answer = extract_answer(reply) or trace.pred_answer
        text = environment.dialogue.follow_up(trace, reply)
        if text and len(trace.turns) < environment.settings.max_turns:
            if environment.dialogue.aborts(trace, reply):
                self._stop("aborted")
                return
            if self._read(environment.family.follow_up(text)):
                return
        self._stop("no_answer" if trace.pred_answer is None else "answer")

    def _number_of(self, view: View) -> int | None:
        """Which of the question's images it is a crop of, if any."""
        return next((number for number, source in enumerate(self._sources) if source.image is view.source), None)

    def _picture(self, view: View) -> Picture:
        number = self._number_of(view)
        return self._environment.picture(view.image) if number is None else self._sources[number].picture(view)

    def _read(self, segment: Segment) -> bool:
        """Add what follows a reply: whole, so that no image is cut, or not at all if no token could follow it."""
        if len(segment) > self._room:
            return False
        self.pictures_at += [(len(self.suffix), picture) for picture in segment.pictures]
        # Whichever stop token was drawn, the model goes on to read the one that its chat template puts there.
        self.suffix.ids.pop()
        self.suffix.extend(segment)
        self._last_read = segment
        return True

    def _record(self, sample: Sample, turn: Turn) -> None:
        self.trace.turns.append(turn)
        self.trace.turn_boundaries.append([len(self.sampled), len(self.sampled) + len(sample.ids) - 1])
        self.trace.token_ids += sample.ids
        for name, values in zip(MEASURES, zip(*sample.measures, strict=True), strict=False):
            getattr(self.trace, name).extend(values)
        self.sampled += range(len(self.suffix), len(self.suffix) + len(sample.ids))
        self.sampler_logprobs += sample.tempered
        self.suffix.ids += sample.ids

    def _stop(self, reason: str) -> None:
        self.trace.stop_reason = reason
        # Full-resolution images are large, and episodes outlive the rollout.
        self._opening, self._sources, self.views = None, [], []


Group = list[Episode]  # the attempts at one question
