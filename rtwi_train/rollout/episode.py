"""The rules of one conversation: prompts, calls, observations, limits and stop reasons."""

from dataclasses import dataclass
from functools import cached_property

from PIL import Image

from rtwi_train.backends.sampling import MEASURES, Sample
from rtwi_train.core.errors import InputError
from rtwi_train.core.question import Question
from rtwi_train.core.settings import CROP_WITHHELD, NO_TOOL, Settings
from rtwi_train.core.trace import Trace, Turn
from rtwi_train.data.images import question_image
from rtwi_train.grading import extract_answer, same_answer
from rtwi_train.models.families.base import Call, Family
from rtwi_train.models.segment import Picture, Segment
from rtwi_train.rollout import cycles
from rtwi_train.rollout.tools import Failure, Toolbox
from rtwi_train.rollout.zoom import View


@dataclass
class Environment:
    family: Family
    settings: Settings
    toolbox: Toolbox
    control: str | None = None  # one of CONTROLS
    cuts_after_right: bool = False  # R-TAP's training allows no cycle after a right one

    @cached_property
    def _prompt_template(self) -> str:
        settings, system = self.settings, self.settings.system_prompt
        schemas = self.toolbox.schemas if settings.describe_tools and self.control != NO_TOOL else []
        if settings.describe_tools and settings.max_cycles > settings.min_cycles:
            system = f"{system} {cycles.INSTRUCTION}".lstrip()
        return self.family.prompt_template(system, schemas)

    def gallery(self, question: Question) -> "Gallery":
        return Gallery(self, None if question.image is None else question_image(question))

    def pose(self, question: Question, gallery: "Gallery | None" = None) -> "Posed":
        gallery = gallery or self.gallery(question)
        prompt = self.family.fill(self._prompt_template, [*gallery.overviews, question.text])
        if len(prompt) >= self.family.context_length:
            raise InputError(
                f"question {question.id!r}: its prompt has {len(prompt):,} tokens, and the model reads "
                f"{self.family.context_length:,}. Shorten it or lower max_pixels"
            )
        return Posed(self, question, prompt, gallery)

    def run_calls(self, calls: list[Call], images: list[View]) -> list[View | str | Failure]:
        if self.control == NO_TOOL:
            return [Failure("no tools are available; answer from the image")]
        return self.toolbox.run(calls, images)


@dataclass(frozen=True)
class Posed:
    """A question with its prompt rendered."""

    environment: Environment
    question: Question
    prompt: Segment
    gallery: "Gallery"

    def episodes(self, first_idx: int, count: int) -> list["Episode"]:
        return [Episode(self, idx) for idx in range(first_idx, first_idx + count)]


class Gallery:
    """One source image and the pictures made from it, each made once."""

    def __init__(self, environment: Environment, source: Image.Image | None) -> None:
        self._environment, self.source = environment, source
        self.overviews: list[Picture] = []  # these two have one entry, or none for a question without an image
        self.views: list[View] = []
        if source is not None:
            family, settings = environment.family, environment.settings
            self.overviews = [overview := family.picture(source, settings.min_pixels, settings.max_pixels)]
            self.views = [View.whole(source, overview.image.size) if family.boxes_in_pixels else View.whole(source)]
        self._crops: dict[tuple[int, ...], Picture] = {}

    def picture(self, view: View) -> Picture:
        if view.source is not self.source:
            return self._resize(view.image)
        if view.box not in self._crops:
            self._crops[view.box] = self._resize(view.image)
        return self._crops[view.box]

    def _resize(self, image: Image.Image) -> Picture:
        settings = self._environment.settings
        if self._environment.control == CROP_WITHHELD:
            image = Image.new("RGB", image.size, "grey")
        return self._environment.family.picture(image, settings.crop_min_pixels, settings.crop_max_pixels)


class Episode:
    """A trace in the making, with the exact tokens that the model read and wrote."""

    def __init__(self, posed: Posed, idx: int) -> None:
        environment, question, gallery = posed.environment, posed.question, posed.gallery
        self._environment, self._gallery = environment, gallery
        self._images = list(gallery.views)
        self.prompt = posed.prompt  # one object for the whole group
        self.suffix = Segment()  # turns and observations
        self.sampled: list[int] = []  # where in the suffix the model wrote
        self.pictures_at: list[tuple[int, Picture]] = []  # the suffix's, each after where its observation starts
        self.sampler_logprobs: list[float] = []  # of those tokens, at the sampling temperature
        self.trace = Trace(
            qid=question.id,
            idx=idx,
            question=question.question,
            ground_truth=question.answer,
            options=list(question.options),
            category=question.category,
            cluster=question.cluster,
            gold_boxes=[list(box) for box in question.boxes],
            control=environment.control,
            thinking=environment.family.thinking,
            vocab_size=environment.family.config.get_text_config().vocab_size,
        )

    @property
    def max_turn_tokens(self) -> int:
        return min(self._room, self._environment.settings.max_turn_tokens)

    @property
    def _room(self) -> int:
        in_context = self._environment.family.context_length - len(self.prompt)
        return min(self._environment.settings.max_completion_length, in_context) - len(self.suffix)

    def take_turn(self, sample: Sample) -> Segment | None:
        """Record a turn. Returns the observation that the model reads next, or None when the trace is over."""
        family = self._environment.family
        ended = sample.ids[-1] in family.stop_ids
        text, token_lengths = family.tokens.spell(sample.ids[:-1] if ended else sample.ids)
        turn = Turn(text, token_lengths + [0] * ended)
        self._record(sample, turn)
        if sample.aborted:
            return self._stop("aborted")
        if not ended:
            return self._stop("token_limit")
        reply = family.read_reply(turn.text)
        calls = family.read_calls(reply)
        if not calls:
            return self._end_cycle(reply)
        offset = len(text) - len(reply)
        turn.call_spans = [[offset + call.span[0], offset + call.span[1]] for call in calls]
        if len(self.trace.turns) >= self._environment.settings.max_turns:
            return self._stop("turn_limit")
        return self._observe(self._environment.run_calls(calls, self._images), turn)

    def _end_cycle(self, reply: str) -> Segment | None:
        """The last answer counts. There is another cycle if one is asked for, or prescribed, and fits."""
        environment, trace, answer = self._environment, self.trace, extract_answer(reply)
        settings, trace.pred_answer = environment.settings, answer or trace.pred_answer
        depth = max(settings.min_cycles, settings.max_cycles if answer and cycles.asks_again(reply) else 1)
        if cycles.count_cycles(trace) < depth and len(trace.turns) < settings.max_turns:
            if environment.cuts_after_right and same_answer(answer, trace.ground_truth or "", trace.options):
                return self._stop("aborted")
            if len(follow_up := environment.family.follow_up(cycles.FOLLOW_UP)) < self._room:
                self.suffix.extend(follow_up)
                return follow_up
        return self._stop("no_answer" if trace.pred_answer is None else "answer")

    def _observe(self, results: list[View | str | Failure], turn: Turn) -> Segment | None:
        observation = self._environment.family.observation([self._show(result) for result in results])
        if len(observation) >= self._room:  # whole or not at all, so that no image is cut
            return self._stop("token_limit")
        views = [result for result in results if isinstance(result, View)]
        turn.boxes = [list(view.box) for view in views if view.source is self._gallery.source]
        turn.errors = [result.message for result in results if isinstance(result, Failure)]
        self._images += views
        self.pictures_at += [(len(self.suffix), picture) for picture in observation.pictures]
        self.suffix.extend(observation)
        return observation

    def _show(self, result: View | str | Failure) -> Picture | str:
        if isinstance(result, Failure):
            return f"Error: {result.message}"
        return self._gallery.picture(result) if isinstance(result, View) else result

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
        del self._gallery, self._images  # full-resolution images are large, and episodes outlive the rollout
        return None
