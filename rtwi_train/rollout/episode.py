"""The rules of one conversation: calls, observations, limits and stop reasons."""

from dataclasses import replace

from rtwi_train.backends.base import Request, Transcript, Watch
from rtwi_train.backends.sampling import MEASURES, Sample
from rtwi_train.core.settings import NO_TOOL
from rtwi_train.core.trace import Provenance, Trace, Turn
from rtwi_train.grading import extract_answer
from rtwi_train.models.families.base import Call
from rtwi_train.models.segment import Picture, Segment
from rtwi_train.rollout.environment import Prompt
from rtwi_train.rollout.tools import Failure, Result
from rtwi_train.rollout.zoom import View


class Episode(Transcript):
    """A trace in the making. `request` asks for its next turn, and `take_turn` plays it."""

    def __init__(self, prompt: Prompt, idx: int) -> None:
        environment, question = prompt.environment, prompt.question
        boxes = list(map(list, question.boxes))
        asked = replace(question, image=None, written_turns=(), options=list(question.options), boxes=boxes)
        family, vocab_size = environment.family, environment.family.config.get_text_config().vocab_size
        provenance = Provenance(control=environment.control, thinking=family.thinking, vocab_size=vocab_size)
        super().__init__(prompt.tokens, Segment(), Trace(asked, idx, provenance=provenance))
        self.sampler_logprobs: list[float] = []  # of the sampled tokens, at the sampling temperature
        self.pictures_at: list[tuple[int, Picture]] = []  # the suffix's, each with where its observation starts
        self._environment, self._sources = environment, prompt.sources
        self.views = [source.view for source in prompt.sources]  # the images that a call can name

    def request(self, watch: Watch | None = None) -> Request:
        max_tokens = min(self._room, self._environment.settings.max_turn_tokens)
        return Request(self, max_tokens, self._environment.family.stop_ids, watch)

    def take_turn(self, sample: Sample, results: list[Result] | None = None) -> Segment | None:
        """Record a turn. Returns what the model reads next, or None when the trace is over.

        With `results`, as a demonstration may have them, its calls are not run.
        """
        environment, family = self._environment, self._environment.family
        ended = sample.ids[-1] in family.stop_ids
        text, token_lengths = family.tokens.spell(sample.ids[:-1] if ended else sample.ids)
        turn = Turn(text, token_lengths + [0] * ended)
        self._record(sample, turn)
        if sample.aborted or not ended:
            return self._stop("aborted" if sample.aborted else "token_limit")
        reply = family.read_reply(text)
        calls = family.read_calls(reply, environment.toolbox.schemas)
        if not calls:
            return self._answer(reply)
        offset = len(text) - len(reply)
        turn.call_spans = [[offset + call.span[0], offset + call.span[1]] for call in calls]
        if len(self.trace.turns) >= environment.settings.max_turns:
            return self._stop("turn_limit")
        return self._observe(calls, turn, results)

    @property
    def _room(self) -> int:
        """How many more tokens the suffix may take."""
        in_context = self._environment.family.context_length - len(self.prompt)
        return min(self._environment.settings.max_completion_length, in_context) - len(self.suffix)

    def _answer(self, reply: str) -> Segment | None:
        environment, trace = self._environment, self.trace
        trace.pred_answer = extract_answer(reply) or trace.pred_answer
        text = environment.dialogue.follow_up(trace, reply)
        if text and len(trace.turns) < environment.settings.max_turns:
            if environment.dialogue.aborts(trace, reply):
                return self._stop("aborted")
            if self._read(follow_up := environment.family.follow_up(text)):
                return follow_up
        return self._stop("no_answer" if trace.pred_answer is None else "answer")

    def _observe(self, calls: list[Call], turn: Turn, results: list[Result] | None) -> Segment | None:
        environment = self._environment
        if environment.control == NO_TOOL:
            results = [Failure("no tools are available; answer from the image")]
        results = results or environment.toolbox.run(calls, self.views)
        shown = [self._picture(result) if isinstance(result, View) else str(result) for result in results]
        if not self._read(observation := environment.family.observation(shown)):
            return self._stop("token_limit")
        views = [result for result in results if isinstance(result, View)]
        crops = [(number, view.box) for view in views if (number := self._number_of(view)) is not None]
        turn.boxes = [list(box) for _, box in crops]
        turn.box_images = [number for number, _ in crops] if any(number for number, _ in crops) else []
        turn.other_images = len(views) - len(turn.boxes)
        turn.errors = [result.message for result in results if isinstance(result, Failure)]
        for view, picture in zip(views, observation.pictures, strict=True):
            self.views.append(replace(view, extent=picture.image.size) if environment.family.boxes_in_pixels else view)
        return observation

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

    def _stop(self, reason: str) -> Segment | None:
        self.trace.stop_reason = reason
        self._sources, self.views = [], []  # full-resolution images are large, and episodes outlive the rollout
        return None


Group = list[Episode]  # the attempts at one question
