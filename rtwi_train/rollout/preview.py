"""A conversation as text, for dry runs."""

import re
from itertools import groupby

from rtwi_train.backends.sampling import Sample
from rtwi_train.core.question import ZOOM_TOOL, Question
from rtwi_train.metrics.table import printable
from rtwi_train.rollout.environment import Environment
from rtwi_train.rollout.episode import Episode


def preview(environment: Environment, question: Question) -> str:
    """The limits, and a trace that zooms into the top left corner if it can, and then answers until it ends."""
    family, episode = environment.family, Episode(environment.prompt(question), 0)

    def say(reply: str, closing_id: int) -> None:
        episode.take_turn(Sample([*family.tokens.text(family.write_reply(reply), family.markup), closing_id]))

    episode.reset_tools()
    if episode.views and ZOOM_TOOL in environment.toolbox.names:
        say(environment.write_zooms([[0, 0, *(side // 4 for side in episode.views[0].extent)]]), family.end_of_call_id)
    while not episode.trace.stop_reason:
        say(family.write_answer("..."), family.end_of_turn_id)
    limits = (f"{name} {value:,}" for name, value in vars(environment.settings).items() if type(value) is int)
    return f"Limits: {', '.join(limits)}\nIt ends with: {episode.trace.stop_reason}\n{render(environment, episode)}"


def render(environment: Environment, episode: Episode) -> str:
    """A heading, and the episode's tokens as text, with those of each image counted."""
    family, sampled = environment.family, set(episode.sampled)
    text = family.tokens.decode(episode.prompt.ids)
    for is_sampled, places in groupby(range(len(episode.suffix)), sampled.__contains__):
        part = family.tokens.decode([episode.suffix.ids[at] for at in places])
        text += f"⟦{part}⟧" if is_sampled else part
    token = family.image_token
    text = re.sub(f"(?:{re.escape(token)})+", lambda run: f"{token} x {len(run[0]) // len(token)} ", text)
    return (
        f"A scripted trace of question {episode.trace.qid!r}: {len(episode.prompt):,} tokens of prompt and "
        f"{len(episode.suffix):,} after it. The model writes what is between ⟦ and ⟧, and a loss covers only that.\n\n"
    ) + "\n".join(map(printable, text.split("\n")))
